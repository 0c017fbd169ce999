"""Saves and restores which layers have LoRA enabled. A config that does not list the layers leaves that out."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras

from keras_fed.keras_internals.models import layers

_NOTES = ("_lora_rank", "_lora_enabled_layers")  # a KerasHub backbone needs them for `save_lora_weights`


def _candidates(model: keras.Model) -> list[Any]:
    """Returns the layers that support LoRA. Positions among all layers could shift, as preprocessors add some late."""
    return [layer for layer in layers(model) if hasattr(layer, "enable_lora")]


def capture(model: keras.Model) -> list[dict[str, Any]]:
    """Returns the LoRA settings of each layer that has any, with its position among the `_candidates`."""
    found = []
    for position, layer in enumerate(_candidates(model)):
        if getattr(layer, "lora_enabled", False):
            alpha = getattr(layer, "lora_alpha", None)
            found.append({"layer": position, "rank": int(layer.lora_rank), "alpha": alpha and float(alpha)})
        elif all(hasattr(layer, name) for name in _NOTES):
            found.append({"layer": position, "rank": int(layer._lora_rank), "inside": [*layer._lora_enabled_layers]})
    return found


def restore(model: keras.Model, stored: Sequence[Mapping[str, Any]]) -> None:
    """Enables LoRA as `capture` has recorded it."""
    every = _candidates(model)
    for entry in stored:
        # A subclassed model may make layers only when it is first called, and then it enables LoRA itself.
        layer = every[entry["layer"]] if entry["layer"] < len(every) else None
        if layer is None:
            continue
        if "inside" in entry:
            layer._lora_rank, layer._lora_enabled_layers = entry["rank"], list(entry["inside"])
        elif getattr(layer, "lora_enabled", True):
            continue
        elif layer.built:  # older versions of Keras have no alpha
            layer.enable_lora(entry["rank"], **({"lora_alpha": entry["alpha"]} if entry["alpha"] else {}))
        else:
            layer.lora_rank, layer.lora_alpha = entry["rank"], entry["alpha"]
