"""Describes a run to the person who approves it."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from keras_fed import keras_internals
from keras_fed.engines.http.protocol import tasks
from keras_fed.engines.http.site import building
from keras_fed.plumbing.terminal import plain, table


def text(
    model: keras.Model, is_own: bool, features: Sequence[str], labels: Sequence[str], settings: Mapping[str, Any]
) -> str:
    """Returns the model's summary, the columns that it uses, and the run's settings.

    Args:
        is_own: Whether the model is from one of the site's builders.
    """
    layers, weights, local = tasks.layers_of(model), keras_internals.weights(model), settings["local_weights"]
    rows = [
        [layer.name, type(layer).__name__, " ".join(map(str, building.output_shapes(layer))), _count(layer.weights)]
        for layer in layers[1:]
    ]
    source = "this site's own builder" if is_own else "Keras's own layers"
    compiled = keras_internals.compile_arguments(model)
    facts = {
        "Model": f"{model.name}, of {source}, with {_count(weights)} weights",
        "Reads": ", ".join(features),
        "Predicts": ", ".join(labels),
        "Loss": _names(compiled.get("loss")),
        "Metrics": _names([compiled.get("metrics"), compiled.get("weighted_metrics")]),
        "Optimizer": _calls(settings["optimizer"]),
        "Algorithm": _calls([settings["algorithm"]]),
        "Update transforms": _calls(settings["update_transforms"]),
        "Frozen layers": ", ".join(layers[i].name for i in settings["frozen_layers"]),
        "Stays at the site": "some weights" * local
        if isinstance(local, bool)
        else ", ".join(keras_internals.path(weights[i]) for i in local),
        "Secure aggregation": "yes" if settings["secure"] else "no: the server sees this site's updates",
        "Noise on the server": settings["privacy"] and f"{settings['privacy']}, which the site cannot check",
    }
    lines = [f"{f'{name}:':<21}{plain(value or 'none')}" for name, value in facts.items()]
    return "\n".join([*lines, "", table(["layer", "class", "output", "weights"], rows)])


def _count(weights: Sequence[Any]) -> str:
    return f"{sum(math.prod(weight.shape) for weight in weights):,}"


def _names(given: Any) -> str:
    items = filter(None, keras.tree.flatten(given))
    return ", ".join(getattr(item, "name", None) or getattr(item, "__name__", None) or str(item) for item in items)


def _calls(described: Sequence[Mapping[str, Any]]) -> str:
    """Returns objects' settings as the calls that make them."""

    def call(fields: Mapping[str, Any]) -> str:
        arguments = (f"{name}={json.dumps(value)}" for name, value in fields.items() if name != "class")
        return f"{fields.get('class')}({', '.join(arguments)})"

    return ", ".join(map(call, described))
