"""The step of a server optimizer with state, such as Adam, on a large embedding table.

Momentum keeps a row moving after its last reader, so the step cannot go by a round's rows alone. But a row that has
never moved has no momentum, and stays as it is. The others pass, a block at a time, through a copy of the optimizer
that XLA fuses into one loop.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.backends.common import optimizers
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.tensorflow.tracing import replicas
from keras_fed.core.rows import as_matrix, sum_of_pieces
from keras_fed.plumbing import aligned, parallel
from keras_fed.server.weights import overflow, table_memory
from keras_fed.server.weights.table_memory import Change, TableChange

_MIN_BYTES = 2**22  # of a table; a smaller one is quicker to step whole than this is to compile
_BLOCK_BYTES = 2**20


def applies(optimizer: Any, weight: Any, change: Change) -> bool:
    variable = keras_internals.storage(weight)
    return (
        isinstance(change, TableChange)
        and variable.shape.num_elements() * variable.dtype.size >= _MIN_BYTES
        and table_memory.is_in_reach(variable)
        and optimizers.is_elementwise(optimizer)
        and overflow.is_tame(optimizer, 0)
        and getattr(weight, "constraint", None) is None
    )


class RowStep:
    """Moves one table, and its slots in the built `optimizer`."""

    def __init__(self, optimizer: Any, weight: Any, use_xla: bool) -> None:
        self._optimizer, self._decays = optimizer, keras_internals.decays(optimizer, weight)
        table = keras_internals.storage(weight)
        self._block = max(1, _BLOCK_BYTES // (table.shape[1:].num_elements() * table.dtype.size))
        stand_in = keras_internals.stand_in(weight, (self._block, *weight.shape[1:]))
        fresh = optimizers.FreshOptimizer(optimizer, [(stand_in, weight)])
        fresh.build([stand_in])

        slots, copied_slots = (
            keras_internals.slots_of(optimizer, weight),
            keras_internals.slots_of(fresh.optimizer, stand_in),
        )
        self._variables = [table, *map(slots.__getitem__, copied_slots)]
        self._first_values = [np.asarray(slot).flat[0] for slot in copied_slots.values()]
        counters, copied_counters = keras_internals.counters(optimizer), keras_internals.counters(fresh.optimizer)
        self._counters = [counters[name] for name in copied_counters]
        rate = keras_internals.storage(keras_internals.rate_setting(fresh.optimizer))
        copies = [keras_internals.storage(stand_in), *copied_slots.values(), *copied_counters.values(), rate]
        self._rate_type = rate.dtype
        self._moved: np.ndarray | None = None  # for each row, whether it may have momentum

        @tf.function(jit_compile=use_xla, autograph=False)
        def step(gradient: tf.Tensor, *values: tf.Tensor) -> None:
            for variable, value in zip(copies, values, strict=True):
                variable.assign(value, read_value=False)
            keras_internals.apply_unscaled(fresh.optimizer, [(gradient, stand_in)], None)

        def step_and_read(arguments: list[tf.Tensor]) -> list[tf.Tensor]:
            step(*arguments)
            return [variable.value() for variable in copies[:-1]]  # XLA would copy what it returns

        specs = [tf.TensorSpec(variable.shape, variable.dtype) for variable in (copies[0], *copies)]
        self._step = replicas.ReplicatedFunction(step_and_read, specs, copies)

    def forget(self) -> None:
        """To be called whenever anything else may have written to the slots."""
        self._moved = None

    def prepare(self, change: Change, called_rate: float | None) -> Callable[[], None]:
        """The step, from the optimizer's present count and rate. It ends with the count one higher."""
        assert isinstance(change, TableChange)
        count = int(tf_internals.read(keras_internals.iterations(self._optimizer)))
        rate = optimizers.rate_in_round(self._optimizer, count) if called_rate is None else called_rate
        scalars = [*(tf.constant(v.numpy()) for v in self._counters), tf.constant(rate, self._rate_type)]
        return lambda: self._take(change, scalars)

    def _take(self, change: TableChange, scalars: list[tf.Tensor]) -> None:
        arrays = [table_memory.writable(variable) for variable in self._variables]
        changed, values, _ = sum_of_pieces(change.pieces)
        moved = self._moved = self._with_state(arrays[1:], len(arrays[0])) if self._moved is None else self._moved
        moved[slice(None) if self._decays or change.shrink else changed] = True
        every = np.flatnonzero(moved)

        def move_block(start: int, replica: int) -> list[tf.Tensor]:
            rows = every[start : start + self._block]
            blocks = [aligned.shareable((self._block, *array.shape[1:]), array.dtype) for array in arrays]
            for array, block in zip(arrays, blocks, strict=True):
                array.take(rows, 0, block[: len(rows)], mode="clip")
                block[len(rows) :] = 0
            gradient = aligned.shareable(blocks[0].shape, blocks[0].dtype, np.zeros)
            if change.shrink:
                gradient -= change.shrink * blocks[0]
            within = slice(*np.searchsorted(changed, [rows[0], rows[-1] + 1])) if len(rows) else slice(0)
            gradient[np.searchsorted(rows, changed[within])] -= values[within]
            results = self._step([*map(tf_internals.tensor, (gradient, *blocks)), *scalars], replica)
            for array, result in zip(arrays, results, strict=False):
                table_memory.put_rows(array, rows, tf_internals.view(result)[: len(rows)])
            return results[len(arrays) :]

        *_, counters = parallel.in_parallel(move_block, range(0, len(every) or 1, self._block), parallel.cores())
        for variable, value in zip(self._counters, counters, strict=True):
            variable.assign(value, read_value=False)

    def _with_state(self, slots: list[np.ndarray], count: int) -> np.ndarray:
        """For each row, whether a slot holds anything else than at the start."""
        moved = np.zeros(count, bool)
        for slot, first in zip(slots, self._first_values, strict=True):
            for start in range(0, count, self._block):
                differs = as_matrix(slot[start : start + self._block]) != first
                if differs.any():
                    moved[start : start + self._block] |= differs.any(axis=1)
        return moved
