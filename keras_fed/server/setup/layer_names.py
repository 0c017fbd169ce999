"""Finds the layers that `aggregation` and `local_weights` name."""

from typing import Any

import keras

from keras_fed import keras_internals
from keras_fed.errors import ArgumentError, suggestion


def find_layer(model: keras.Model, key: Any, argument: str) -> Any:
    """Returns the one layer that is `key` or has that name. `argument` is for the error if there is no such layer."""
    every = keras_internals.layers(model)
    matches = [layer for layer in every if layer is key or layer.name == key]
    if len(matches) == 1:
        return matches[0]
    names, name = [layer.name for layer in every[1:] if layer.weights], getattr(key, "name", key)
    problem = (
        "several layers have that name; pass the layer itself."
        if matches
        else f"the model has no such layer.{suggestion(name, names)}"
    )
    raise ArgumentError(f"`{argument}` names the layer {name!r}, but {problem} Its layers with weights are {names}.")
