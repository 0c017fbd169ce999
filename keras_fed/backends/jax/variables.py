"""Reads and writes Keras variables on JAX. `variables_contract.Variables` describes each function.

A JAX array never changes, but a function may *donate* it: the array is deleted, and its memory holds the result.
Keras's `fit`, `evaluate` and `predict` donate all variables, and so does a write of some rows here. XLA does not take
memory of which NumPy has a view, and copies instead. So in host memory, a view is a snapshot that costs nothing.
"""

import contextlib
import ctypes
import sys
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from keras_fed import keras_internals
from keras_fed.backends.common import new_variables
from keras_fed.backends.jax.accelerators import in_host_memory
from keras_fed.errors import ModelError
from keras_fed.plumbing import aligned, row_copies

allocating, measuring = new_variables.allocating, new_variables.measuring

_LOCK = threading.RLock()  # keeps other threads from taking a variable's array while it is being donated
_moved = jax.jit(lambda table: table, donate_argnums=0)
_set_rows = jax.jit(lambda table, rows, values: table.at[rows].set(values, mode="drop"), donate_argnums=0)
_add_rows = jax.jit(lambda table, rows, values: table.at[rows].add(values, mode="drop"), donate_argnums=0)
_rows = jax.jit(lambda table, rows: table.at[rows].get(mode="clip"))
_sum = jax.jit(lambda value, change: value + change.astype(value.dtype))


def read(variable: Any) -> np.ndarray:
    # Unless JAX is in its 64-bit mode, a variable that is declared with 64 bits holds 32.
    return view(peek(variable)).astype(keras_internals.dtype_of(variable), copy=False)


def write(variable: Any, value: Any) -> None:
    # The caller's array must not be the variable's, or it would be deleted when that is donated.
    keep(variable, jax.device_put(value, may_alias=False) if isinstance(value, jax.Array) else np.asarray(value))


def keep(variable: Any, value: Any) -> None:
    """Gives the variable an array that nothing else will use. The variable stays on its device."""
    old = keras_internals.raw_value(variable)
    place = old.sharding if old is not None and old.committed else None
    if not isinstance(value, jax.Array):
        value = jax.device_put(value.astype(keras_internals.dtype_of(variable), copy=False), place)
    elif place is not None and not (value.committed and value.sharding == place):
        value = jax.device_put(value, place)
    with _LOCK:
        keras_internals.set_raw_value(variable, value)


def snapshot(variable: Any) -> Any:
    value = peek(variable)
    return view(value) if in_host_memory(value) else jax.device_put(value, may_alias=False)


def peek(variable: Any) -> jax.Array:
    with _LOCK:
        value = keras_internals.raw_value(variable)
    if value is None or value.is_deleted():
        raise ModelError(
            f"The variable {keras_internals.path(variable)!r} has no value. On JAX, Keras takes the values out of a "
            "model during its own `fit`, `evaluate` and `predict`, and they are lost if such a call fails. Load the "
            "weights again, with `model.set_weights` or from a checkpoint."
        )
    return value


def view(tensor: Any) -> np.ndarray:
    return np.asarray(tensor)


def tensor(array: np.ndarray) -> jax.Array:
    return jax.device_put(array)


def take(tensor: Any, rows: np.ndarray) -> np.ndarray:
    if in_host_memory(tensor):
        return row_copies.take(view(tensor), rows)
    return np.array(view(_rows(tensor, _padded(rows, 0)))[: len(rows)])


def write_rows(variable: Any, rows: np.ndarray, values: np.ndarray) -> None:
    if (table := memory(variable)) is not None:
        row_copies.put(table, rows, np.ascontiguousarray(values, table.dtype))
    else:
        _change_rows(_set_rows, variable, rows, values)


def add(variable: Any, values: Any, rows: np.ndarray | None = None) -> None:
    if rows is not None:
        _change_rows(_add_rows, variable, rows, values)
    elif isinstance(values, np.ndarray | np.generic) and in_host_memory(old := peek(variable)):
        # NumPy is quicker than compiling a sum for each shape.
        keep(variable, np.add(view(old), values.astype(old.dtype, copy=False), aligned.shareable(old.shape, old.dtype)))
    else:
        keep(variable, _sum(peek(variable), values))


def memory(variable: Any) -> np.ndarray | None:
    dtype = keras_internals.dtype_of(variable)
    if dtype not in (np.float32, np.float64) or peek(variable).dtype != dtype or not in_host_memory(peek(variable)):
        return None
    # Donating waits for the computations that still read the table, and copies it if NumPy has a view of it.
    values = view(_donate(_moved, variable))
    buffer: Any = (ctypes.c_byte * values.nbytes).from_address(values.ctypes.data)
    buffer.owner = values
    return np.frombuffer(buffer, dtype).reshape(values.shape)


def _change_rows(change: Callable[..., jax.Array], variable: Any, rows: np.ndarray, values: np.ndarray) -> None:
    values = np.asarray(values).astype(peek(variable).dtype, copy=False)
    _donate(change, variable, _padded(rows, variable.shape[0]), _padded(values, 0))


def _donate(function: Callable[..., jax.Array], variable: Any, *arguments: Any) -> jax.Array:
    """Replaces a variable's array by a function of it, which gets a copy if anyone else holds the array."""
    with _LOCK:
        value, unshared = peek(variable), object()
        if sys.getrefcount(value) > sys.getrefcount(unshared) + 1 or _has_alias(value):  # the 1 is the variable's
            value = jax.device_put(value, may_alias=False)
        keras_internals.set_raw_value(variable, value := function(value, *arguments))
        return value


def _has_alias(value: jax.Array) -> bool:
    """Returns whether another array has the same memory, as one from `jax.device_put(value, device)` may."""
    shape, platform = value.shape, next(iter(value.devices())).platform
    for other in jax.live_arrays(platform):
        if other.shape == shape and other is not value:
            with contextlib.suppress(ValueError, RuntimeError):  # it is spread over devices, or has just been deleted
                if other.unsafe_buffer_pointer() == value.unsafe_buffer_pointer():
                    return True
    return False


def _padded(array: np.ndarray, fill: int) -> np.ndarray:
    """Returns a copy whose length is a power of two, since JAX compiles once for each shape."""
    longer = np.full((1 << max(len(array) - 1, 63).bit_length(), *array.shape[1:]), fill, array.dtype)
    longer[: len(array)] = array
    return longer
