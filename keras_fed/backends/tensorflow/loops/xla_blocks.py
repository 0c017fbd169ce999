"""Runs a client's full batches through XLA, a block of them per call.

XLA compiles once per shape, so a block always has room for the same number of batches, and compact tables are padded
to a few capacities. No example is ever padded: a short batch runs outside XLA, where any shape will do.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from keras_fed.backends.common.plan import Table
from keras_fed.backends.tensorflow.loops.bundles import Bundles
from keras_fed.backends.tensorflow.tracing import feeds, replicas

_BLOCK_BYTES = 2**19
_MAX_BATCHES = 32
_SMALLEST_LEVEL, _GROWTH = 64, 4  # examples whose ids a compact table has room for: 64, 256, 1024, ...

TakeStep = Callable[[feeds.BatchTensors, tf.Tensor, list[tf.Tensor]], list[tf.Tensor]]


def capacities(
    rows: Mapping[Table, np.ndarray], ids_per_example: Mapping[Table, float], bundles: Bundles
) -> list[np.ndarray]:
    """For each table, the capacity of each client's copy. One level per client serves all its tables."""
    examples = functools.reduce(np.maximum, (n / ids_per_example[t] for t, n in rows.items()), np.ones(1))
    level = _SMALLEST_LEVEL * _GROWTH ** np.maximum(np.ceil(np.log2(examples / _SMALLEST_LEVEL) / np.log2(_GROWTH)), 0)
    most = {first: sum(table.rows + 1 for table in bundle) for first, bundle in bundles.items()}
    room = {table: np.minimum(np.ceil(level * ids_per_example[table]), most[table]) for table in rows}
    return [np.maximum(room[table], count).astype(np.int64) for table, count in rows.items()]


def padded(values: tf.Tensor, length: tf.Tensor | int) -> tf.Tensor:
    """With zeros after its last row. Where none are needed, this copies nothing."""
    missing = tf.cast(length, tf.int32) - tf.shape(values)[0]
    return tf.pad(values, [[0, missing], *[[0, 0]] * (values.shape.rank - 1)])


class _InBlock:
    """Batch `number` of a block."""

    def __init__(self, block: Sequence[tf.Tensor | None], shapes: Sequence[tf.TensorShape], number: tf.Tensor) -> None:
        self._block, self._shapes, self._number = block, shapes, number

    def part(self, position: int) -> tf.Tensor:
        shape = self._shapes[position]
        return tf.reshape(tf.slice(self._block[position], [self._number, 0], [1, shape.num_elements()]), shape)

    def shape(self, position: int, dtype: tf.DType) -> tf.Tensor:
        return tf.constant(self._shapes[position].as_list(), dtype)


def run(
    specs: Sequence[tf.TensorSpec],
    arguments: Sequence[tf.Tensor],
    first: tf.Tensor,
    end: tf.Tensor,
    take_step: TakeStep,
    state: list[tf.Tensor],
) -> list[tf.Tensor]:
    """`state = take_step(batch, its number, state)` for the batches from `first` to `end`, whose `specs` are fixed."""
    shapes = [spec.shape for spec in specs]
    sizes = [shape.num_elements() for shape in shapes]
    batch_bytes = sum(
        size * spec.dtype.size for size, spec in zip(sizes, specs, strict=True) if spec.dtype != tf.string
    )
    room = int(np.clip(_BLOCK_BYTES // max(batch_bytes, 1), 1, _MAX_BATCHES))

    def one_block(number: tf.Tensor, state: list[tf.Tensor]) -> list[tf.Tensor]:
        start = first + number * room
        count = tf.minimum(end - start, room)
        batch = feeds.PackedBatch(specs, arguments, start)
        block = [
            None
            if spec.dtype == tf.string
            else tf.reshape(padded(batch.onwards(i, room * size), room * size), [room, size])
            for i, (spec, size) in enumerate(zip(specs, sizes, strict=True))
        ]

        @tf.function(jit_compile=True, autograph=False)
        def steps(state: list[tf.Tensor]) -> list[tf.Tensor]:
            return replicas.repeat(
                0, count, lambda i, state: take_step(_InBlock(block, shapes, i), start + i, state), state
            )

        return steps(state)

    return replicas.repeat(0, (end - first + room - 1) // room, one_block, state)
