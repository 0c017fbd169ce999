"""Tells where PyTorch computes. `variables_contract.Devices` describes the functions."""

import contextlib
from typing import Any

import keras

from keras_fed import keras_internals
from keras_fed.backends.common import single_copy
from keras_fed.errors import ModelError

of, scope, first_copies = single_copy.of, single_copy.scope, single_copy.first_copies
is_distributed, mirror = single_copy.is_distributed, single_copy.mirror


def apart(model: keras.Model) -> contextlib.AbstractContextManager[Any]:
    """Also refuses a weight that Keras has made as the copy of a parameter, for which PyTorch keeps no gradient."""
    for weight in model.trainable_weights:
        if not getattr(keras_internals.raw_value(weight), "is_leaf", True):
            raise ModelError(
                f"The weight {keras_internals.path(weight)!r} can get no gradient, so not even model.fit would train "
                'it. On PyTorch, Keras makes such weights under keras.device("cpu:0"). Write keras.device("cpu").'
            )
    return contextlib.nullcontext()


def has_accelerator() -> bool:
    return keras.ops.zeros(()).device.type != "cpu"
