"""Runs clients in this process, on as many threads as there are cores."""

from __future__ import annotations

import contextlib
import dataclasses
import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_fed import _threads, compat
from keras_fed.aggregation.choice import Rules
from keras_fed.aggregation.totals import Totals
from keras_fed.analysis import trace
from keras_fed.analysis.plan import Plan
from keras_fed.client import misfit
from keras_fed.client.intake import Task
from keras_fed.client.own import Own
from keras_fed.client.site import Site
from keras_fed.client.worker import RowSource, Worker
from keras_fed.data.batching import Schedule, full_size
from keras_fed.data.clients import Clients
from keras_fed.engines.outcome import Failure, Outcome, Record
from keras_fed.errors import Error

WINDOW = 256  # clients that are loaded at a time
_CALL_BYTES = 2**24  # of data, rows and dense changes, in one call
_CALL_COST = 1000  # steps, beside which a call's own price is small
_LANE_BYTES = 2**31  # of weights that all threads together may hold copies of


class LocalEngine:
    def __init__(self, site: Site, rules: Callable[[Plan], Rules], own: Mapping[Any, Own]) -> None:
        self._site, self._rules, self._own = site, rules, own
        self._threads = 1 if trace.has_accelerator() else _threads.cores()

    def run(self, task: Task, clients: Clients, cohort: Sequence[Any], source: RowSource, records: bool) -> Outcome:
        """Results are folded in an order that timing has no say in, so the same cohort gives the same bits."""
        outcome = Outcome()
        for start in range(0, len(cohort), WINDOW):
            schedules = self.schedules(task, clients, cohort[start : start + WINDOW], outcome.failures)
            if not schedules:
                continue
            worker = outcome.worker = self._site.worker(schedules, task, source)
            worker.start_round(task.round, full_size(schedules, task.batching))
            job = _Job(worker, source, self._rules(worker.plan), self._own, task.training, records)
            threads = max(1, min(self._threads, _LANE_BYTES // (worker.dense_bytes or 1))) if worker.loop.threads else 1
            by_id = {schedule.client: schedule for schedule in schedules}
            calls = _calls(schedules, threads, sum(map(worker.memory, schedules)))
            with contextlib.closing(_threads.in_parallel(job.run, calls, threads)) as parts:
                for part in parts:
                    for failure in part.failures:
                        if misfit.is_misfit(failure.error):
                            raise misfit.explain(by_id[failure.client], failure.error) from failure.error
                    _fold(outcome, part)
        return outcome

    def schedules(self, task: Task, clients: Clients, ids: Sequence[Any], failures: list[Failure]) -> list[Schedule]:
        """Those of the clients that have examples. The user's own code runs here, on the calling thread."""
        loaded = _each(((client, None) for client in ids), lambda client, _: clients[client], failures)
        if clients._collation.collate is None:
            self._site.intake.look_at(loaded, () if clients._is_lazy else itertools.islice(clients.items(), WINDOW))
        scheduled = _each(
            loaded, lambda client, data: self._site.intake.schedule(client, data, clients._collation, task), failures
        )
        return [schedule for _, schedule in scheduled if schedule.size]


def _each(items: Iterable[tuple[Any, Any]], function: Callable[[Any, Any], Any], failures: list[Failure]) -> list[Any]:
    results = []
    for client, item in items:
        try:
            results.append((client, function(client, item)))
        except Error:
            raise
        except Exception as error:
            failures.append(Failure(client, error))
    return results


@dataclasses.dataclass(frozen=True)
class _Job:
    worker: Worker
    source: RowSource
    rules: Rules
    own: Mapping[Any, Own]
    training: bool
    records: bool

    def run(self, schedules: Sequence[Schedule], lane: int) -> Outcome:
        outcome = Outcome()
        try:
            own = [self.own.get(schedule.client, {}) for schedule in schedules]
            updates = self.worker.run(schedules, self.source, self.rules.demands, own, lane)
        except Error:
            raise
        except Exception as error:
            if len(schedules) == 1:
                return Outcome(failures=[Failure(schedules[0].client, error)])
            for schedule in schedules:  # to learn whose failure it was
                _fold(outcome, self.run([schedule], lane))
            return outcome
        good = updates.finite()
        if self.training and compat.is_loss_scaled(self.worker.plan.model.optimizer):
            good &= ~np.isnan(updates.metrics).any(axis=1)  # loss scaling skips such steps, so the update looks fine
        if not good.all():
            cause = FloatingPointError("its update is not finite; look for NaN in its data, or lower the learning rate")
            outcome.failures = [Failure(client, cause) for client in itertools.compress(updates.clients, ~good)]
            updates = updates.select(good)
        if updates.clients:
            outcome.totals, outcome.finished = Totals.of(updates, self.rules.of, self.worker.plan), updates.clients
            outcome.own = {client: own for client, own in zip(updates.clients, updates.own, strict=True) if own}
        if self.records:
            records = map(Record, updates.examples.tolist(), updates.metrics)
            outcome.records = dict(zip(updates.clients, records, strict=True))
        return outcome


def _fold(outcome: Outcome, part: Outcome) -> None:
    if outcome.totals is None:
        outcome.totals = part.totals
    elif part.totals is not None:
        outcome.totals.add(part.totals)
    outcome.finished += part.finished
    outcome.failures += part.failures
    outcome.records |= part.records
    outcome.own |= part.own


def _calls(schedules: Sequence[Schedule], threads: int, held: int) -> list[list[Schedule]]:
    """Groups clients into calls of equal cost: as few as memory allows, or where work is long, a few per thread."""
    costs = [schedule.cost() for schedule in schedules]
    each = max(held / _CALL_BYTES / threads, min(sum(costs) / _CALL_COST / threads, 4), 1)
    count = min(len(schedules), threads * math.ceil(each))
    calls: list[tuple[int, int, list[Schedule]]] = [(0, i, []) for i in range(count)]
    for cost, schedule in sorted(zip(costs, schedules, strict=True), key=lambda pair: -pair[0]):
        total, i, members = calls[0]
        members.append(schedule)
        heapq.heapreplace(calls, (total + cost, i, members))
    return [members for _, _, members in sorted(calls, reverse=True)]
