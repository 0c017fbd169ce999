"""Tells where JAX runs clients. `variables_contract.Devices` describes the functions.

Each weight has one copy. Clients are spread over all local accelerators, each of which is sent the weights in a round.
"""

import contextlib
from typing import Any

import jax
import keras

from keras_fed import keras_internals
from keras_fed.backends.common import single_copy
from keras_fed.backends.jax import accelerators
from keras_fed.errors import ModelError

scope, first_copies = single_copy.scope, single_copy.first_copies
is_distributed, mirror = single_copy.is_distributed, single_copy.mirror


def of(model: keras.Model) -> tuple[str, ...]:
    return single_copy.of(model) or (names if len(names := accelerators.names()) > 1 else ())


def apart(model: keras.Model) -> contextlib.AbstractContextManager[Any]:
    """Also commits weights in host memory to it. JAX would move any other array to the accelerator on first use."""
    for weight in model.weights if len(jax.local_devices()) > 1 or accelerators.local() else ():
        value = keras_internals.raw_value(weight)
        if not isinstance(value, jax.Array) or value.is_deleted():
            continue
        if len(value.devices()) > 1:
            raise ModelError(
                f"The weight {keras_internals.path(weight)!r} lies on several devices, as under a keras.distribution. "
                "Build the model without one: clients are spread over all of this machine's accelerators anyway."
            )
        if not value.committed and accelerators.is_kept_on_host(value):
            keras_internals.set_raw_value(weight, jax.device_put(value, value.sharding))
    return contextlib.nullcontext()


def has_accelerator() -> bool:
    return bool(accelerators.names())
