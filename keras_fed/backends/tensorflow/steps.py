"""Compiles the step of the server's optimizer on TensorFlow. `variables_contract.Steps` describes each function."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.tensorflow.tracing import replicas
from keras_fed.backends.variables_contract import Moved

resizable = keras_internals.resizable


def compile(step: Callable[..., None], moved: Sequence[Moved], state: Sequence[Any], *arguments: Any) -> Callable:
    def of_any_length(array: Any) -> tf.TensorSpec:
        return tf.TensorSpec([None, *array.shape[1:]][: len(array.shape)], array.dtype)

    specs = tf.nest.map_structure(of_any_length, arguments)
    traced = tf.function(step, autograph=False).get_concrete_function(*specs)
    return lambda *arrays: traced(*tf.nest.map_structure(tf.convert_to_tensor, arrays))


def on_copies(
    step: Callable[[tf.Tensor], None], variables: Sequence[Any], use_xla: bool
) -> Callable[[Sequence[np.ndarray], int], list[np.ndarray]]:
    private = list(map(tf_internals.tf_variable, variables))

    @tf.function(jit_compile=use_xla, autograph=False)
    def set_and_step(argument: tf.Tensor, *values: tf.Tensor) -> None:
        for variable, value in zip(private, values, strict=True):
            variable.assign(value, read_value=False)
        step(argument)

    def step_and_read(arguments: list[tf.Tensor]) -> list[tf.Tensor]:
        set_and_step(*arguments)
        return [variable.value() for variable in private]  # out here, since XLA would copy what it returns

    specs = [tf.TensorSpec(variable.shape, variable.dtype) for variable in (private[0], *private)]
    function = replicas.ReplicatedFunction(step_and_read, specs, private)
    return lambda arrays, thread: list(map(tf_internals.view, function(list(map(tf_internals.tensor, arrays)), thread)))


def row_gradient(variable: Any, rows: tf.Tensor, values: tf.Tensor) -> tf.IndexedSlices:
    return tf.IndexedSlices(values, rows, tf.constant(list(variable.shape), tf.int64))


def add_rows(tensor: tf.Tensor, rows: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return tf.tensor_scatter_nd_add(tensor, rows[:, None], values)


def beside(weights: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()  # Keras puts each slot with its weight


class HashTable:
    """A `RowMap` in one of TensorFlow's hash tables."""

    def __init__(self) -> None:
        self._table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, default_value=-1)

    def __len__(self) -> int:
        return int(self._table.size())

    def lookup(self, rows: np.ndarray) -> np.ndarray:
        return tf_internals.view(self.in_step(rows))

    def in_step(self, rows: Any) -> tf.Tensor:
        return self._table.lookup(tf.cast(rows, tf.int64))

    def insert(self, rows: np.ndarray, numbers: np.ndarray) -> None:
        self._table.insert(rows.astype(np.int64), numbers)

    def export(self) -> tuple[np.ndarray, np.ndarray]:
        rows, numbers = self._table.export()
        return rows.numpy(), numbers.numpy()


def row_map() -> HashTable:
    return HashTable()
