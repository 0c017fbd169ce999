"""Samplers of clients: `(round_index, client_ids) -> ids`.

Each is a function of the seed and the round alone, so it keeps no state and the next cohort can be loaded early. In
`fit` the seed is the `FederatedModel`'s; called by itself, a sampler uses 0.
"""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_fed.core import seeds, settings
from keras_fed.data.clients import Clients, in_order
from keras_fed.errors import ArgumentError
from keras_fed.plumbing import checks

Draw = Callable[[int], np.ndarray]  # from a round to positions among the sorted ids


@dataclasses.dataclass(frozen=True)
class Population:
    """The clients that a sampler draws from, with the run's seed."""

    ids: Sequence[Any]  # sorted
    seed: int = 0
    min_clients: int = 0
    clients: Clients | None = None

    def generator(self, *names: Any) -> np.random.Generator:
        return seeds.generator(self.seed, *names, "cohort")


class ClientSampler:
    """The base class of the built-in samplers of clients."""

    def __call__(self, round_index: int, client_ids: Sequence[Any]) -> list[Any]:
        ids = in_order(client_ids)
        return [ids[i] for i in self._prepare(Population(ids))(round_index).tolist()]

    def _prepare(self, population: Population) -> Draw:
        """Returns the function that draws a round's cohort. Work that grows with the population is done once, here."""
        raise NotImplementedError


@settings.stores(clients_per_round="clients_per_round")
@dataclasses.dataclass(frozen=True)
class _Counted(ClientSampler):
    """A sampler that draws a count or a fraction of the clients."""

    clients_per_round: int | float

    def __post_init__(self) -> None:
        if isinstance(self.clients_per_round, numbers.Integral) or not isinstance(self.clients_per_round, numbers.Real):
            checks.whole_number("clients_per_round", self.clients_per_round)
        elif not 0 < float(self.clients_per_round) <= 1:
            raise ArgumentError(
                "`clients_per_round` must be a whole count, or a fraction in (0, 1]. Received: "
                f"{self.clients_per_round!r}."
            )

    def _count(self, population: Population) -> int:
        wanted, size = self.clients_per_round, len(population.ids)
        count = int(wanted) if isinstance(wanted, numbers.Integral) else max(1, round(wanted * size))
        if count > size:
            raise ArgumentError(
                f"`clients_per_round` is {wanted}, but there are only {size} clients. Lower it, or pass 1.0 for all "
                "of them."
            )
        if count < population.min_clients:
            raise ArgumentError(
                f"`min_clients` is {population.min_clients}, but a round has at most {count} clients. Lower it."
            )
        return count


@dataclasses.dataclass(frozen=True)
class UniformClients(_Counted):
    """Draws a count or fraction of the clients, each as likely as any other. `fit(clients_per_round=)` uses this."""

    def _prepare(self, population: Population) -> Draw:
        count, size = self._count(population), len(population.ids)
        return lambda index: population.generator(index).choice(size, count, replace=False)


@settings.stores(weights="weights")
@dataclasses.dataclass(frozen=True)
class WeightedClients(_Counted):
    """Draws distinct clients one after the other, with chances in proportion to their weights.

    Their changes are still averaged by examples, so weighting by size counts large clients twice over.

    Args:
        weights: `"size"` for each client's number of examples, or a dict from client id to weight.
    """

    weights: str | Mapping[Any, float] = "size"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.weights, Mapping) and not (isinstance(self.weights, str) and self.weights == "size"):
            raise ArgumentError(
                f'`weights` must be "size" or a dict from client id to weight. Received: {self.weights!r:.80}.'
            )

    def _prepare(self, population: Population) -> Draw:
        count, weights = self._count(population), self._weights(population)
        if np.count_nonzero(weights) < count:
            raise ArgumentError(
                f"{count} clients are to be drawn, but only {np.count_nonzero(weights)} have a weight above 0."
            )
        ends = weights.cumsum()

        def draw(index: int) -> np.ndarray:
            rng = population.generator(index)
            # Drawing with replacement and passing over repeats is drawing without, at a cost that follows the cohort.
            chosen = list(dict.fromkeys(np.searchsorted(ends, rng.random(4 * count) * ends[-1], "right").tolist()))[
                :count
            ]
            if len(chosen) < count:
                rest = weights.copy()
                rest[chosen] = 0
                chosen += rng.choice(len(rest), count - len(chosen), False, rest / rest.sum()).tolist()
            return np.array(chosen)

        return draw

    def _weights(self, population: Population) -> np.ndarray:
        given = self.weights
        if not isinstance(given, Mapping):
            if population.clients is None or population.clients._is_lazy or population.clients._is_elsewhere:
                raise ArgumentError(
                    "The clients' sizes are known only in `fit`, and only if they are in memory. "
                    "Pass them as `weights={client_id: size}`."
                )
            given = {survey.client: len(survey) for survey in population.clients._surveys()}
        weights = np.array([given.get(client, np.nan) for client in population.ids], np.float64)
        for at in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))[:1]:
            client = population.ids[at]
            raise ArgumentError(
                f"Client {client!r} has the weight {given.get(client)}. Give each a finite weight of 0 or more."
            )
        return weights


@settings.stores(shuffle="shuffle")
@dataclasses.dataclass(frozen=True)
class RoundRobinClients(_Counted):
    """Goes round the clients in one order, shuffled by default, so that none recurs before all have had a turn."""

    shuffle: bool = dataclasses.field(default=True, kw_only=True)

    def _prepare(self, population: Population) -> Draw:
        count, size = self._count(population), len(population.ids)
        order = population.generator("order").permutation(size) if self.shuffle else np.arange(size)
        return lambda index: order[(index * count + np.arange(count)) % size]


@settings.stores(rate="rate")
@dataclasses.dataclass(frozen=True)
class PoissonClients(ClientSampler):
    """Each client takes part with the chance `rate`, whatever the others do, so the cohort's size varies.

    In `fit`, a cohort that is smaller than `min_clients` is drawn again.
    """

    rate: float

    def __post_init__(self) -> None:
        checks.number("rate", self.rate, 0, 1, ends="(]")

    def _prepare(self, population: Population) -> Draw:
        return functools.partial(self._draw, population)

    def _draw(self, population: Population, index: int) -> np.ndarray:
        rng, size = population.generator(index), len(population.ids)
        for _ in range(10_000):
            if (count := rng.binomial(size, self.rate)) >= population.min_clients:
                return rng.choice(size, count, replace=False)
        raise ArgumentError(
            f"At the rate {self.rate}, {size} clients hardly ever give a cohort of {population.min_clients}. "
            "Raise the rate, or lower `min_clients`."
        )
