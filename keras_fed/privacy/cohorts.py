"""How the clients of each private round are chosen, and what the accountant needs to know of that."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from keras_fed.core.task import Sampling
from keras_fed.errors import ArgumentError
from keras_fed.privacy.secret_random import Generators
from keras_fed.samplers.across import PoissonClients, Population, UniformClients


class CohortDraws(Protocol):
    """A way to choose the cohorts of private rounds: `PoissonCohorts`, or whole groups under secure aggregation.

    Attributes:
        rate: The sampling rate that the privacy accountant may assume.
        expected: The expected number of clients in a round, by which the noisy sum is divided.
    """

    rate: float
    expected: float

    def start_fit(self, sampling: Sampling) -> Sampling:
        """Returns the sampling to use in place of what `fit` asks for, and sets both attributes for it."""


def refuse_min_clients(sampling: Sampling) -> None:
    """Raises if a private fit asks for a smallest cohort."""
    if sampling.min_clients > 1:
        raise ArgumentError(
            "With `privacy`, `min_clients` would void the guarantee, since no round may depend on its cohort's "
            "size. Leave it out."
        )


class PoissonCohorts:
    """Samples each client independently, at the rate that the present `fit` asks for.

    Attributes:
        rate: A client's chance to be in a round.
        expected: The expected number of clients in a round.
    """

    def __init__(self, generators: Generators) -> None:
        self._generators = generators
        self.rate = self.expected = 0.0

    def start_fit(self, sampling: Sampling) -> Sampling:
        """Returns a secret Poisson sampling. A count of clients per round becomes the expected count."""
        sampler, per_round, ids = sampling.client_sampler, sampling.clients_per_round, sampling.population
        if sampler is not None and type(sampler) is not PoissonClients:
            raise ArgumentError(
                "With `privacy`, this `client_sampler` would void the guarantee: the accountant describes clients that "
                "take part independently and in secret. Use `clients_per_round` or kf.samplers.PoissonClients."
            )
        refuse_min_clients(sampling)
        count = UniformClients(1.0 if per_round is None else per_round)._count(Population(ids))
        self.rate = sampler.rate if sampler else per_round if isinstance(per_round, float) else count / len(ids)
        self.expected = self.rate * len(ids)
        return Sampling(ids, client_sampler=functools.partial(self._cohort, ids), min_clients=0, may_grow=False)

    def _cohort(self, ids: Sequence[Any], round_index: int, _: Sequence[Any]) -> list[Any]:
        chosen = self._generators.new("cohort", round_index).coins(len(ids), self.rate)
        return [ids[i] for i in np.flatnonzero(chosen).tolist()]
