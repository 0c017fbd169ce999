"""The rules. In their formulas, client `i` has `n_i` examples and changed row `r` by `d_i[r]`."""

from collections.abc import Sequence

import numpy as np

from keras_fed import _sorting
from keras_fed.aggregation.rows import Piece, Rows, sum_by_row


class Rule:
    """Turns changes into partial results that merge in any grouping, and those into one change."""

    name: str
    by_readers = True  # whether it matters which clients read a row

    def start(self, changes: Rows, real: np.ndarray | None) -> Rows:
        """`real` is False where only padding made the client read the row."""
        return sum_by_row(changes if real is None else changes._replace(weight=changes.weight * real), changes.weight)

    def merge(self, parts: Sequence[Rows]) -> Rows:
        return sum_by_row(Rows.join(parts)) if len(parts) > 1 else parts[0]

    def finish(self, parts: Sequence[Rows], cohort_weight: float) -> list[Piece]:
        """The change, as pieces that add up to it. Rules that are sums need not merge the parts for that."""
        raise NotImplementedError


class Mean(Rule):
    """FedAvg: `sum(n_i d_i[r]) / sum(n_i over the cohort)`."""

    name = "mean"
    by_readers = False

    def finish(self, parts: Sequence[Rows], cohort_weight: float) -> list[Piece]:
        return [Piece(part.rows, part.values, 1 / cohort_weight) for part in parts]


class RowMean(Rule):
    """`sum(n_i d_i[r]) / sum(n_i over the cohort's readers of r)`, so that rare ids learn at full speed."""

    name = "row_mean"

    def finish(self, parts: Sequence[Rows], cohort_weight: float) -> list[Piece]:
        _, row = _sorting.unique(np.concatenate([part.rows for part in parts]))
        readers = np.bincount(row, np.concatenate([part.weight for part in parts]))
        readers[readers == 0] = cohort_weight  # a row that only padding moved gets the plain mean
        factors = np.split(1 / readers[row], np.cumsum([len(part.rows) for part in parts]))
        return [Piece(part.rows, part.values, own) for part, own in zip(parts, factors, strict=False)]
