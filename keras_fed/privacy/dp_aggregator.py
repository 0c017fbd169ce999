"""Differential privacy as an aggregator: what the server does with the sums of a round's clipped updates."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_fed.aggregation import Aggregate, Aggregator, UpdateBatch
from keras_fed.aggregation.aggregator import AggregationContext
from keras_fed.core.plan import Plan
from keras_fed.core.rows import Rows, as_matrix
from keras_fed.core.task import Sampling
from keras_fed.core.update import SHRINK, Change, Key
from keras_fed.errors import ModelError
from keras_fed.privacy import accountant, adaptive_clip
from keras_fed.privacy.adaptive_clip import AdaptiveClip, NoiseSplit
from keras_fed.privacy.clipped_sum import ClippedSum, NoiseShare, Sums
from keras_fed.privacy.cohorts import CohortDraws, PoissonCohorts
from keras_fed.privacy.gaussian_dp import GaussianDP
from keras_fed.privacy.ledger import Ledger
from keras_fed.privacy.secret_random import Generators


class DPAggregator(Aggregator):
    """DP-FedAvg (McMahan et al., 2018): the noisy sum of clipped updates, over the expected size of the cohort.

    Its state is None, or under `AdaptiveClip` it is `{"clip_norm": the next round's}`.

    Args:
        selected: Returns, for a plan, the trained rows of each table that has frozen ones, by position.
        cohorts: How clients are sampled. The default is Poisson sampling.
    """

    name = "mean"
    _plan: Plan  # set by `for_plan`
    _sum: ClippedSum  # set by `for_round`

    def __init__(
        self,
        settings: GaussianDP,
        ledger: Ledger,
        selected: Callable[[Any], Mapping[int, np.ndarray]],
        cohorts: CohortDraws | None = None,
    ) -> None:
        self._settings, self._ledger, self._selected = settings, ledger, selected
        self._generators = Generators(settings.key, ledger)
        self._cohorts: CohortDraws = cohorts or PoissonCohorts(self._generators)
        self.adapts = isinstance(settings.clip_norm, AdaptiveClip)

    def sampling(self, sampling: Sampling) -> Sampling:
        secret = self._cohorts.start_fit(sampling)
        self._noise()  # raises if these cohorts are too small for it
        return secret

    def for_plan(self, plan: Plan) -> Aggregator:
        for weight in plan.weights:
            if weight.returns and not weight.trained:
                raise ModelError(
                    f"With `privacy`, {weight.path!r} cannot be trained: it is a moving statistic, which noise would "
                    "make meaningless. Use LayerNormalization or GroupNormalization, or freeze the layer."
                )
        planned = copy.copy(self)
        planned._plan = plan
        return planned

    def for_round(self, state: Any) -> Aggregator:
        norm = self._settings.clip_norm
        if isinstance(norm, AdaptiveClip):
            norm = norm.initial if state is None else state["clip_norm"]
        ready = copy.copy(self)
        ready._sum = ClippedSum(float(norm), self._selected(self._plan))
        return ready

    def collector(self) -> ClippedSum:
        return self._sum

    def shared_deviation(self) -> float:
        """Returns the deviation of the noise, of which members of secure groups may add a part.

        With a `key` it returns 0, since all noise must then derive from that key.
        """
        return self._noise().multiplier * self._sum.norm if self._settings.key is None else 0.0

    def add(self, partial: Any, updates: UpdateBatch, context: AggregationContext) -> Any:
        return self._sum.add(partial, updates, context)

    def merge(self, one: Any, other: Any) -> Any:
        return self._sum.merge(one, other)

    def finish(self, state: Any, partial: Any, context: AggregationContext) -> Aggregate:
        return self.release(self._sum.sums(partial, context), context)

    def release(self, sums: Sums, context: AggregationContext) -> Aggregate:
        """Adds the noise, and counts the round in epsilon."""
        clip, norm, noise = self._settings.clip_norm, self._sum.norm, self._noise()
        deviation, rate = noise.multiplier * norm, self._cohorts.rate
        hidden: dict[Any, Change] = {**sums.update, "votes": np.array([norm * sums.votes * self.adapts])}
        earlier = self._generators.claim("noise", context.round, hidden, deviation, norm)
        update = self._noisy_mean(sums, deviation, context)
        # If `earlier` > 0, the key gave this cohort before. Several releases of one cohort equal one with less noise.
        self._ledger.record(rate, self._settings.noise_multiplier / (1 + earlier * (rate < 1)) ** 0.5)
        if not isinstance(clip, AdaptiveClip):
            return Aggregate(update, metrics={"epsilon": self._epsilon()})
        (count_noise,) = self._generators.new("count", context.round).normal((1,), noise.count_stddev)
        next_norm = adaptive_clip.next_norm(clip, norm, sums.votes + float(count_noise), self._cohorts.expected)
        return Aggregate(update, {"clip_norm": next_norm}, {"epsilon": self._epsilon(), "clip_norm": norm})

    def _noisy_mean(self, sums: Sums, deviation: float, context: AggregationContext) -> dict[Key, Change]:
        """Returns the mean with noise on every row that is not frozen, which hides the rows that moved."""
        random, share = self._generators.new("noise", context.round), 1 / self._cohorts.expected
        noisy: dict[Key, Change] = {}
        total = sums.update
        for i, weight in enumerate(context.weights):
            if not weight.returns:
                continue
            rows = self._sum.selected.get(i)
            mean = random.normal(weight.shape if rows is None else (len(rows), *weight.shape[1:]), share * deviation)
            if noised := [each for each in sums.noised if each.position == i]:
                as_matrix(mean)[:] *= _still_needed(noised, rows, len(mean))[:, None]
            if isinstance(change := total.get(i), Rows):
                mean[change.rows if rows is None else np.searchsorted(rows, change.rows)] += share * change.values
            elif change is not None:
                mean += share * change
            if isinstance(shrink := total.get((SHRINK, i)), np.ndarray):
                shrinking = np.arange(len(mean)) if rows is None else rows
                mean += share * float(shrink[0]) * context.tables.rows(i, shrinking)
            noisy[i] = mean if rows is None else Rows(rows, mean)
        return noisy

    def notes(self) -> list[str]:
        clip = self._settings.clip_norm
        adapts = f", which follows the {clip.quantile:g} quantile" if isinstance(clip, AdaptiveClip) else ""
        notes = [f"Each client's update is clipped to the norm {self._sum.norm:g}{adapts}."]
        if self._settings.select_rows is None and any(w.is_table and w.returns for w in self._plan.weights):
            notes.append(
                "Noise reaches every row, so a round's cost follows the size of the tables. With `select_rows`, it "
                "reaches only the rows that many clients read."
            )
        return [*notes, f"Epsilon is {self._epsilon():.3g}."]

    def _noise(self) -> NoiseSplit:
        clip, multiplier = self._settings.clip_norm, float(self._settings.noise_multiplier)
        if isinstance(clip, AdaptiveClip):
            return adaptive_clip.split_noise(clip, multiplier, self._cohorts.expected)
        return NoiseSplit(multiplier, 0.0)

    def _epsilon(self) -> float:
        return accountant.epsilon(self._ledger.rounds(), self._settings.delta)


def _still_needed(noised: Sequence[NoiseShare], selected: np.ndarray | None, size: int) -> np.ndarray:
    """Returns, for each trained row, the factor on the server's noise that completes its variance."""
    missing = np.ones(size)
    for _, rows, share in noised:
        missing[slice(None) if rows is None else rows if selected is None else np.searchsorted(selected, rows)] -= share
    return np.sqrt(np.maximum(missing, 0))
