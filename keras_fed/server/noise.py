"""The private side of a federation: its secret sampling, its noise, and the record of what it has released."""

from __future__ import annotations

import collections
import hmac
import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_fed.aggregation.choice import Asked
from keras_fed.aggregation.sums import Mean
from keras_fed.aggregation.totals import Change, TableChange
from keras_fed.compiler.analysis import Plan
from keras_fed.errors import ArgumentError, ModelError
from keras_fed.privacy import GaussianDP
from keras_fed.samplers.across import PoissonClients, Population, UniformClients
from keras_fed.server import weight_store


class Noise:
    def __init__(self, settings: GaussianDP, asked: list[Asked], has_local_weights: bool) -> None:
        for own in asked:
            if type(own.rule) is not Mean or own.clip is not None:
                raise ArgumentError(
                    f"With `privacy`, the rule {'Clipped' if own.clip else own.rule.name!r} would void the "
                    "guarantee: the "
                    'noise is fitted to a clipped, uniform mean with a fixed denominator. Use "auto" or "mean".'
                )
        if has_local_weights:
            raise ArgumentError(
                "With `local_weights`, a client's update depends on the rounds in which it was sampled before, which "
                "the privacy accountant cannot describe. Use only one of `privacy` and `local_weights`."
            )
        self._settings = settings
        self._key = secrets.token_bytes(32) if settings.key is None else repr(settings.key).encode()
        self._draws = 0  # never goes back, so that no randomness is used twice
        self._released: collections.Counter[float] = collections.Counter()  # rounds by sampling rate
        self._rate = self._expected = 0.0

    def sample_at(self, ids: Any, per_round: Any, sampler: Any, min_clients: int) -> None:
        """Settles the sampling of a `fit`. A count of clients is the count that is expected."""
        if sampler is not None and type(sampler) is not PoissonClients:
            raise ArgumentError(
                "With `privacy`, this `client_sampler` would void the guarantee: the accountant describes clients that "
                "take part independently and in secret. Use `clients_per_round` or kf.samplers.PoissonClients."
            )
        if min_clients != 1:
            raise ArgumentError(
                "With `privacy`, `min_clients` would void the guarantee, since no round may depend on its cohort's "
                "size. Leave it out."
            )
        count = UniformClients(1.0 if per_round is None else per_round)._count(Population(ids))
        self._rate = sampler.rate if sampler else per_round if isinstance(per_round, float) else count / len(ids)
        self._expected = self._rate * len(ids)

    def cohort(self, population: int) -> np.ndarray:
        rng = self._generator()
        return rng.choice(population, rng.binomial(population, self._rate), replace=False)

    def check(self, plan: Plan) -> None:
        for weight in plan.weights:
            if weight.returns and not weight.trained:
                raise ModelError(
                    f"With `privacy`, {weight.path!r} cannot be trained: it is a moving statistic, which noise would "
                    "make meaningless. Use LayerNormalization or GroupNormalization, or freeze the layer."
                )

    def release(self, plan: Plan, means: Mapping[int, Change], clients: int) -> dict[int, Change]:
        """From the uniform means over `clients` clients, the noisy sums over the expected cohort, for every row."""
        rng, noisy = self._generator(), dict[int, Change]()
        deviation = self._settings.noise_multiplier * self._settings.clip_norm
        for i, weight in enumerate(plan.weights):
            if weight.returns:
                total = np.asarray(rng.standard_normal(weight.shape, np.float32) * np.float32(deviation))
                mean = means.get(i)
                if mean is not None:
                    total += clients * (
                        weight_store.as_dense(weight.variable, *mean) if isinstance(mean, TableChange) else mean
                    )
                noisy[i] = np.asarray(total / self._expected)
        self._released[self._rate] += 1  # even if the round is taken back, callbacks have seen its weights
        return noisy

    def epsilon(self) -> float:
        return self._settings._epsilon(self._released)

    def state(self) -> dict[str, Any]:
        return {"key": self._key, "draws": self._draws, "released": [list(own) for own in self._released.items()]}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._key, self._draws = state["key"], state["draws"]
        self._released = collections.Counter(dict(state["released"]))

    def _generator(self) -> np.random.Generator:
        self._draws += 1
        return np.random.default_rng(int.from_bytes(hmac.digest(self._key, str(self._draws).encode(), "sha256")))
