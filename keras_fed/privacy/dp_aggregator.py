"""Differential privacy as an aggregator: secret sampling, clipping, a sum, and noise."""

from __future__ import annotations

import collections
import functools
import hmac
import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_fed.aggregation import Aggregate, Aggregator, Context, PerWeight, UpdateBatch
from keras_fed.aggregation.clipped import ClippingAggregator
from keras_fed.core.plan import Plan
from keras_fed.core.rows import Rows
from keras_fed.core.task import Sampling
from keras_fed.core.update import SHRINK, Change, Key
from keras_fed.errors import ArgumentError, ModelError
from keras_fed.privacy import accountant
from keras_fed.privacy.gaussian_dp import GaussianDP
from keras_fed.privacy.ledger import Ledger
from keras_fed.privacy.secret_random import SecretRandom
from keras_fed.samplers.across import PoissonClients, Population, UniformClients


class DPAggregator(Aggregator):
    """DP-FedAvg (McMahan et al., 2018): the noisy sum of clipped updates, over the expected size of the cohort."""

    name = "mean"

    def __init__(self, settings: GaussianDP, ledger: Ledger) -> None:
        self._settings, self._ledger = settings, ledger
        self._clipped_mean = ClippingAggregator(PerWeight(weighting="uniform"), settings.clip_norm)
        self._attempts: collections.Counter[tuple[str, int]] = collections.Counter()
        self._rate = self._expected = 0.0

    def sampling(self, sampling: Sampling) -> Sampling:
        """A count of clients is taken as the count that is expected."""
        sampler, per_round, ids = sampling.client_sampler, sampling.clients_per_round, sampling.population
        if sampler is not None and type(sampler) is not PoissonClients:
            raise ArgumentError(
                "With `privacy`, this `client_sampler` would void the guarantee: the accountant describes clients that "
                "take part independently and in secret. Use `clients_per_round` or kf.samplers.PoissonClients."
            )
        if sampling.min_clients > 1:
            raise ArgumentError(
                "With `privacy`, `min_clients` would void the guarantee, since no round may depend on its cohort's "
                "size. Leave it out."
            )
        count = UniformClients(1.0 if per_round is None else per_round)._count(Population(ids))
        self._rate = sampler.rate if sampler else per_round if isinstance(per_round, float) else count / len(ids)
        self._expected = self._rate * len(ids)
        return Sampling(ids, client_sampler=functools.partial(self._cohort, ids), min_clients=0, may_grow=False)

    def _cohort(self, ids: Sequence[Any], round_index: int, _: Sequence[Any]) -> list[Any]:
        chosen = self._random("cohort", round_index).coins(len(ids), self._rate)
        return [ids[i] for i in np.flatnonzero(chosen).tolist()]

    def for_plan(self, plan: Plan) -> Aggregator:
        for weight in plan.weights:
            if weight.returns and not weight.trained:
                raise ModelError(
                    f"With `privacy`, {weight.path!r} cannot be trained: it is a moving statistic, which noise would "
                    "make meaningless. Use LayerNormalization or GroupNormalization, or freeze the layer."
                )
        return self

    def collector(self) -> Aggregator:
        return self._clipped_mean

    def add(self, partial: Any, updates: UpdateBatch, context: Context) -> Any:
        return self._clipped_mean.add(partial, updates, context)

    def merge(self, one: Any, other: Any) -> Any:
        return self._clipped_mean.merge(one, other)

    def finish(self, state: Any, partial: Any, context: Context) -> Aggregate:
        """Every row gets noise, since the set of rows that moved would otherwise leak."""
        mean = self._clipped_mean.finish(None, partial, context).update
        random, share = self._random("noise", context.round), context.num_clients / self._expected
        deviation = self._settings.noise_multiplier * self._settings.clip_norm / self._expected
        noisy: dict[Key, Change] = {}
        for i, weight in enumerate(context.weights):
            if not weight.returns:
                continue
            noisy[i] = total = random.normal(weight.shape, deviation)
            if isinstance(change := mean.get(i), Rows):
                total[change.rows] += share * change.values
            elif change is not None:
                total += share * change
            if isinstance(shrink := mean.get((SHRINK, i)), np.ndarray):
                total += share * float(shrink[0]) * context.tables.rows(i, np.arange(len(total)))
        self._ledger.record(self._rate, self._settings.noise_multiplier)
        return Aggregate(noisy, metrics={"epsilon": self._epsilon()})

    def notes(self) -> list[str]:
        cost = "Noise reaches every row, so a round's cost follows the size of the tables."
        return [*self._clipped_mean.notes(), cost, f"Epsilon is {self._epsilon():.3g}."]

    def _epsilon(self) -> float:
        return accountant.epsilon(self._ledger.rounds(), self._settings.delta)

    def _random(self, purpose: str, round_index: int) -> SecretRandom:
        """With the user's key, a resumed run draws as it would have, but a round that is tried again does not."""
        if self._settings.key is None:
            return SecretRandom(secrets.token_bytes(32))
        self._attempts[purpose, round_index] += 1
        use = f"{purpose} {round_index} {self._attempts[purpose, round_index]}"
        return SecretRandom(hmac.digest(repr(self._settings.key).encode(), use.encode(), "sha256"))
