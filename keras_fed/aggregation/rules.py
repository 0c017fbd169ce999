"""The rules. In their formulas, client `i` has `n_i` examples and changed row `r` by `d_i[r]`."""

from collections.abc import Sequence

import numpy as np

from keras_fed.aggregation.rows import Rows, scaled, sum_by_row


class Rule:
    """Turns changes into partial results that merge in any grouping, and those into one change."""

    name: str
    by_readers = True  # whether it matters which clients read a row

    def start(self, changes: Rows, real: np.ndarray | None) -> Rows:
        """`real` is False where only padding made the client read the row."""
        return sum_by_row(changes if real is None else changes._replace(weight=changes.weight * real), changes.weight)

    def merge(self, parts: Sequence[Rows]) -> Rows:
        return sum_by_row(Rows.join(parts)) if len(parts) > 1 else parts[0]

    def finish(self, merged: Rows, cohort_weight: float) -> tuple[np.ndarray, np.ndarray]:
        """The rows that move, each once and in order, and by how much."""
        raise NotImplementedError


class Mean(Rule):
    """FedAvg: `sum(n_i d_i[r]) / sum(n_i over the cohort)`."""

    name = "mean"
    by_readers = False

    def finish(self, merged: Rows, cohort_weight: float) -> tuple[np.ndarray, np.ndarray]:
        return merged.rows, merged.values / float(cohort_weight)


class RowMean(Rule):
    """`sum(n_i d_i[r]) / sum(n_i over the cohort's readers of r)`, so that rare ids learn at full speed."""

    name = "row_mean"

    def finish(self, merged: Rows, cohort_weight: float) -> tuple[np.ndarray, np.ndarray]:
        # A row that only padding moved has no readers, and gets the plain mean.
        return merged.rows, scaled(merged.values, 1 / np.where(merged.weight > 0, merged.weight, cohort_weight))
