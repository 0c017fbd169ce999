"""The plain sum."""

from collections.abc import Sequence

import numpy as np

from keras_fed.aggregation.rule import RuleContext
from keras_fed.aggregation.sum_rule import SumRule
from keras_fed.core.rows import Entries, Piece, Rows, sum_by_row


class Sum(SumRule):
    """Row `r` moves by `sum(d_i[r])`, for rows that one client owns. `weighting` is for the mean of other weights."""

    name = "sum"

    def start_partial(self, entries: Entries, real: np.ndarray | None, num_rows: int) -> Entries:
        return sum_by_row(entries, None, num_rows)

    def finish_partials(self, partials: Sequence[Entries], context: RuleContext) -> Rows:
        return Rows.sum_of([Piece(part.rows, part.values) for part in partials])
