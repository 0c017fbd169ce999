"""The base class of rules that need only running sums."""

from collections.abc import Sequence

import numpy as np

from keras_fed.aggregation.rule import CURRENT, Rule, RuleContext
from keras_fed.core.rows import Entries, Rows, sum_by_row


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
        """The same result from all entries at once, for a subclass whose own `aggregate` calls `super()`."""
        parents = (kind for kind in type(self).__mro__ if issubclass(kind, SumRule))
        parent = next(kind for kind in parents if kind.finish_partials is not Rule.finish_partials)
        partial = parent.start_partial(self, Entries(rows, values, weight), None, 0)
        change = parent.finish_partials(self, [partial], CURRENT.get())
        return change.rows, change.values
