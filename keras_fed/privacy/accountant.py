"""Epsilon, from the RDP accountant of the `dp-accounting` library."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from keras_fed.errors import ArgumentError, require
from keras_fed.plumbing import checks
from keras_fed.privacy import row_selection
from keras_fed.privacy.row_selection import RowSelection


def library() -> Any:
    return require("dp_accounting", "privacy", "Privacy")


def epsilon(rounds: Mapping[tuple[float, float], int], delta: float) -> float:
    """Returns the epsilon of a run. `rounds` has its number of rounds at each (sampling rate, noise multiplier)."""
    if not rounds:
        return 0.0
    total = sum(count * _divergences(rate, multiplier) for (rate, multiplier), count in rounds.items())
    with _quiet():
        return float(library().rdp.compute_epsilon(library().rdp.RdpAccountant().orders, total, delta)[0])


def noise_multiplier_for(
    epsilon: float, delta: float, *, rate: float, rounds: int, select_rows: RowSelection | None = None
) -> float:
    """Returns the smallest noise multiplier that keeps a run within `epsilon`.

    Args:
        rate: The share of clients in each round.
        select_rows: The run's `RowSelection`, which takes its part of `epsilon` first.
    """
    epsilon, delta = checks.number("epsilon", epsilon, 0), checks.number("delta", delta, 0, 1)
    rate, rounds = checks.number("rate", rate, 0, 1, ends="(]"), checks.whole_number("rounds", rounds)
    row_selection.check_argument(select_rows)
    before = [] if select_rows is None else [_selection_within(select_rows, epsilon, delta)]

    def event(multiplier: float) -> Any:
        return library().ComposedDpEvent([*before, library().SelfComposedDpEvent(_one_round(rate, multiplier), rounds)])

    with _quiet():
        return float(library().calibrate_dp_mechanism(library().rdp.RdpAccountant, event, epsilon, delta))


def _selection_within(selection: RowSelection, budget: float, delta: float) -> Any:
    """Returns the accountant's event for a selection of rows, or raises if it uses up the budget."""
    if (spent := epsilon({(1.0, float(selection.noise_multiplier)): 1}, delta)) >= budget:
        raise ArgumentError(
            f"{selection} alone costs an epsilon of {spent:.3g}, which leaves nothing of {budget:g} for the rounds. "
            "Raise its `noise_multiplier`."
        )
    return _one_round(1.0, selection.noise_multiplier)


@functools.cache
def _divergences(rate: float, multiplier: float) -> np.ndarray:
    """Returns the Renyi divergences of one round, at each order. They add up over rounds, and are slow to compute."""
    accountant = library().rdp.RdpAccountant()
    with _quiet():
        accountant.compose(_one_round(rate, multiplier))
    return accountant.rdp


def _one_round(rate: float, multiplier: float) -> Any:
    """Returns the event for one round. It uses floats, as the library can understate epsilon for an integer."""
    return library().PoissonSampledDpEvent(float(rate), library().GaussianDpEvent(float(multiplier)))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Mutes the library's warnings about orders whose series does not converge. It leaves those out, which is safe."""

    def from_elsewhere(record: logging.LogRecord) -> bool:
        return "dp_accounting" not in record.pathname

    logging.getLogger("absl").addFilter(from_elsewhere)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(from_elsewhere)
