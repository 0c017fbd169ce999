"""Handles gradients that list only some rows of a variable.

Keras has them only on TensorFlow, as `tf.IndexedSlices`. `keras.ops` has no way to change a variable's rows in place.
On the other backends, *rows* are a mask over the whole variable, and their values have the variable's shape.
"""

from typing import Any

from keras_fed.keras_internals.operations import ops
from keras_fed.keras_internals.variables import storage
from keras_fed.keras_internals.version import ON_TENSORFLOW
from keras_fed.plumbing.frameworks import loaded_tensorflow


def is_sliced(gradient: Any) -> bool:
    tf = loaded_tensorflow()
    return tf is not None and isinstance(gradient, tf.IndexedSlices)


def as_dense(gradient: Any) -> Any:
    return loaded_tensorflow().convert_to_tensor(gradient) if is_sliced(gradient) else gradient


def summed_rows(gradient: Any) -> tuple[Any, Any]:
    """Returns the distinct rows of a sliced gradient, and the sum of the values for each."""
    tf = loaded_tensorflow()
    rows, positions = tf.unique(gradient.indices)
    return rows, tf.math.unsorted_segment_sum(gradient.values, positions, tf.size(rows))


def nonzero_rows(gradient: Any) -> tuple[Any, Any]:
    """Returns the rows in which a dense gradient is not zero, and their values."""
    others = list(range(1, len(gradient.shape)))
    if not ON_TENSORFLOW:
        return (ops.any(gradient != 0, others, keepdims=True) if others else gradient != 0), gradient
    (rows,) = ops.where(ops.any(gradient != 0, others))
    return rows, ops.take(gradient, rows, axis=0)


def read_rows(variable: Any, rows: Any) -> Any:
    return storage(variable).sparse_read(rows) if ON_TENSORFLOW else variable.value


def assign_rows(variable: Any, rows: Any, values: Any) -> None:
    if ON_TENSORFLOW:
        storage(variable).scatter_update(loaded_tensorflow().IndexedSlices(values, rows))
    else:
        variable.assign(ops.where(rows, values, variable.value))


def subtract_from_rows(variable: Any, rows: Any, values: Any) -> None:
    if ON_TENSORFLOW:
        storage(variable).scatter_sub(loaded_tensorflow().IndexedSlices(values, rows))
    else:
        assign_rows(variable, rows, variable.value - values)
