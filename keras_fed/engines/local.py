"""Runs clients in this process, on as many threads as there are cores."""

from __future__ import annotations

import contextlib
import dataclasses
import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from keras_fed.aggregation.choice import Rules
from keras_fed.client.trainer import ClientTrainer, Reading, RowSource
from keras_fed.client.trainer_cache import check_metrics
from keras_fed.compiler import devices, diagnostics, trace
from keras_fed.core import parallel
from keras_fed.core.task import Task
from keras_fed.data.batching import ClientBatches, full_size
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
        self._threads = len(self._devices) or (1 if trace.has_accelerator() else threads or parallel.cores())

    def run(self, task: Task, clients: Clients, cohort: Sequence[Any], source: RowSource, records: bool) -> Outcome:
        """Results are folded in an order that timing has no say in, so the same cohort gives the same bits."""
        outcome = Outcome()
        for group in self._windows(task, clients, cohort, outcome.failures):
            worker = outcome.worker = self._worker(group, task)
            check_metrics(worker, group, task, source)
            rules = self._federation.rules_for(task, worker.plan)
            job = _Job(self._executing(worker, rules), source, rules, self._federation, task, records)
            job.worker.start_round(task.round, full_size(group, task.batching))
            by_id = {client_batches.client: client_batches for client_batches in group}
            with contextlib.closing(parallel.in_parallel(job.run, *self._divide(worker, group))) as parts:
                for part in parts:
                    for failure in part.failures:
                        if diagnostics.is_misfit(failure.error):
                            raise diagnostics.explain(by_id[failure.client], failure.error) from failure.error
                    outcome.add(part)
        return outcome

    def prepare(
        self, task: Task, clients: Clients, ids: Iterable[Any], source: RowSource, failures: list[Failure]
    ) -> ClientTrainer | None:
        for client in ids:
            if group := self.group(task, clients, [client], failures):
                worker = self._worker(group, task)
                check_metrics(worker, group, task, source)
                return worker
        return None

    def readings(self, task: Task, clients: Clients, source: RowSource, failures: list[Failure]) -> Iterator[Reading]:
        for group in self._windows(task, clients, clients._sorted_ids, failures):
            yield self._worker(group, task).reading(group)

    def describe(self, worker: ClientTrainer) -> str:
        spread = f" Clients run on {', '.join(self._devices)}." * bool(self._devices and worker.loop.threads)
        return worker.loop.describe() + spread

    def group(self, task: Task, clients: Clients, ids: Sequence[Any], failures: list[Failure]) -> list[ClientBatches]:
        """Those of the clients that have examples. The user's own code runs here, on the calling thread."""
        adapter = self._federation.sites.adapter
        loaded = _each(((client, None) for client in ids), lambda client, _: clients[client], failures)
        if clients._collation.collate is None:
            adapter.look_at(loaded, () if clients._is_lazy else itertools.islice(clients.items(), WINDOW))
        scheduled = _each(
            loaded, lambda client, data: adapter.batches_of(client, data, clients._collation, task), failures
        )
        return [client_batches for _, client_batches in scheduled if client_batches.size]

    def _windows(
        self, task: Task, clients: Clients, ids: Sequence[Any], failures: list[Failure]
    ) -> Iterator[list[ClientBatches]]:
        for start in range(0, len(ids), WINDOW):
            if group := self.group(task, clients, ids[start : start + WINDOW], failures):
                yield group

    def _worker(self, group: Sequence[ClientBatches], task: Task) -> ClientTrainer:
        return self._federation.sites.of(task).worker(group, task)

    def _executing(self, worker: ClientTrainer, rules: Rules) -> ClientTrainer:
        return worker

    def _divide(self, worker: ClientTrainer, group: Sequence[ClientBatches]) -> tuple[list[list[ClientBatches]], int]:
        """The calls, and the number of threads that make them."""
        room = self._threads if self._devices else _LANE_BYTES // (worker.dense_bytes or 1)
        threads = max(1, min(self._threads, room)) if worker.loop.threads else 1
        return _calls(group, threads, sum(map(worker.memory, group))), threads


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
    worker: ClientTrainer
    source: RowSource
    rules: Rules
    federation: Federation
    task: Task
    records: bool

    def run(self, group: Sequence[ClientBatches], replica: int) -> Outcome:
        outcome = Outcome()
        try:
            own = [self.federation.own_of(self.task, client_batches.client) for client_batches in group]
            updates = self.worker.run(group, self.source, self.rules.demands, own, replica)
        except Error:
            raise
        except Exception as error:
            if len(group) == 1:
                return Outcome(failures=[Failure(group[0].client, error)])
            for client_batches in group:  # to learn whose failure it was
                outcome.add(self.run([client_batches], replica))
            return outcome
        return Outcome.of(updates, self.worker.plan, self.rules, self.records)


def _calls(group: Sequence[ClientBatches], threads: int, held: int) -> list[list[ClientBatches]]:
    """Groups clients into calls of equal cost: as few as memory allows, or where work is long, a few per thread."""
    costs = [client_batches.cost() for client_batches in group]
    each = max(held / _CALL_BYTES / threads, min(sum(costs) / _CALL_COST / threads, 4), 1)
    count = min(len(group), threads * math.ceil(each))
    calls: list[tuple[int, int, list[ClientBatches]]] = [(0, i, []) for i in range(count)]
    for cost, client_batches in sorted(zip(costs, group, strict=True), key=lambda pair: -pair[0]):
        total, i, members = calls[0]
        members.append(client_batches)
        heapq.heapreplace(calls, (total + cost, i, members))
    return [members for _, _, members in sorted(calls, reverse=True)]
