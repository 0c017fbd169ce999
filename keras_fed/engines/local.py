"""Runs clients in this process, on as many threads as there are cores."""

from __future__ import annotations

import contextlib
import dataclasses
import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from keras_fed import _threads
from keras_fed.aggregation.choice import Rules
from keras_fed.analysis import trace
from keras_fed.client import devices, misfit
from keras_fed.client.intake import Task
from keras_fed.client.site import check_metrics
from keras_fed.client.worker import Reading, RowSource, Worker
from keras_fed.data.batching import Schedule, full_size
from keras_fed.data.clients import Clients
from keras_fed.engines.contract import Engine, Federation, Runner
from keras_fed.engines.outcome import Failure, Outcome
from keras_fed.errors import Error

WINDOW = 256  # clients that are loaded at a time
_CALL_BYTES = 2**24  # of data, rows and dense changes, in one call
_CALL_COST = 1000  # steps, beside which a call's own price is small
_LANE_BYTES = 2**31  # of weights that all threads together may hold copies of


class Local(Engine):
    def _start(self, federation: Federation) -> Runner:
        return LocalRunner(federation)


class LocalRunner:
    """Other engines override `_worker`, `_executing` and `_divide`."""

    loads_here, may_drop = True, False

    def __init__(self, federation: Federation, threads: int | None = None) -> None:
        self._federation = federation
        self._devices = devices.of(federation.sites.model)
        self._threads = len(self._devices) or (1 if trace.has_accelerator() else threads or _threads.cores())

    def run(self, task: Task, clients: Clients, cohort: Sequence[Any], source: RowSource, records: bool) -> Outcome:
        """Results are folded in an order that timing has no say in, so the same cohort gives the same bits."""
        outcome = Outcome()
        for schedules in self._windows(task, clients, cohort, outcome.failures):
            worker = outcome.worker = self._worker(schedules, task)
            check_metrics(worker, schedules, task, source)
            rules = self._federation.rules_for(task, worker.plan)
            job = _Job(self._executing(worker, rules), source, rules, self._federation, task, records)
            job.worker.start_round(task.round, full_size(schedules, task.batching))
            by_id = {schedule.client: schedule for schedule in schedules}
            with contextlib.closing(_threads.in_parallel(job.run, *self._divide(worker, schedules))) as parts:
                for part in parts:
                    for failure in part.failures:
                        if misfit.is_misfit(failure.error):
                            raise misfit.explain(by_id[failure.client], failure.error) from failure.error
                    outcome.add(part)
        return outcome

    def prepare(
        self, task: Task, clients: Clients, ids: Iterable[Any], source: RowSource, failures: list[Failure]
    ) -> Worker | None:
        for client in ids:
            if schedules := self.schedules(task, clients, [client], failures):
                worker = self._worker(schedules, task)
                check_metrics(worker, schedules, task, source)
                return worker
        return None

    def readings(self, task: Task, clients: Clients, source: RowSource, failures: list[Failure]) -> Iterator[Reading]:
        for schedules in self._windows(task, clients, clients._sorted_ids, failures):
            yield self._worker(schedules, task).reading(schedules)

    def describe(self, worker: Worker) -> str:
        spread = f" Clients run on {', '.join(self._devices)}." * bool(self._devices and worker.loop.threads)
        return worker.loop.describe() + spread

    def schedules(self, task: Task, clients: Clients, ids: Sequence[Any], failures: list[Failure]) -> list[Schedule]:
        """Those of the clients that have examples. The user's own code runs here, on the calling thread."""
        intake = self._federation.sites.intake
        loaded = _each(((client, None) for client in ids), lambda client, _: clients[client], failures)
        if clients._collation.collate is None:
            intake.look_at(loaded, () if clients._is_lazy else itertools.islice(clients.items(), WINDOW))
        scheduled = _each(
            loaded, lambda client, data: intake.schedule(client, data, clients._collation, task), failures
        )
        return [schedule for _, schedule in scheduled if schedule.size]

    def _windows(
        self, task: Task, clients: Clients, ids: Sequence[Any], failures: list[Failure]
    ) -> Iterator[list[Schedule]]:
        for start in range(0, len(ids), WINDOW):
            if schedules := self.schedules(task, clients, ids[start : start + WINDOW], failures):
                yield schedules

    def _worker(self, schedules: Sequence[Schedule], task: Task) -> Worker:
        return self._federation.sites.of(task).worker(schedules, task)

    def _executing(self, worker: Worker, rules: Rules) -> Worker:
        return worker

    def _divide(self, worker: Worker, schedules: Sequence[Schedule]) -> tuple[list[list[Schedule]], int]:
        """The calls, and the number of threads that make them."""
        room = self._threads if self._devices else _LANE_BYTES // (worker.dense_bytes or 1)
        threads = max(1, min(self._threads, room)) if worker.loop.threads else 1
        return _calls(schedules, threads, sum(map(worker.memory, schedules))), threads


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
    federation: Federation
    task: Task
    records: bool

    def run(self, schedules: Sequence[Schedule], lane: int) -> Outcome:
        outcome = Outcome()
        try:
            own = [self.federation.own_of(self.task, schedule.client) for schedule in schedules]
            updates = self.worker.run(schedules, self.source, self.rules.demands, own, lane)
        except Error:
            raise
        except Exception as error:
            if len(schedules) == 1:
                return Outcome(failures=[Failure(schedules[0].client, error)])
            for schedule in schedules:  # to learn whose failure it was
                outcome.add(self.run([schedule], lane))
            return outcome
        return Outcome.of(updates, self.worker.plan, self.rules, self.records)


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
