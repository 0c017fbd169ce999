"""Tensors and arrays that share memory, where TensorFlow's public functions would copy."""

from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context as _context

from keras_fed.keras_internals.variables import tf_variable


def read(variable: Any) -> tf.Tensor:
    """Returns the variable's value without a copy. While the result is held, a write to the variable makes one."""
    source = tf_variable(variable)
    tf.raw_ops.DisableCopyOnRead(resource=source.handle)  # after any gather or scatter, every read would copy
    return tf.raw_ops.ReadVariableOp(resource=source.handle, dtype=source.dtype)


def assign(variable: tf.Variable, value: np.ndarray) -> None:
    """Assigns a value without the checks of `variable.assign`, which take several times as long."""
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tensor(value))


def empty_handle(variable: tf.Variable) -> tf.Tensor:
    """Returns a new resource of the variable's type that takes no memory until it is assigned."""
    return tf.raw_ops.VarHandleOp(dtype=variable.dtype, shape=variable.shape, shared_name=_context.anonymous_name())


def tensor(array: np.ndarray, dtype: tf.DType | None = None) -> tf.Tensor:
    """Returns a tensor that may share the array's memory, where `tf.constant` would copy it twice."""
    context = _context.context()
    return tf.__internal__.EagerTensor(array, context.device_name, None if dtype is None else dtype.as_datatype_enum)


def view(tensor: tf.Tensor) -> np.ndarray:
    """Returns the tensor's values without a copy. Only the sole owner of the tensor may write to them."""
    return tensor._numpy()
