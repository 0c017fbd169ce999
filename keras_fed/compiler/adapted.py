"""What preprocessing layers have learnt from data and keep outside their weights: vocabularies and bin boundaries."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed import _backend


def _layers(model: keras.Model) -> list[Any]:
    kinds = keras.layers.StringLookup, keras.layers.IntegerLookup, keras.layers.Discretization
    return [layer for layer in _backend.layers(model) if isinstance(layer, kinds)]


def _of(layer: Any) -> dict[str, Any]:
    if isinstance(layer, keras.layers.Discretization):
        return {"boundaries": None if layer.bin_boundaries is None else list(map(float, layer.bin_boundaries))}
    if not layer.lookup_table.size():
        return {"vocabulary": None, "idf": None}
    words = [word.item() if isinstance(word, np.generic) else word for word in layer.get_vocabulary()]
    idf = np.asarray(layer.idf_weights_const).tolist() if layer.output_mode == "tf_idf" else None
    return {"vocabulary": words, "idf": idf}


def capture(model: keras.Model) -> list[dict[str, Any]]:
    """Plain lists, for each such layer in the model's order."""
    return [_of(layer) for layer in _layers(model)]


def fits(model: keras.Model, stored: Sequence[Mapping[str, Any]]) -> bool:
    ours = [isinstance(layer, keras.layers.Discretization) for layer in _layers(model)]
    return ours == ["boundaries" in own for own in stored]


def restore(model: keras.Model, stored: Sequence[Mapping[str, Any]]) -> None:
    for layer, own in zip(_layers(model), stored, strict=False):
        if "boundaries" in own:
            layer.bin_boundaries = own["boundaries"]
        elif own["vocabulary"] is not None and own != _of(layer):
            words = own["vocabulary"]
            layer.set_vocabulary(words, own["idf"] and own["idf"][: len(words)])


def copies(model: keras.Model, weight: Any) -> bool:
    """Whether a layer computes with a copy of this weight, which `refresh` makes anew."""
    if _backend.path(weight).rpartition("/")[2] not in ("mean", "variance"):
        return False
    holders = [layer for layer in _backend.layers(model) if isinstance(layer, keras.layers.Normalization)]
    return any(own is weight for layer in holders for own in layer.weights)


def refresh(model: keras.Model) -> None:
    """To be called after weights have been assigned."""
    for layer in _backend.layers(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()
