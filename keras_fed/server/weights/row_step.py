"""Takes the step of a server optimizer with state, such as Adam, on a large embedding table.

Momentum keeps a row moving after its last reader, so the step cannot be limited to one round's rows. But a row that
has never moved has no momentum, and is skipped. The others pass, a block at a time, through a compiled copy of the
optimizer.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.backends.common import optimizers
from keras_fed.backends.common.plan import num_bytes
from keras_fed.backends.variables_contract import Tensor
from keras_fed.core.rows import as_matrix, sum_of_pieces
from keras_fed.optimizers import Yogi
from keras_fed.plumbing import aligned, parallel, row_copies
from keras_fed.server.weights import overflow, table_memory
from keras_fed.server.weights.table_memory import TableChange, WeightChange

_MIN_BYTES = 2**22  # of a table; stepping a smaller one whole is quicker than compiling this step
_BLOCK_BYTES = 2**20


def applies(optimizer: Any, weight: Any, change: WeightChange) -> bool:
    """Returns whether a `RowStep` is worth making for this weight, and gives the optimizer's own result."""
    return (
        isinstance(change, TableChange)
        and num_bytes(weight) >= _MIN_BYTES
        and backends.active().variables.memory(weight) is not None
        and (optimizers.is_elementwise(optimizer) or _is_elementwise_yogi(optimizer))
        and overflow.is_tame(optimizer, 0)
        and getattr(weight, "constraint", None) is None
    )


def _is_elementwise_yogi(optimizer: Any) -> bool:
    return type(optimizer) is Yogi and optimizers.has_elementwise_settings(optimizer)


class RowStep:
    """Moves one table, and its slots in the built `optimizer`."""

    def __init__(self, optimizer: Any, weight: Any, use_xla: bool) -> None:
        backend = backends.active()
        self._optimizer, self._decays = optimizer, keras_internals.decays(optimizer, weight)
        self._block = max(1, _BLOCK_BYTES * weight.shape[0] // num_bytes(weight))  # in rows
        stand_in = keras_internals.stand_in(weight, (self._block, *weight.shape[1:]))
        fresh = optimizers.FreshOptimizer(optimizer, [(stand_in, weight)])
        fresh.build([stand_in])

        slots = keras_internals.slots_of(optimizer, weight)
        copied_slots = keras_internals.slots_of(fresh.optimizer, stand_in)
        self._variables = [weight, *(slots[name] for name in copied_slots)]
        self._first_values = [backend.variables.read(slot).flat[0] for slot in copied_slots.values()]
        counters, copied_counters = keras_internals.counters(optimizer), keras_internals.counters(fresh.optimizer)
        self._counters = [counters[name] for name in copied_counters]
        rate = keras_internals.rate_setting(fresh.optimizer)
        self._rate_type = keras_internals.dtype_of(rate)
        self._moved: np.ndarray | None = None  # for each row, whether it may have momentum

        def step(gradient: Tensor) -> None:
            keras_internals.apply_unscaled(fresh.optimizer, [(gradient, stand_in)], None)

        copies = [stand_in, *copied_slots.values(), *copied_counters.values(), rate]
        self._step = backend.steps.on_copies(step, copies, use_xla)

    def forget(self) -> None:
        """Forgets which rows have moved. Call it whenever other code may have written to the slots."""
        self._moved = None

    def prepare(self, change: WeightChange, called_rate: float | None) -> Callable[[], None]:
        """Returns a function that takes the step from the optimizer's present count and rate, and adds 1 to that count.

        So the optimizer can step the other weights in between, which also advances its count.
        """
        assert isinstance(change, TableChange)
        read = backends.active().variables.read
        count = int(read(keras_internals.iterations(self._optimizer)))
        rate = optimizers.rate_in_round(self._optimizer, count) if called_rate is None else called_rate
        scalars = [*(np.array(read(counter)) for counter in self._counters), np.array(rate, self._rate_type)]
        return lambda: self._take(change, scalars)

    def _take(self, change: TableChange, scalars: list[np.ndarray]) -> None:
        arrays = list(map(_memory, self._variables))
        changed, values, _ = sum_of_pieces(change.pieces)
        moved = self._moved = self._with_state(arrays[1:], len(arrays[0])) if self._moved is None else self._moved
        moved[slice(None) if self._decays or change.shrink else changed] = True
        every = np.flatnonzero(moved)

        def move_block(start: int, thread: int) -> list[np.ndarray]:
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
            results = self._step([gradient, *blocks, *scalars], thread)
            for array, result in zip(arrays, results, strict=False):
                row_copies.put(array, rows, result[: len(rows)])
            return results[len(arrays) : -1]  # the counters

        *_, counters = parallel.in_parallel(move_block, range(0, len(every) or 1, self._block), parallel.cores())
        for variable, value in zip(self._counters, counters, strict=True):
            table_memory.fill(variable, value)

    def _with_state(self, slots: list[np.ndarray], count: int) -> np.ndarray:
        """Returns, for each row, whether any slot differs there from its initial value."""
        moved = np.zeros(count, bool)
        for slot, first in zip(slots, self._first_values, strict=True):
            for start in range(0, count, self._block):
                differs = as_matrix(slot[start : start + self._block]) != first
                if differs.any():
                    moved[start : start + self._block] |= differs.any(axis=1)
        return moved


def _memory(variable: Any) -> np.ndarray:
    memory = backends.active().variables.memory(variable)
    assert memory is not None  # `applies` has checked that of the table, and its slots are placed with it
    return memory
