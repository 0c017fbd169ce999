"""Reads and writes Keras variables on PyTorch. `variables_contract.Variables` describes each function.

Keras and its optimizers write to a parameter in place, so a value that is to last must be a copy. The parameter itself
is never replaced, since layers and wrapped modules hold it too.
"""

from typing import Any

import keras
import ml_dtypes
import numpy as np
import torch

from keras_fed import keras_internals
from keras_fed.backends.common import new_variables
from keras_fed.plumbing import row_copies

allocating, measuring = new_variables.allocating, new_variables.measuring

# The types that NumPy has only through `ml_dtypes`. They pass between the two as integers of the same size.
_EXTRA_TYPES = {
    getattr(torch, name): np.dtype(getattr(ml_dtypes, name)) for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2")
}
_WIDER = {"uint16": np.int32, "uint32": np.int64}  # as Keras holds them


def read(variable: Any) -> np.ndarray:
    return view(value := peek(variable)).astype(keras_internals.dtype_of(variable), copy=value.is_cpu)


def write(variable: Any, value: Any) -> None:
    target, is_mapped, value = peek(variable), _is_mapped(value), _detached(value)
    if value.shape == target.shape and not is_mapped:
        target.copy_(value)
    else:  # a slot that grows, or a file that a copy would read into memory
        parameter = keras_internals.raw_value(variable)
        parameter.data = value.to(target)
        keras_internals.set_raw_value(variable, parameter)


def _is_mapped(value: Any) -> bool:
    return isinstance(value, np.memmap) or (isinstance(value, np.ndarray) and _is_mapped(value.base))


def snapshot(variable: Any) -> torch.Tensor:
    return peek(variable).clone()


def peek(variable: Any) -> torch.Tensor:
    return keras_internals.raw_value(variable).detach()


def view(tensor: Any) -> np.ndarray:
    if not isinstance(tensor, torch.Tensor):
        return np.asarray(tensor)
    if (dtype := _EXTRA_TYPES.get(tensor.dtype)) is None:
        return tensor.numpy(force=True)
    return tensor.detach().view(torch.int16 if dtype.itemsize == 2 else torch.int8).numpy(force=True).view(dtype)


def tensor(array: np.ndarray) -> torch.Tensor:
    value = in_host_memory(np.asarray(array))
    return keras.ops.convert_to_tensor(value, value.dtype)  # on Keras's device; without a type it would narrow int64


def in_host_memory(array: np.ndarray) -> torch.Tensor:
    """Returns a tensor on the CPU. It shares the array's memory, unless torch could not use that as it is."""
    array = np.require(array, _WIDER.get(array.dtype.name), ["C", "W"])
    if array.dtype not in _EXTRA_TYPES.values():
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def take(tensor: torch.Tensor, rows: np.ndarray) -> np.ndarray:
    return row_copies.take(view(tensor), rows) if tensor.is_cpu else view(tensor[_indices(rows, tensor)])


def write_rows(variable: Any, rows: np.ndarray, values: np.ndarray) -> None:
    if (table := memory(variable)) is not None:
        row_copies.put(table, rows, np.ascontiguousarray(values, table.dtype))
    else:
        target = peek(variable)
        target[_indices(rows, target)] = in_host_memory(values).to(target)


def add(variable: Any, values: Any, rows: np.ndarray | None = None) -> None:
    target = peek(variable)
    change = _detached(values).to(target)
    if rows is None:
        target.add_(change)
    else:
        target.index_add_(0, _indices(rows, target), change)


def memory(variable: Any) -> np.ndarray | None:
    value = peek(variable)
    is_plain = value.is_cpu and value.is_contiguous() and value.dtype in (torch.float32, torch.float64)
    return value.numpy() if is_plain else None


def _detached(value: Any) -> torch.Tensor:
    return value.detach() if isinstance(value, torch.Tensor) else in_host_memory(np.asarray(value))


def _indices(rows: np.ndarray, table: torch.Tensor) -> torch.Tensor:
    return in_host_memory(rows).to(table.device, torch.int64)
