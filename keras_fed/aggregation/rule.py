"""The base class of rules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_fed.aggregation.rows import Piece, Rows
from keras_fed.core import sorting
from keras_fed.errors import ArgumentError


class Rule:
    """Subclass this and write `aggregate` for a rule of your own. All of a round's changes are kept for it.

    Args:
        weighting: A client's weight is its number of `"examples"`, or with `"uniform"` it is 1.

    Attributes:
        tables_only: Whether, named for the whole model, the rule leaves weights that are no tables to the mean.
            Otherwise it gets each of them as a table of one row, which every client reads.
    """

    tables_only = True
    weighting = "examples"
    _by_readers = True  # whether it matters which clients read a row

    def __init__(self, weighting: str = "examples") -> None:
        if weighting not in ("examples", "uniform"):
            raise ArgumentError(f'`weighting` must be "examples" or "uniform". Received: {weighting!r}.')
        self.weighting = weighting

    @property
    def name(self) -> str:
        return type(self).__name__

    def aggregate(self, rows: np.ndarray, values: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Gives the rows that move, each once, and their changes.

        There is an entry for each row and each client that read it, sorted by row: that client changed row `rows[i]`
        by `values[i]`, and has the weight `weight[i]`.
        """
        raise NotImplementedError

    def _collector(self) -> Rule:
        """A rule with the same `_start` and `_merge` and nothing else, for where clients run."""
        return Rule(self.weighting)

    # A round goes through these three, whose partial results merge in any grouping.

    def _start(self, changes: Rows, real: np.ndarray | None, table_rows: int) -> Rows:
        """`real` is False where only padding made the client read the row."""
        return changes if real is None else Rows(*(array[real] for array in changes))

    def _merge(self, parts: Sequence[Rows]) -> Rows:
        return Rows.join(parts)

    def _finish(self, parts: Sequence[Rows], cohort_weight: float) -> list[Piece]:
        """The change, as pieces that add up to it."""
        merged = self._merge(parts)
        if not len(merged.rows):
            return [Piece(merged.rows, merged.values)]
        rows, order = sorting.sort_with_order(merged.rows)
        return [self._checked(self.aggregate(rows, merged.values[order], merged.weight[order]), merged)]

    def _checked(self, result: Any, given: Rows) -> Piece:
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
        return Piece(rows[order].astype(np.int64), values[order])
