"""The base class of rules, which aggregate one weight at a time."""

from __future__ import annotations

import contextvars
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_fed.core import settings
from keras_fed.core.rows import Entries, Rows
from keras_fed.errors import ArgumentError
from keras_fed.plumbing import checks, sorting


@dataclasses.dataclass(frozen=True)
class RuleContext:
    """What a rule knows about a round beside the changes of one weight. Clients count by the rule's weighting.

    Attributes:
        cohort: The weight of all clients that counted, whether they read a row or not.
        heat: For a table under a rule with `uses_heat`: the weight of each row's readers in the whole population.
        population: With `heat`, the weight of the whole population.
    """

    cohort: float
    heat: np.ndarray | None = None
    population: float = 0.0


CURRENT: contextvars.ContextVar[RuleContext] = contextvars.ContextVar("the context of the running `aggregate`")


@settings.stores(weighting="weighting")
class Rule:
    """Subclass this and write `aggregate` for a rule of your own. All of a round's changes are kept for it.

    Attributes that are numbers, text, arrays or plain containers of those are its state: they are saved with the run,
    and put back if a round is taken back.

    Args:
        weighting: A client's weight is its number of `"examples"`, or with `"uniform"` it is 1.

    Attributes:
        tables_only: Whether the rule, if given for the whole model, leaves all but embedding tables to the mean.
            Otherwise it gets each of them as a table of one row, which every client reads.
        by_readers: Whether the result depends on which clients read a row, and not only on their changes.
        uses_heat: Whether `finish_partials` is to get `context.heat`.
        accepts_payloads: Whether it can be used with an algorithm whose payloads are averaged beside it. Set this to
            True if the rule is not meant to keep faulty clients in check.
    """

    tables_only = True
    weighting = "examples"
    by_readers = True
    uses_heat = False
    accepts_payloads = False

    def __init__(self, weighting: str = "examples") -> None:
        self.weighting = checks.weighting(weighting)

    def __init_subclass__(cls) -> None:
        """Makes sure that the `aggregate` of a subclass or mixin runs, even if its parent uses running sums."""
        nearest = next(kind for kind in cls.__mro__ if vars(kind).keys() & {"aggregate", "finish_partials"})
        if "finish_partials" not in vars(nearest):
            for name in "start_partial", "merge_partials", "finish_partials", "by_readers", "accepts_payloads":
                setattr(cls, name, vars(cls).get(name, vars(Rule)[name]))
            cls.name = vars(cls).get("name", cls.__name__)  # type: ignore[method-assign]

    @property
    def name(self) -> str:
        return type(self).__name__

    def aggregate(self, rows: np.ndarray, values: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows that move, each once, and their changes.

        There is an entry for each row and each client that read it, sorted by row: that client changed row `rows[i]`
        by `values[i]`, and has the weight `weight[i]`.
        """
        raise NotImplementedError

    # A round goes through these three. A rule that can do with running sums writes them in place of `aggregate`.

    def start_partial(self, entries: Entries, real: np.ndarray | None, num_rows: int) -> Entries:
        """Returns what to keep of some clients' entries. `real` is False where only padding read the row."""
        return entries if real is None else Entries(*(array[real] for array in entries))

    def merge_partials(self, partials: list[Entries]) -> list[Entries]:
        """Returns equivalent partial results that take less memory, if that is possible."""
        return partials

    def finish_partials(self, partials: Sequence[Entries], context: RuleContext) -> Rows:
        """Returns the weight's change, from all partial results of the round."""
        entries = _sorted_by_row(partials)
        if not len(entries.rows):
            return Rows(entries.rows, entries.values)
        token = CURRENT.set(context)
        try:
            return self._checked(self.aggregate(*entries), entries)
        finally:
            CURRENT.reset(token)

    def _checked(self, result: Any, given: Entries) -> Rows:
        said = f"The rule {self.name} must return (rows, values): rows that it was given, each once, and their changes"
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ArgumentError(f"{said}. It returned {result!r:.80}.")
        rows, values = np.asarray(result[0]), np.asarray(result[1], given.values.dtype)
        if rows.ndim != 1 or values.shape != (len(rows), *given.values.shape[1:]):
            raise ArgumentError(
                f"{said} of shape {given.values.shape[1:]}. It returned the shapes {rows.shape} and {values.shape}."
            )
        if len(np.unique(rows)) < len(rows) or not np.isin(rows, given.rows).all():
            raise ArgumentError(f"{said}. It returned the rows {rows.tolist()!r:.80}.")
        if not np.isfinite(values).all():
            raise ArgumentError(f"{said}. It returned changes that are not finite.")
        order = np.argsort(rows)
        return Rows(rows[order].astype(np.int64), values[order])


def _sorted_by_row(partials: Sequence[Entries]) -> Entries:
    """Returns all entries sorted by row. Each value is copied once, straight to its place."""
    rows, order = sorting.sort_with_order(np.concatenate([part.rows for part in partials]))
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    values = np.empty((len(rows), *partials[0].values.shape[1:]), partials[0].values.dtype)
    for part, at in zip(partials, np.split(places, np.cumsum([len(part.rows) for part in partials])), strict=False):
        values[at] = part.values
    return Entries(rows, values, np.concatenate([part.weight for part in partials])[order])
