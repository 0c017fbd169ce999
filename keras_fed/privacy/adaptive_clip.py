"""A clipping norm that follows a quantile of the clients' update norms."""

import dataclasses
import math
from typing import NamedTuple

from keras_fed.core import settings
from keras_fed.errors import ArgumentError
from keras_fed.plumbing import checks

_SMALLEST, _LARGEST = 1e-20, 1e20  # of the norm, so that float32 always holds the noise that is fitted to it


class NoiseSplit(NamedTuple):
    """The noise of a round: a multiplier for the sum of updates, and a deviation for the count of unclipped clients."""

    multiplier: float
    count_stddev: float


@settings.stores(quantile="quantile", initial="initial", learning_rate="learning_rate", count_stddev="count_stddev")
@dataclasses.dataclass(frozen=True)
class AdaptiveClip:
    """Adaptive clipping (Andrew et al., 2021), for `GaussianDP(clip_norm=)`.

    Each round also releases a noisy count of the clients that were not clipped. With `b` as their share, the next
    round's norm is this one's times `exp(-learning_rate * (b - quantile))`. The count is paid for by a little more
    noise on the updates, so epsilon is the same as with a fixed norm.

    Args:
        quantile: The share of clients that should not be clipped.
        initial: The norm of the first round.
        learning_rate: How fast the norm moves.
        count_stddev: The standard deviation of the count's noise. The default is a twentieth of the expected number of
            clients in a round. It must be above half of `noise_multiplier`.
    """

    quantile: float = 0.5
    initial: float = 0.1
    learning_rate: float = dataclasses.field(default=0.2, kw_only=True)
    count_stddev: float | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        checks.number("quantile", self.quantile, 0, 1)
        checks.number("initial", self.initial, _SMALLEST, _LARGEST, ends="[]")
        checks.number("learning_rate", self.learning_rate, 0, 100)
        if self.count_stddev is not None:
            checks.number("count_stddev", self.count_stddev, 0)


def split_noise(clip: AdaptiveClip, multiplier: float, expected_clients: float) -> NoiseSplit:
    """Splits a multiplier between the updates and the count, by Theorem 1 of Andrew et al. (2021).

    Together, the two noises are one Gaussian mechanism with that multiplier.
    """
    if not multiplier:
        return NoiseSplit(0.0, float(clip.count_stddev or 0))
    stddev = float(clip.count_stddev or expected_clients / 20)
    if 2 * stddev <= multiplier:
        raise ArgumentError(
            f"AdaptiveClip's count of clipped clients would use up the whole privacy budget: its noise, {stddev:g}, "
            f"must be above half of `noise_multiplier`, {multiplier:g}. By default it is a twentieth of the "
            f"{expected_clients:g} clients that a round expects. Choose more clients per round, or pass "
            f"AdaptiveClip(count_stddev={2 * multiplier:g})."
        )
    return NoiseSplit((float(multiplier) ** -2 - (2 * stddev) ** -2) ** -0.5, stddev)


def next_norm(clip: AdaptiveClip, norm: float, noisy_votes: float, expected_clients: float) -> float:
    """Returns the next round's norm. `noisy_votes` adds +1/2 for each unclipped client and -1/2 for the others."""
    unclipped = min(max(noisy_votes / expected_clients + 0.5, 0.0), 1.0)
    return min(max(norm * math.exp(-clip.learning_rate * (unclipped - clip.quantile)), _SMALLEST), _LARGEST)
