"""Rules that limit what a faulty client can do."""

from typing import Any

import numpy as np

from keras_fed.aggregation.rule import Rule
from keras_fed.core import checks


class _Ranked(Rule):
    """The mean of the middle values of each coordinate, unweighted. A row's only reader still controls it."""

    tables_only = False

    def __init__(self) -> None:
        super().__init__("uniform")

    def _cut(self, readers: int) -> int:
        """How many values to drop at each end."""
        raise NotImplementedError

    def aggregate(self, rows: np.ndarray, values: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        moved, first, readers = np.unique(rows, return_index=True, return_counts=True)
        changes = np.empty((len(moved), *values.shape[1:]), values.dtype)
        for count in np.unique(readers).tolist():
            alike, cut = readers == count, self._cut(count)
            ranked = np.sort(values[first[alike, None] + np.arange(count)], axis=1)
            changes[alike] = ranked[:, cut : count - cut].mean(axis=1, dtype=np.float64)
        return moved, changes


class Median(_Ranked):
    """The median of each coordinate over the readers of its row, unweighted."""

    name = "median"

    def _cut(self, readers: int) -> int:
        return (readers - 1) // 2


class TrimmedMean(_Ranked):
    """The unweighted mean of each coordinate over the readers of its row, less the share `trim` at each end."""

    name = "trimmed_mean"

    def __init__(self, trim: float = 0.2) -> None:
        super().__init__()
        self.trim = checks.number("trim", trim, 0, 0.5, ends="[)")

    def _cut(self, readers: int) -> int:
        return int(self.trim * readers)


class Clipped:
    """Scales each client's whole update down to at most the L2 norm `norm`, and then applies `rule`.

    Named for some layers, it bounds the update of those layers together.
    """

    def __init__(self, rule: Any, norm: float) -> None:
        self.rule, self.norm = rule, checks.number("norm", norm, 0)
