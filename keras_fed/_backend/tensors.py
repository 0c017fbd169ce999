"""Tensors and arrays that share memory, where TensorFlow's public functions would copy."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context as _context

from keras_fed._backend.variables import tf_variable


def read(variable: Any) -> tf.Tensor:
    """The variable's value without a copy. While the result is held, a write to the variable makes one."""
    source = tf_variable(variable)
    tf.raw_ops.DisableCopyOnRead(resource=source.handle)  # after any gather or scatter, every read would copy
    return tf.raw_ops.ReadVariableOp(resource=source.handle, dtype=source.dtype)


def assign(variable: tf.Variable, value: np.ndarray) -> None:
    """`variable.assign` without its checks, which take several times as long."""
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tensor(value))


def empty_handle(variable: tf.Variable) -> tf.Tensor:
    """A new resource of the variable's type that takes no memory until it is assigned."""
    return tf.raw_ops.VarHandleOp(dtype=variable.dtype, shape=variable.shape, shared_name=_context.anonymous_name())


def tensor(array: np.ndarray, dtype: tf.DType | None = None) -> tf.Tensor:
    """A tensor that may share the array's memory, where `tf.constant` would copy it twice."""
    context = _context.context()
    return tf.__internal__.EagerTensor(array, context.device_name, None if dtype is None else dtype.as_datatype_enum)


def shareable(shape: tuple[int, ...], dtype: np.dtype, make: Any = np.empty) -> np.ndarray:
    """An array that is aligned as TensorFlow needs to share it."""
    size = math.prod(shape) * dtype.itemsize
    memory = make(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """`np.concatenate`, into memory that TensorFlow can share."""
    shape, dtype = (sum(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype
    return np.concatenate(arrays, out=None if dtype.hasobject else shareable(shape, dtype))


def view(tensor: tf.Tensor) -> np.ndarray:
    """The tensor's values without a copy. They must not be written to."""
    return tensor._numpy()
