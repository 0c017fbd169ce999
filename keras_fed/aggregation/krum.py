"""Krum."""

from typing import Any

import numpy as np

from keras_fed.aggregation.update_rule import UpdateRule
from keras_fed.core.geometry import inner_products
from keras_fed.core.task import Sampling
from keras_fed.core.update import Update
from keras_fed.errors import ArgumentError, RoundError
from keras_fed.plumbing import checks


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
        needed = max(2 * self.faulty + 3, self.keep + self.faulty)
        if count >= needed:
            return None
        return f"Krum(faulty={self.faulty}, keep={self.keep}) needs {needed} clients in a round, but has {count}."
