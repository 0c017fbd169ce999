"""Sets JAX up in another process that runs clients, and pickles its objects for the way there."""

import os
import secrets
from collections.abc import Container
from typing import Any

import jax
import keras
import numpy as np

from keras_fed import keras_internals
from keras_fed.plumbing import aligned


def environment(has_gpu: bool) -> dict[str, str]:
    # By default JAX takes most of the memory of each GPU that it sees, which leaves none for other processes.
    devices = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if has_gpu else {"JAX_PLATFORMS": "cpu"}
    return {"JAX_ENABLE_X64": str(jax.config.read("jax_enable_x64")), **devices}


def limit_threads(count: int) -> None:
    os.environ["PJRT_NPROC"] = str(count)  # XLA sizes its thread pools by this


def reseed(model: keras.Model) -> None:
    keras_internals.reseed_global_generator(secrets.randbits(62))


def reduce(value: Any, without_values: Container[int]) -> Any:
    if isinstance(value, jax.core.Tracer):  # left over from a trace, and copied as None
        return type(None), ()
    if isinstance(value, jax.Array) and id(value) in without_values:
        return _zeros, (value.shape, value.dtype)
    return None


def _zeros(shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    """Returns zeros that, in host memory, take no room until they are written."""
    return jax.device_put(aligned.shareable(shape, dtype, np.zeros))
