"""Tells whether a model has changed since it was traced."""

from __future__ import annotations

import dataclasses
from typing import Any

import keras

from keras_fed import _backend
from keras_fed.compiler import optimizers
from keras_fed.compiler.plain_loop import runs_eagerly


@dataclasses.dataclass(frozen=True)
class TraceKey:
    """What a trace of the model depends on."""

    identities: list[int]
    values: list[Any]
    kept: list[Any] = dataclasses.field(compare=False)  # so that no other object takes one of their identities

    @classmethod
    def of(cls, model: keras.Model) -> TraceKey:
        weights = _backend.weights(model)
        hooks = [getattr(weight, name, None) for weight in weights for name in ("regularizer", "constraint")]
        used = optimizers.all_stepping(getattr(model, "optimizer", None), weights)
        objects = [*_backend.compile_state(model), *weights, *hooks, *_backend.baked_in(model)]
        flags = [runs_eagerly(model), *(item.trainable for item in (*_backend.layers(model), *weights))]
        return cls(list(map(id, objects)), [*flags, *map(_backend.plain_attributes, used)], objects)
