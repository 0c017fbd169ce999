"""Keeps a payload with `mean_of` on the server: the mean, and a roster of the clients whose terms are in it.

`algorithms/means.py` is the clients' side. All that is kept here is arrays among the run's payloads, so it is saved and
taken back with them.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from keras_fed.aggregation import Rule
from keras_fed.algorithms import means
from keras_fed.algorithms import payloads as payload_arrays
from keras_fed.core import seeds
from keras_fed.core.plan import Plan
from keras_fed.core.task import Batching
from keras_fed.core.update import Key
from keras_fed.data.clients import Clients
from keras_fed.engines.round_result import RoundResult
from keras_fed.errors import ArgumentError
from keras_fed.server.server import Server

Payloads = Mapping[Key, np.ndarray]

_AWAITED, _COUNTED, _AWAY = range(3)
# A silent client is awaited for this many passes through the population, plus the logarithm of its size. Uniform
# sampling misses some client for that long only once in e^10 passes.
_PATIENCE = 10


@dataclasses.dataclass
class _Roster:
    """Every client that has been in the population, sorted by code, and the numbers behind the means.

    Attributes:
        codes: A hash of each id.
        status: Whether its term is `_COUNTED` in the sums, or is `_AWAITED` and zero so far, or the client is `_AWAY`.
        absence: The passes through the population since its last result.
        departures: How often it has been taken to have left. Each time doubles the patience with it.
        weight: The total weight of the counted clients.
        divisor: What the sums were divided by to give the means.
    """

    codes: np.ndarray
    status: np.ndarray
    absence: np.ndarray
    departures: np.ndarray
    generation: float
    weight: float
    divisor: float

    @classmethod
    def of(cls, payloads: Payloads) -> _Roster:
        empty = {"codes": np.int64, "status": np.int8, "absence": np.float64, "departures": np.int32}
        arrays = [np.array(payloads.get(f"roster.{name}", ()), dtype) for name, dtype in empty.items()]
        numbers = [float(payloads.get(f"roster.{name}", 0)) for name in ("generation", "weight", "divisor")]
        return cls(*arrays, *numbers)  # type: ignore[arg-type]

    def arrays(self) -> dict[Key, np.ndarray]:
        return {f"roster.{name}": np.asarray(value) for name, value in vars(self).items()}

    def admit(self, codes: np.ndarray) -> None:
        new = np.setdiff1d(codes, self.codes)
        at = np.searchsorted(self.codes, new)
        self.codes, self.status = np.insert(self.codes, at, new), np.insert(self.status, at, _AWAITED)
        self.absence, self.departures = np.insert(self.absence, at, 0), np.insert(self.departures, at, 0)

    def among(self, clients: Collection[Any]) -> np.ndarray:
        found = np.zeros(len(self.codes), bool)
        found[np.searchsorted(self.codes, _codes(clients))] = True
        return found

    def part_with(self, gone: np.ndarray) -> bool:
        """Marks these clients as away, and any that are overdue. Returns whether one of them has a term in the sums.

        A client that has come back before is marked only when it is overdue. Otherwise clients that take turns would
        keep restarting the means.
        """
        patience = (_PATIENCE + math.log(len(self.codes))) * 2.0**self.departures
        leaving = (gone & (self.departures == 0)) | (self.absence > patience)
        counted = leaving & (self.status == _COUNTED)
        self.status[leaving] = _AWAY
        self.departures += counted
        return bool(counted.any())

    def start_again(self) -> None:
        self.status[self.status == _COUNTED] = _AWAITED
        self.generation, self.weight, self.divisor = self.generation + 1, 0.0, 0.0


class PayloadMeans:
    """Keeps the means in line with the population through the rounds of one `fit`."""

    def __init__(self) -> None:
        self._population: tuple[Any, np.ndarray] = None, _codes(())  # its ids, and their codes

    def before_round(self, server: Server, payloads: Payloads, clients: Clients, batching: Batching) -> Payloads:
        """Returns the payloads for a round with this population. The means restart if a counted client has left."""
        declared = payload_arrays.declared(server.config.algorithm)
        averaged = {name: payload for name, payload in declared.items() if payload.mean_of}
        if not averaged:
            return payloads
        if self._population[0] is not clients._sorted_ids:
            self._population = clients._sorted_ids, _codes(clients._sorted_ids)
        roster, codes = _Roster.of(payloads), self._population[1]
        roster.admit(codes)
        if roster.part_with(~np.isin(roster.codes, codes)):
            roster.start_again()
            payloads = _without(payloads, averaged)
        weighting = next(iter(averaged.values())).weighting or _weighting_of_rule(server, clients, batching)
        terms = np.array([roster.generation, weighting == "uniform"], np.float32)
        return {**payloads, **roster.arrays(), means.TERMS: terms}


def after_round(
    plan: Plan, start: Payloads, payloads: Payloads, result: RoundResult, cohort: Sequence[Any]
) -> Payloads:
    """Returns `payloads` with the new means. `start` has the payloads as the last round left them."""
    averaged = {key: spec.mean_of for key, spec in plan.payloads.items() if spec.mean_of is not None}
    if not averaged:
        return payloads
    names = set(map(payload_arrays.name_of, averaged))
    reports, newcomers, gained = result.payloads[means.COUNTS].tolist()
    if not reports:  # the clients' rate was 0
        names |= set(map(str, _Roster.of(start).arrays()))
        return _without(payloads, names) | _only(start, names)

    roster = _Roster.of(payloads)
    finished, failed = roster.among(result.examples), roster.among([failure.client for failure in result.failures])
    has_lost_state = round(newcomers) > np.count_nonzero(finished & (roster.status != _COUNTED))
    # Layers have been frozen or unfrozen, or a checkpoint has means but no roster.
    has_other_sums = _only(payloads, names).keys() != (averaged.keys() if roster.weight else set())
    roster.status[finished] = _COUNTED
    roster.absence += min(1, len(cohort) / np.count_nonzero(roster.status != _AWAY))
    roster.absence[finished] = 0
    has_left = roster.part_with(roster.among(cohort) & ~finished & ~failed)  # these have no examples
    if has_left or has_lost_state or has_other_sums:
        roster.start_again()
        return _without(payloads, names) | roster.arrays()

    # A client that has yet to report is a term of zero, as in SCAFFOLD's paper, with the mean weight of the others.
    roster.weight += gained
    divisor = roster.weight * int(np.sum(roster.status != _AWAY)) / int(np.sum(roster.status == _COUNTED))
    new = {
        key: np.asarray(
            payloads.get(key, 0) * (roster.divisor / divisor) + result.payloads[means.change_of(term)] / divisor,
            plan.payloads[key].dtype,
        )
        for key, term in averaged.items()
    }
    roster.divisor = divisor
    return {**payloads, **new, **roster.arrays()}


def _weighting_of_rule(server: Server, clients: Clients, batching: Batching) -> str:
    """Returns how `aggregation` weights the clients. Raises if that differs between the algorithm's weights."""
    first, *per_layer = (asked.rule for asked in server.choice.asked())
    if isinstance(first, Rule) and not per_layer:
        return first.weighting
    if server.signature is None:
        server.build(clients, batching)
    plan = server.plan()
    aggregator = server.aggregator(plan)
    found = {aggregator.weighting_for(i): w.path for i, w in enumerate(plan.weights) if w.in_algorithm and w.returns}
    if len(found) > 1:
        raise ArgumentError(
            f"{type(plan.config.algorithm).__name__} needs one weighting of the clients, but `aggregation` weights "
            f"them by examples for {found['examples']!r} and uniformly for {found['uniform']!r}. Give these layers' "
            "rules the same `weighting`."
        )
    return next(iter(found), "examples")


def _codes(clients: Collection[Any]) -> np.ndarray:
    return np.fromiter(map(seeds.stable_hash, clients), np.uint64, len(clients)).view(np.int64)


def _only(payloads: Payloads, names: Collection[str]) -> dict[Key, np.ndarray]:
    return {key: value for key, value in payloads.items() if payload_arrays.name_of(key) in names}


def _without(payloads: Payloads, names: Collection[str]) -> dict[Key, np.ndarray]:
    return {key: value for key, value in payloads.items() if payload_arrays.name_of(key) not in names}
