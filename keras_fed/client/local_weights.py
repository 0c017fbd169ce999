"""Puts clients' local weights into a call, and takes them out of its results, so that they never reach the server."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from keras_fed.backends.common.row_finder import TableReads
from keras_fed.client.state import ClientState, LocalRows, as_rows, as_whole
from keras_fed.core.update import RowBatch


@dataclasses.dataclass(frozen=True)
class LocalWeights:
    """The local weights of the clients of one call, in their order. Weights go by their position."""

    states: Sequence[ClientState]

    def whole(self, position: int, initial: np.ndarray) -> np.ndarray:
        """Returns each client's value of a dense local weight."""
        return np.stack([as_whole(state.weights.get(position), initial) for state in self.states])

    def overlay(self, position: int, reads: TableReads, values: np.ndarray) -> None:
        """Turns the model's `values` of the rows that were read into each client's own."""
        for state, start, end in zip(self.states, reads.starts, reads.starts[1:], strict=False):
            if position in state.weights:
                as_rows(state.weights[position], values).overlay(reads.rows[start:end], values[start:end])

    def squared_norms(
        self, position: int, initial_norm: float, initial_rows: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Returns the squared norm of each client's own table, from that of the model's."""

        @functools.cache
        def norm_of(start: int, end: int) -> float:
            return _squared(initial_rows(np.arange(start, end)))

        norms, no_rows = [], initial_rows(np.zeros(0, np.int64))
        for table in (as_rows(state.weights.get(position), no_rows) for state in self.states):
            replaced = initial_rows(table.rows)
            norm, rest = _squared(table.values), initial_norm - _squared(replaced)
            for start, end, scale, vector in table.spans:
                read = (table.rows >= start) & (table.rows < end)
                unread = norm_of(start, end) - _squared(replaced[read])
                norm += scale**2 * (unread if vector is None else (end - start - read.sum()) * _squared(vector))
                rest -= unread
            norms.append(norm + table.scale**2 * rest)
        return np.array(norms)

    def after_rows(
        self, position: int, before: np.ndarray, changes: RowBatch, shrinks: np.ndarray | None
    ) -> list[LocalRows]:
        """Returns each client's own table after training."""
        tables = []
        for number, state in enumerate(self.states):
            at, shrink = changes.span(number), 0.0 if shrinks is None else float(shrinks[number, 0])
            values = (before[at] * (1 + shrink) + changes.values[at]).astype(before.dtype)
            tables.append(as_rows(state.weights.get(position), before).updated(changes.rows[at], values, shrink))
        return tables

    def after_whole(self, before: np.ndarray, changes: np.ndarray) -> list[np.ndarray]:
        """Returns each client's dense local weight after training."""
        return [np.array(old + change).astype(before.dtype) for old, change in zip(before, changes, strict=True)]


def _squared(values: np.ndarray) -> float:
    return np.square(values, dtype=np.float64).sum()
