"""Reads the `local_weights` argument, which says which weights stay on the clients."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_fed import keras_internals
from keras_fed.errors import ArgumentError, ArgumentTypeError
from keras_fed.server.setup.layer_names import find_layer


class LocalChoice:
    """The layers, layer names and variables that the user gave. Calling it returns the positions of their weights."""

    def __init__(self, model: keras.Model, given: Any) -> None:
        self._model = model
        self._items = [] if given is None else list(given) if isinstance(given, list | tuple | set) else [given]
        for item in self._items:
            if not (isinstance(item, str | keras.layers.Layer) or keras_internals.is_variable(item)):
                raise ArgumentTypeError(
                    f"`local_weights` must hold layers, their names or variables. Received: {item!r}."
                )
        if all(layer.built for layer in keras_internals.layers(model)):
            self._variables()

    def __bool__(self) -> bool:
        return bool(self._items)

    def __call__(self, model: keras.Model) -> list[int]:
        return self.positions(keras_internals.weights(model))

    def positions(self, weights: Sequence[Any]) -> list[int]:
        local = self._variables()
        return [i for i, weight in enumerate(weights) if id(keras_internals.storage(weight)) in local]

    def _variables(self) -> set[int]:
        """Returns the `id` of each local weight's storage. Raises for an item that the model does not have."""
        found = set()
        for item in self._items:
            if not keras_internals.is_variable(item):
                found |= {
                    id(keras_internals.storage(v)) for v in find_layer(self._model, item, "local_weights").weights
                }
            elif any(
                keras_internals.storage(item) is keras_internals.storage(weight)
                for weight in keras_internals.weights(self._model)
            ):
                found.add(id(keras_internals.storage(item)))
            else:
                raise ArgumentError(
                    f"`local_weights` holds {keras_internals.path(item)!r}, which is none of this model's weights."
                )
        return found
