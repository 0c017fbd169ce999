"""The weighted mean over the cohort."""

from collections.abc import Sequence

from keras_fed.aggregation.rule import RuleContext
from keras_fed.aggregation.sum_rule import SumRule
from keras_fed.core.rows import Entries, Piece, Rows


class Mean(SumRule):
    """FedAvg: row `r` moves by `sum(n_i d_i[r]) / sum(n_i over the cohort)`."""

    name = "mean"
    tables_only = False
    by_readers = False

    def finish_partials(self, partials: Sequence[Entries], context: RuleContext) -> Rows:
        return Rows.sum_of([Piece(part.rows, part.values, 1 / context.cohort) for part in partials])
