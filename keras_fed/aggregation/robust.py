"""The rules that withstand faulty clients. They keep all of a round's changes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_fed.aggregation.rule import Rule
from keras_fed.aggregation.update_rule import UpdateRule
from keras_fed.core import settings
from keras_fed.core.geometry import inner_products
from keras_fed.core.rows import as_matrix
from keras_fed.core.task import Sampling
from keras_fed.core.update import Update
from keras_fed.errors import ArgumentError, RoundError
from keras_fed.plumbing import checks

_BLOCK_VALUES = 2**20  # how many values are sorted at a time, so that a round's changes are not copied again
_MAX_ITERATIONS = 10_000
_SMOOTHING, _TOLERANCE = 1e-7, 1e-10  # as shares of the median norm of the updates


class Median(Rule):
    """The median of each coordinate over the readers of its row, unweighted. A row's only reader still controls it."""

    name = "median"
    tables_only = False

    def __init__(self) -> None:
        super().__init__("uniform")

    def aggregate(self, rows: np.ndarray, values: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _middle_mean(rows, values, lambda readers: (readers - 1) // 2)


@settings.stores(trim="trim")
class TrimmedMean(Rule):
    """The unweighted mean of each coordinate over the readers of its row, less the share `trim` at each end."""

    name = "trimmed_mean"
    tables_only = False

    def __init__(self, trim: float = 0.2) -> None:
        super().__init__("uniform")
        self.trim = checks.number("trim", trim, 0, 0.5, ends="[)")

    def aggregate(self, rows: np.ndarray, values: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _middle_mean(rows, values, lambda readers: int(self.trim * readers))


def _middle_mean(rows: np.ndarray, values: np.ndarray, cut: Callable[[int], int]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows and the mean of each coordinate's middle values. `cut(readers)` are dropped at each end."""
    moved, first, readers = np.unique(rows, return_index=True, return_counts=True)
    flat = as_matrix(values)
    changes = np.empty((len(moved), flat.shape[1]), values.dtype)
    for count in np.unique(readers).tolist():
        alike, middle = np.flatnonzero(readers == count), slice(cut(count), count - cut(count))
        width = max(1, min(flat.shape[1], _BLOCK_VALUES // count))
        height = max(1, _BLOCK_VALUES // (count * width))
        for at in (alike[top : top + height] for top in range(0, len(alike), height)):
            for columns in (slice(left, left + width) for left in range(0, flat.shape[1], width)):
                block = flat[first[at, None] + np.arange(count), columns]
                block.sort(axis=1)
                changes[at, columns] = block[:, middle].mean(axis=1, dtype=np.float64)
    return moved, changes.reshape(len(moved), *values.shape[1:])


@settings.stores(faulty="faulty", keep="keep")
class Krum(UpdateRule):
    """Krum (Blanchard et al., 2017): takes the update that lies closest to its nearest neighbours.

    Of `n` updates, each is scored by the sum of its squared distances to the `n - faulty - 2` nearest others. A round
    needs at least `2 * faulty + 3` clients.

    Args:
        faulty: How many clients of a round may be faulty.
        keep: Take the unweighted mean of so many of the best, which is Multi-Krum.
    """

    name = "krum"

    def __init__(self, faulty: int, keep: int = 1) -> None:
        super().__init__("uniform")
        self.faulty, self.keep = checks.whole_number("faulty", faulty, 0), checks.whole_number("keep", keep)

    def sampling(self, sampling: Sampling) -> Sampling:
        per_round, population = sampling.clients_per_round, len(sampling.population)
        count = round(per_round * population) if isinstance(per_round, float) else per_round or population
        if problem := self._too_few(count):
            raise ArgumentError(f"{problem} Choose more clients per round, or lower those numbers.")
        return sampling

    def aggregate(self, updates: dict[Any, Update], weight: dict[Any, float]) -> Update:
        if problem := self._too_few(len(updates)):
            raise RoundError(f"{problem} The weights are those of the last complete round.")
        candidates = list(updates.values())
        products = inner_products(candidates)
        squared_distances = np.diag(products)[:, None] + np.diag(products) - 2 * products
        np.fill_diagonal(squared_distances, np.inf)
        scores = np.sort(squared_distances, axis=1)[:, : len(candidates) - self.faulty - 2].sum(axis=1)
        best = np.argsort(scores, kind="stable")[: self.keep]
        return sum((candidates[i] for i in best), Update()) / self.keep

    def _too_few(self, count: int) -> str | None:
        """Returns a message if `count` clients are too few for these settings."""
        needed = max(2 * self.faulty + 3, self.keep + self.faulty)
        if count >= needed:
            return None
        return f"Krum(faulty={self.faulty}, keep={self.keep}) needs {needed} clients in a round, but has {count}."


class GeometricMedian(UpdateRule):
    """RFA (Pillutla et al., 2022): the point whose distances to all updates have the least weighted sum.

    It holds as long as faulty clients have less than half of the weight.

    Args:
        weighting: `"uniform"`, or `"examples"`. A faulty worker can claim any number of examples.
    """

    name = "geometric_median"

    def __init__(self, weighting: str = "uniform") -> None:
        super().__init__(weighting)

    def aggregate(self, updates: dict[Any, Update], weight: dict[Any, float]) -> Update:
        """Runs Weiszfeld's iteration. Each step is a weighted mean, so it needs only inner products."""
        products, weights = inner_products(list(updates.values())), np.array(list(weight.values()))
        squares = np.diag(products)
        scale = np.sqrt(np.median(squares)) or np.sqrt(squares.max()) * _SMOOTHING or 1.0
        shares = weights / weights.sum()
        for _ in range(_MAX_ITERATIONS):
            distances = np.sqrt(np.maximum(squares - 2 * products @ shares + shares @ products @ shares, 0))
            pulls = weights / np.maximum(distances, _SMOOTHING * scale)
            step, shares = pulls / pulls.sum() - shares, pulls / pulls.sum()
            if step @ products @ step <= (_TOLERANCE * scale) ** 2:
                break
        return sum((update * share for update, share in zip(updates.values(), shares, strict=True)), Update())
