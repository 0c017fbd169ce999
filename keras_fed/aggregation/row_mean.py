"""The weighted mean over each row's readers."""

from collections.abc import Sequence

import numpy as np

from keras_fed.aggregation.rule import RuleContext
from keras_fed.aggregation.sum_rule import SumRule
from keras_fed.core.rows import Entries, Piece, Rows
from keras_fed.plumbing import sorting


class RowMean(SumRule):
    """Row `r` moves by `sum(n_i d_i[r]) / sum(n_i over the cohort's readers of r)`, so rare ids learn at full speed."""

    name = "row_mean"

    def finish_partials(self, partials: Sequence[Entries], context: RuleContext) -> Rows:
        _, row = sorting.unique(np.concatenate([part.rows for part in partials]))
        readers = np.bincount(row, np.concatenate([part.weight for part in partials]))
        readers[readers == 0] = context.cohort  # a row that only padding moved gets the plain mean
        factors = np.split(1 / readers[row], np.cumsum([len(part.rows) for part in partials]))
        return Rows.sum_of([Piece(part.rows, part.values, f) for part, f in zip(partials, factors, strict=False)])
