"""JAX's GPUs and TPUs. `accelerators_contract.Accelerators` describes the functions."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from keras_fed import keras_internals

_UNKNOWN_MEMORY = 2**32  # for a device that does not say

_set = jax.jit(lambda held, places, values: held.at[places].set(values), donate_argnums=0)
_take = jax.jit(lambda held, places: held.at[places].get(mode="clip"))


def local() -> list[Any]:
    """Returns the accelerators of this process."""
    return [device for device in jax.local_devices() if device.platform != "cpu"]


def names() -> tuple[str, ...]:
    return tuple(map(str, local()))


def of_replica(replica: int) -> Any:
    """Returns the accelerator on which a replica runs, or None if there is none."""
    devices = local()
    return devices[replica % len(devices)] if devices else None


def put(arrays: Any, replica: int) -> Any:
    """Returns a nest of arrays on a replica's accelerator, where a jitted function of them then runs."""
    device = of_replica(replica)
    return arrays if device is None else jax.device_put(arrays, device)


def memory() -> int:
    return _memory_of(tuple(local()))


@functools.cache
def _memory_of(devices: tuple[Any, ...]) -> int:
    return min((device.memory_stats() or {}).get("bytes_limit", _UNKNOWN_MEMORY) for device in devices)


def is_out_of_memory(error: BaseException) -> bool:
    # JAX raises a ValueError for some allocations, and the search for a convolution's kernel wraps the cause.
    said = str(error).lower()
    return isinstance(error, RuntimeError | ValueError) and ("resource_exhausted" in said or "out of memory" in said)


def beside(tensor: jax.Array, variable: Any) -> jax.Array:
    (device,) = keras_internals.raw_value(variable).devices()
    return tensor if tensor.devices() == {device} else jax.device_put(tensor, device)


def in_host_memory(tensor: Any) -> bool:
    return not isinstance(tensor, jax.Array) or tensor.devices().isdisjoint(local())


def is_kept_on_host(tensor: Any) -> bool:
    """Returns whether a JAX array is in host memory although there is an accelerator."""
    return bool(local()) and isinstance(tensor, jax.Array) and in_host_memory(tensor)


@contextlib.contextmanager
def together(model: keras.Model) -> Iterator[None]:
    held = [(weight, keras_internals.raw_value(weight)) for weight in model.weights]
    hosts = [value.sharding for _, value in held if is_kept_on_host(value)]
    moved = [(weight, value) for weight, value in held if hosts and not in_host_memory(value)]
    try:
        for weight, value in moved:
            keras_internals.set_raw_value(weight, jax.device_put(value, hosts[0], may_alias=False))
        yield
    finally:
        for weight, value in moved:
            keras_internals.set_raw_value(weight, value)


class ArrayBuffer:
    """An `ExampleBuffer` in one array, which each write donates."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, replica: int) -> None:
        self._held, self._replica = jnp.zeros(shape, dtype, device=of_replica(replica)), replica

    def write(self, places: np.ndarray, values: np.ndarray) -> None:
        count = 1 << (len(places) - 1).bit_length()  # some are written twice, so that few lengths are compiled
        padded = [np.resize(array, (count, *array.shape[1:])) for array in (places.astype(np.int32), values)]
        self._held = _set(self._held, *put(padded, self._replica)).block_until_ready()  # so that it fails here

    def take(self, places: np.ndarray) -> jax.Array:
        return _take(self._held, put(places, self._replica))


def buffer(model: keras.Model, replica: int, shape: tuple[int, ...], dtype: np.dtype) -> ArrayBuffer:
    return ArrayBuffer(shape, dtype, replica)
