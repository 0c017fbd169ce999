"""The rules that need only running sums, so that memory does not grow with the cohort."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from keras_fed.aggregation.rule import CURRENT, Rule, RuleContext
from keras_fed.core.rows import Entries, Piece, Rows, sum_by_row
from keras_fed.plumbing import sorting


class SumRule(Rule):
    """A rule that needs only sums over each row's readers, so that memory does not grow with the cohort.

    Write `finish_partials`. In a partial result, each row has `sum(n_i d_i[r])` as its value and `sum(n_i)` as its
    weight, where client `i` has the weight `n_i` and changed row `r` by `d_i[r]`. A row can be in several of them.
    """

    accepts_payloads = True

    def start_partial(self, entries: Entries, real: np.ndarray | None, num_rows: int) -> Entries:
        counted = entries if real is None else entries._replace(weight=entries.weight * real)
        return sum_by_row(counted, entries.weight, num_rows)

    def merge_partials(self, partials: list[Entries]) -> list[Entries]:
        return [sum_by_row(Entries.join(partials))] if len(partials) > 1 else partials

    def finish_partials(self, partials: Sequence[Entries], context: RuleContext) -> Rows:
        raise NotImplementedError

    def aggregate(self, rows: np.ndarray, values: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Computes the rule from all entries at once, for a subclass whose `aggregate` calls `super()`."""
        parents = (kind for kind in type(self).__mro__ if issubclass(kind, SumRule))
        parent = next(kind for kind in parents if kind.finish_partials is not Rule.finish_partials)
        partial = parent.start_partial(self, Entries(rows, values, weight), None, 0)
        change = parent.finish_partials(self, [partial], CURRENT.get())
        return change.rows, change.values


class Mean(SumRule):
    """FedAvg: row `r` moves by `sum(n_i d_i[r]) / sum(n_i over the cohort)`."""

    name = "mean"
    tables_only = False
    by_readers = False

    def finish_partials(self, partials: Sequence[Entries], context: RuleContext) -> Rows:
        return Rows.sum_of([Piece(part.rows, part.values, 1 / context.cohort) for part in partials])


class Sum(SumRule):
    """Row `r` moves by `sum(d_i[r])`, for rows that one client owns. `weighting` is for the mean of other weights."""

    name = "sum"

    def start_partial(self, entries: Entries, real: np.ndarray | None, num_rows: int) -> Entries:
        return sum_by_row(entries, None, num_rows)

    def finish_partials(self, partials: Sequence[Entries], context: RuleContext) -> Rows:
        return Rows.sum_of([Piece(part.rows, part.values) for part in partials])


class RowMean(SumRule):
    """Row `r` moves by `sum(n_i d_i[r]) / sum(n_i over the cohort's readers of r)`, so rare ids learn at full speed."""

    name = "row_mean"

    def finish_partials(self, partials: Sequence[Entries], context: RuleContext) -> Rows:
        _, row = sorting.unique(np.concatenate([part.rows for part in partials]))
        readers = np.bincount(row, np.concatenate([part.weight for part in partials]))
        readers[readers == 0] = context.cohort  # a row that only padding moved gets the plain mean
        factors = np.split(1 / readers[row], np.cumsum([len(part.rows) for part in partials]))
        return Rows.sum_of([Piece(part.rows, part.values, f) for part, f in zip(partials, factors, strict=False)])


class HeatCorrected(SumRule):
    """FedSubAvg (Ding et al., 2022): the mean, times `sum(n_i, everyone) / sum(n_i, everyone who reads r)`."""

    name = "heat_corrected"
    uses_heat = True

    def finish_partials(self, partials: Sequence[Entries], context: RuleContext) -> Rows:
        pieces = []
        for part in partials:
            heat = np.zeros(len(part.rows)) if context.heat is None else context.heat.take(part.rows)
            boost = np.divide(context.population, heat, out=np.ones(len(heat)), where=heat > 0)  # 0: only padding
            pieces.append(Piece(part.rows, part.values, boost / context.cohort))
        return Rows.sum_of(pieces)
