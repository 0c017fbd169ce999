"""Epsilon, from the RDP accountant of the `dp-accounting` library."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from keras_fed.core import checks
from keras_fed.errors import require


def library() -> Any:
    return require("dp_accounting", "privacy", "Privacy")


def epsilon(rounds: Mapping[tuple[float, float], int], delta: float) -> float:
    """For so many rounds at each (sampling rate, noise multiplier)."""
    if not rounds:
        return 0.0
    total = sum(count * _divergences(rate, multiplier) for (rate, multiplier), count in rounds.items())
    with _quiet():
        return float(library().rdp.compute_epsilon(library().rdp.RdpAccountant().orders, total, delta)[0])


def noise_multiplier_for(epsilon: float, delta: float, *, rate: float, rounds: int) -> float:
    """The least noise multiplier that keeps within `epsilon` for so many rounds of the share `rate` of clients."""
    epsilon, delta = checks.number("epsilon", epsilon, 0), checks.number("delta", delta, 0, 1)
    rate, rounds = checks.number("rate", rate, 0, 1, ends="(]"), checks.whole_number("rounds", rounds)

    def event(multiplier: float) -> Any:
        return library().SelfComposedDpEvent(_one_round(rate, multiplier), rounds)

    with _quiet():
        return float(library().calibrate_dp_mechanism(library().rdp.RdpAccountant, event, epsilon, delta))


@functools.cache
def _divergences(rate: float, multiplier: float) -> np.ndarray:
    """The Renyi divergences of one round, at each order. They add up over rounds, and are slow to compute."""
    accountant = library().rdp.RdpAccountant()
    with _quiet():
        accountant.compose(_one_round(rate, multiplier))
    return accountant.rdp


def _one_round(rate: float, multiplier: float) -> Any:
    return library().PoissonSampledDpEvent(float(rate), library().GaussianDpEvent(float(multiplier)))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The library warns of each order at which its series does not converge. It leaves those out, which is safe."""

    def from_elsewhere(record: logging.LogRecord) -> bool:
        return "dp_accounting" not in record.pathname

    logging.getLogger("absl").addFilter(from_elsewhere)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(from_elsewhere)
