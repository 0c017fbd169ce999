"""Differential privacy for whole clients, for `from_keras(privacy=)`. It needs the extra `privacy`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from keras_fed.core import checks
from keras_fed.errors import ArgumentError, require

__all__ = ["GaussianDP", "noise_multiplier_for"]


@dataclasses.dataclass(frozen=True)
class GaussianDP:
    """Clips each client's update, samples clients independently, and adds Gaussian noise to their sum.

    The history then has `epsilon`: with `delta`, it bounds what the weights so far reveal of whether any one client is
    in the population.

    Args:
        clip_norm: The largest L2 norm of a client's whole update.
        noise_multiplier: The noise's standard deviation, as a multiple of `clip_norm`.
        delta: Usually well below one over the number of clients.
        key: The secret from which the noise and the choice of clients derive. By default it is new and random. Pass
            one, such as `secrets.token_bytes(32)`, only to repeat a run: whoever knows it can take the noise out.
    """

    clip_norm: float
    noise_multiplier: float
    delta: float
    key: bytes | str | int | None = dataclasses.field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        checks.number("clip_norm", self.clip_norm, 0)
        checks.number("noise_multiplier", self.noise_multiplier, 0, ends="[)")
        checks.number("delta", self.delta, 0, 1)
        if not isinstance(self.key, bytes | str | int | None):
            raise ArgumentError(
                f"`key` must be bytes, such as secrets.token_bytes(32). Received a {type(self.key).__name__}."
            )
        _library()

    def _epsilon(self, rounds_by_rate: Mapping[float, int]) -> float:
        accountant = _library().rdp.RdpAccountant()
        for rate, rounds in rounds_by_rate.items():
            accountant.compose(_event(self.noise_multiplier, rate, rounds))
        return float(accountant.get_epsilon(self.delta))


def noise_multiplier_for(epsilon: float, delta: float, *, rate: float, rounds: int) -> float:
    """The least noise multiplier that keeps within `epsilon` for so many rounds of the share `rate` of clients."""
    epsilon, delta = checks.number("epsilon", epsilon, 0), checks.number("delta", delta, 0, 1)
    rate, rounds = checks.number("rate", rate, 0, 1, ends="(]"), checks.whole_number("rounds", rounds)
    library = _library()
    return float(
        library.calibrate_dp_mechanism(library.rdp.RdpAccountant, lambda z: _event(z, rate, rounds), epsilon, delta)
    )


def _event(noise_multiplier: float, rate: float, rounds: int) -> Any:
    library = _library()
    return library.SelfComposedDpEvent(
        library.PoissonSampledDpEvent(rate, library.GaussianDpEvent(noise_multiplier)), rounds
    )


def _library() -> Any:
    return require("dp_accounting", "privacy", "Privacy")
