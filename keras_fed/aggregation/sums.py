"""Rules that are sums, so that memory does not grow with the cohort.

In their formulas, client `i` has the weight `n_i` and changed row `r` by `d_i[r]`.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence

import numpy as np

from keras_fed.aggregation.rows import Piece, Rows, sum_by_row
from keras_fed.aggregation.rule import Rule
from keras_fed.core import sorting


class _Summed(Rule):
    def _collector(self) -> Rule:
        return Mean(self.weighting)

    def _start(self, changes: Rows, real: np.ndarray | None, table_rows: int) -> Rows:
        counted = changes if real is None else changes._replace(weight=changes.weight * real)
        return sum_by_row(counted, changes.weight, table_rows)

    def _merge(self, parts: Sequence[Rows]) -> Rows:
        return sum_by_row(Rows.join(parts)) if len(parts) > 1 else parts[0]


class Mean(_Summed):
    """FedAvg: `sum(n_i d_i[r]) / sum(n_i over the cohort)`."""

    name = "mean"
    tables_only = False
    _by_readers = False

    def _finish(self, parts: Sequence[Rows], cohort_weight: float) -> list[Piece]:
        return [Piece(part.rows, part.values, 1 / cohort_weight) for part in parts]


class RowMean(_Summed):
    """`sum(n_i d_i[r]) / sum(n_i over the cohort's readers of r)`, so that rare ids learn at full speed."""

    name = "row_mean"

    def _finish(self, parts: Sequence[Rows], cohort_weight: float) -> list[Piece]:
        _, row = sorting.unique(np.concatenate([part.rows for part in parts]))
        readers = np.bincount(row, np.concatenate([part.weight for part in parts]))
        readers[readers == 0] = cohort_weight  # a row that only padding moved gets the plain mean
        factors = np.split(1 / readers[row], np.cumsum([len(part.rows) for part in parts]))
        return [Piece(part.rows, part.values, own) for part, own in zip(parts, factors, strict=False)]


class Sum(_Summed):
    """`sum(d_i[r])`, for rows that one client owns. `weighting` is that of the mean that other weights get."""

    name = "sum"

    def _collector(self) -> Rule:
        return Sum(self.weighting)

    def _start(self, changes: Rows, real: np.ndarray | None, table_rows: int) -> Rows:
        return sum_by_row(changes, None, table_rows)

    def _finish(self, parts: Sequence[Rows], cohort_weight: float) -> list[Piece]:
        return [Piece(part.rows, part.values) for part in parts]


class HeatCorrected(_Summed):
    """FedSubAvg (Ding et al., 2022): the mean, times `sum(n_i, everyone) / sum(n_i, everyone who reads r)`."""

    name = "heat_corrected"
    _heat: np.ndarray
    _everyone: float

    def _with_heat(self, heat: np.ndarray, everyone: float) -> HeatCorrected:
        """For one table. `heat` has the weight of each row's readers in the whole population."""
        bound = copy.copy(self)
        bound._heat, bound._everyone = heat, everyone
        return bound

    def _finish(self, parts: Sequence[Rows], cohort_weight: float) -> list[Piece]:
        heats = (self._heat.take(part.rows) for part in parts)
        boosts = (
            self._everyone / np.where(heat > 0, heat, self._everyone) for heat in heats
        )  # 0: only padding reads it
        return [Piece(part.rows, part.values, boost / cohort_weight) for part, boost in zip(parts, boosts, strict=True)]
