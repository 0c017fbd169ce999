"""Clips and adds up the updates of a private round. This part holds no secret, so it can run wherever clients do."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_fed.aggregation import Aggregator, PerWeight
from keras_fed.aggregation.aggregator import AggregationContext
from keras_fed.core.update import GlobalTables, RowBatch, Update, UpdateBatch

_MEAN = PerWeight(weighting="uniform")


class NoiseShare(NamedTuple):
    """The `share` of a round's noise, by variance, that clients have added to some `rows` of a table, or to all."""

    position: int
    rows: np.ndarray | None
    share: float


class Sums(NamedTuple):
    """All that a private round needs of its clients.

    Attributes:
        update: The sum of their clipped updates.
        votes: The sum of +1/2 for each client that was not clipped, and -1/2 for each that was.
        noised: The noise that members of secure groups have already added to the sum.
    """

    update: Update
    votes: float
    noised: tuple[NoiseShare, ...] = ()


class ClippedPartial(NamedTuple):
    """The `Sums` of some clients, with the updates in the form that `PerWeight` merges."""

    updates: Any
    votes: float
    noised: tuple[NoiseShare, ...] = ()


class ClippedSum(Aggregator):
    """Adds up the clients' updates, each without its frozen rows and clipped to `norm`.

    It serves one round, since it remembers what it has read of the global tables.

    Args:
        selected: By the position of a table, its rows that are not frozen, rising. Other weights have no frozen rows.
        squared_norms: The results of `squared_norm` by position, for a client that lacks the selected rows.
    """

    def __init__(
        self, norm: float, selected: Mapping[int, np.ndarray], squared_norms: Mapping[int, float] | None = None
    ) -> None:
        self.norm, self.selected = norm, selected
        self._squared_norms = dict(squared_norms or {})

    def squared_norm(self, position: int, tables: GlobalTables) -> float:
        """Returns the squared norm of a table's selected rows."""
        return _SelectedTables(tables, self.selected, self._squared_norms).squared_norm(position)

    def contributions(self, updates: UpdateBatch, tables: GlobalTables) -> tuple[UpdateBatch, np.ndarray]:
        """Returns each client's clipped update and vote. A table's shrinkage covers only its selected rows."""
        changes = dict(updates.changes)
        for i, rows in self.selected.items():
            if i in changes:
                changes[i] = only_rows(rows, changes[i])
        updates = dataclasses.replace(updates, changes=changes)
        norms = updates.norms(_SelectedTables(tables, self.selected, self._squared_norms))
        norms[np.isnan(norms)] = np.inf  # from an overflow
        return updates.scaled(self.norm / np.maximum(norms, self.norm)), np.where(norms <= self.norm, 0.5, -0.5)

    def add(self, partial: ClippedPartial | None, updates: UpdateBatch, context: AggregationContext) -> ClippedPartial:
        clipped, votes = self.contributions(updates, context.tables)
        added = ClippedPartial(_MEAN.add(None, clipped, context), float(votes.sum()))
        return added if partial is None else self.merge(partial, added)

    def merge(self, one: ClippedPartial, other: ClippedPartial) -> ClippedPartial:
        return ClippedPartial(
            _MEAN.merge(one.updates, other.updates), one.votes + other.votes, one.noised + other.noised
        )

    def sums(self, partial: ClippedPartial | None, context: AggregationContext) -> Sums:
        if partial is None:
            return Sums(Update(), 0.0)
        total = Update(_MEAN.finish(None, partial.updates, context).update) * context.num_clients
        return Sums(total, partial.votes, partial.noised)


@dataclasses.dataclass(frozen=True)
class _SelectedTables:
    """The global tables as if frozen rows were zeros, so that their shrinkage does not count in an update's norm."""

    tables: GlobalTables
    selected: Mapping[int, np.ndarray]
    squared_norms: dict[int, float]

    def rows(self, position: int, rows: np.ndarray) -> np.ndarray:
        return self.tables.rows(position, rows)

    def squared_norm(self, position: int) -> float:
        if position not in self.selected:
            return self.tables.squared_norm(position)
        if position not in self.squared_norms:
            values = self.tables.rows(position, self.selected[position])
            self.squared_norms[position] = float(np.square(values, dtype=np.float64).sum())
        return self.squared_norms[position]


def only_rows(selected: np.ndarray, change: np.ndarray | RowBatch) -> RowBatch:
    """Returns the clients' changes to the selected rows of a table, whether it arrived by rows or whole."""
    if not isinstance(change, RowBatch):
        values = change[:, selected].reshape(len(change) * len(selected), *change.shape[2:])
        return RowBatch(np.tile(selected, len(change)), values, np.arange(len(change) + 1) * len(selected))
    nearest = np.append(selected, -1)[np.searchsorted(selected, change.rows)]
    kept = np.flatnonzero(nearest == change.rows)
    return RowBatch(change.rows[kept], change.values[kept], np.searchsorted(kept, change.starts))
