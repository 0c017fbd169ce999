"""Hands packed batches to a traced function, and takes single batches out of them inside it."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from keras_fed.backends.tensorflow import tf_internals
from keras_fed.data.columns import PackedTensor


def index(parts: Sequence[PackedTensor], sizes: np.ndarray) -> np.ndarray:
    """Returns one row per batch: its number of examples, then the start, size and shape of each of its parts."""
    pieces = [sizes[:, None]]
    for part in parts:
        counts = part.shapes.prod(axis=1, keepdims=True)
        pieces += [counts.cumsum(axis=0) - counts, counts, part.shapes]
    return np.concatenate(pieces, axis=1, dtype=np.int64)


def arguments(
    specs: Sequence[tf.TensorSpec],
    parts: Sequence[PackedTensor],
    sizes: np.ndarray,
    buffers: Mapping[int, Any] | None = None,
) -> list[tf.Tensor]:
    """Returns packed batches as a function's arguments: their `index`, then the flat values of each part.

    `buffers` are as for `PackedBatches`. Their examples are gathered on the device.
    """
    values, shaped = [], list(parts)
    for i, (spec, part) in enumerate(zip(specs, parts, strict=True)):
        if not buffers or i not in buffers:
            values.append(tf_internals.tensor(part.values, spec.dtype))
            continue
        examples = buffers[i].take(part.values)
        with tf.device(examples.device):
            values.append(tf.reshape(examples, [-1]))
        shaped[i] = PackedTensor.of(part.values, *part.shapes.T, *examples.shape[1:])
    return [tf_internals.tensor(index(shaped, sizes)), *values]


def argument_specs(specs: Sequence[tf.TensorSpec]) -> list[tf.TensorSpec]:
    width = 1 + sum(2 + spec.shape.rank for spec in specs)
    return [tf.TensorSpec((None, width), tf.int64), *(tf.TensorSpec((None,), spec.dtype) for spec in specs)]


class BatchTensors(Protocol):
    """The tensors of one batch, each made only when it is asked for."""

    def part(self, position: int) -> tf.Tensor:
        """Returns one tensor of the batch."""

    def shape(self, position: int, dtype: tf.DType) -> tf.Tensor:
        """Returns the shape of a part, without making the part itself."""


class PackedBatch:
    """The `BatchTensors` of batch `number` in the arguments of the function that is being traced."""

    def __init__(self, specs: Sequence[tf.TensorSpec], arguments: Sequence[tf.Tensor], number: tf.Tensor) -> None:
        self._specs, self._values = specs, arguments[1:]
        widths = [1, *(width for spec in specs for width in (1, 1, spec.shape.rank))]
        self._size, *self._entries = tf.split(tf.gather(arguments[0], number), widths)

    @property
    def size(self) -> tf.Tensor:
        return self._size[0]

    def part(self, position: int) -> tf.Tensor:
        start, count, dimensions = self._entries[3 * position : 3 * position + 3]
        shape = self._specs[position].shape
        if shape.is_fully_defined():
            count, dimensions = tf.constant([shape.num_elements()], tf.int64), tf.constant(shape.as_list(), tf.int64)
        tensor = tf.reshape(tf.slice(self._values[position], start, count), dimensions)
        tensor.set_shape(shape)
        return tensor

    def shape(self, position: int, dtype: tf.DType) -> tf.Tensor:
        shape = self._specs[position].shape
        return tf.cast(shape.as_list() if shape.is_fully_defined() else self._entries[3 * position + 2], dtype)

    def onwards(self, position: int, count: int) -> tf.Tensor:
        """Returns at most `count` values of one part, from this batch on."""
        start = self._entries[3 * position]
        return tf.strided_slice(self._values[position], start, start + count)
