"""Reads and writes Keras variables without copies. `variables_contract.Variables` describes each function.

On a CPU, rows are read and written through NumPy views of the variables' memory. TensorFlow's own gather takes twice as
long, and its scatter several times as long.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.variables_contract import Allocator
from keras_fed.plumbing import row_copies

snapshot, view, tensor = tf_internals.read, tf_internals.view, tf_internals.tensor
peek = snapshot


def read(variable: Any) -> np.ndarray:
    return view(snapshot(variable))


def write(variable: Any, value: Any) -> None:
    if isinstance(value, np.ndarray | np.generic):
        tf_internals.assign(tf_internals.tf_variable(variable), np.asarray(value))
    else:
        tf_internals.tf_variable(variable).assign(value)


def take(tensor: tf.Tensor, rows: np.ndarray) -> np.ndarray:
    if not _in_host_memory(tensor):
        return tf.gather(tensor, rows).numpy()
    return row_copies.take(view(tensor), rows)


def write_rows(variable: Any, rows: np.ndarray, values: np.ndarray) -> None:
    if (table := memory(variable)) is not None:
        row_copies.put(table, rows, np.ascontiguousarray(values, table.dtype))
    else:
        tf_internals.tf_variable(variable).scatter_update(tf.IndexedSlices(tf.constant(values), tf.constant(rows)))
        snapshot(variable)  # ends the mode that a scatter starts, in which every read copies the table


def add(variable: Any, values: Any, rows: np.ndarray | None = None) -> None:
    target = tf_internals.tf_variable(variable)
    if rows is None:
        change = values if tf.is_tensor(values) else tensor(values.astype(target.dtype.as_numpy_dtype))
        tf.raw_ops.AssignAddVariableOp(resource=target.handle, value=change)
    else:
        target.scatter_add(tf.IndexedSlices(tf.cast(values, target.dtype), rows))


def memory(variable: Any) -> np.ndarray | None:
    variable = tf_internals.tf_variable(variable)
    if not _in_host_memory(variable.handle) or variable.dtype not in (tf.float32, tf.float64):
        return None
    # A scatter, even of nothing, first gives the variable a copy of its own if someone still holds a snapshot.
    nothing = np.zeros((0, *variable.shape[1:]), variable.dtype.as_numpy_dtype)
    tf.raw_ops.ResourceScatterAdd(resource=variable.handle, indices=np.zeros(0, np.int64), updates=nothing)
    # Two reads have the same address only if neither is a copy.
    one = read(variable)
    other = view(tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype))
    return one if one.flags.writeable and one.ctypes.data == other.ctypes.data else None


@contextlib.contextmanager
def allocating(allocator: Allocator) -> Iterator[list[tuple[Any, Callable]]]:
    made: list[tuple[Any, Callable]] = []

    def create(next_creator: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        initializer, shape = arguments["initial_value"], arguments.get("shape")
        if not (callable(initializer) and arguments.get("dtype")):
            return next_creator(**arguments)
        if shape is None:  # early releases of Keras 3 leave it to the initializer, and tracing that allocates nothing
            shape = tf.function(lambda: initializer(), autograph=False).get_concrete_function().output_shapes
        shape, dtype = tf.TensorShape(shape), np.dtype(tf.as_dtype(arguments["dtype"]).as_numpy_dtype)
        if not shape.is_fully_defined() or (array := allocator(tuple(shape), dtype)) is None:
            return next_creator(**arguments)
        with tf.init_scope():  # a model without declared inputs makes its weights while it is traced
            tf.constant(0)  # starts TensorFlow's runtime, which `tensor` needs
            variable = next_creator(**{**arguments, "initial_value": tensor(array)})
        made.append((variable, initializer))
        return variable

    with tf.variable_creator_scope(create):
        yield made


def measuring(measure: Callable[[tuple[int, ...]], bool]) -> contextlib.AbstractContextManager[Any]:
    def create(next_creator: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        value = initial = arguments["initial_value"]
        if callable(initial):
            value = tf.function(initial, autograph=False).get_concrete_function().outputs[0]
        shape = tf.TensorShape(getattr(value, "shape", ()))
        if shape.is_fully_defined() and measure(tuple(shape)) and callable(initial):
            arguments["initial_value"] = functools.partial(tf.zeros, shape, value.dtype)
        return next_creator(**arguments)

    return tf.variable_creator_scope(create)


def _in_host_memory(tensor: tf.Tensor) -> bool:
    return tf.DeviceSpec.from_string(tensor.device).device_type == "CPU"
