"""Runs clients in this process, on as many threads as there are cores. Every other engine builds on this."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import heapq
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from keras_fed import backends
from keras_fed.adaptation import layers
from keras_fed.adaptation.request import Statistics, Summarizer
from keras_fed.aggregation import Aggregator, per_weight
from keras_fed.aggregation.aggregator import AggregationContext
from keras_fed.backends.common import diagnostics
from keras_fed.backends.common.device import sums
from keras_fed.backends.contract import Program
from keras_fed.client import missing_values, rows_read
from keras_fed.client.results import Failure
from keras_fed.client.trainer import ClientTrainer, Reading, TablesByPosition, is_out_of_memory
from keras_fed.client.trainer_cache import TrainerCache
from keras_fed.core.task import Task
from keras_fed.data.batches.client_batches import ClientBatches, estimated, held_bytes
from keras_fed.data.clients import Clients
from keras_fed.engines.contract import AdaptPass, AdaptResult, Engine, Job, PlanChanged, Runner, layout
from keras_fed.engines.round_result import RoundResult
from keras_fed.errors import Error, RoundError, gist
from keras_fed.plumbing import parallel

WINDOW = 256  # clients that are loaded at a time
_SURVEY_WINDOW = 16  # the same in `adapt`, which gains nothing from more
_WINDOW_BYTES = 2**22  # of data, below which a window takes in further clients
_MAX_WINDOW_BYTES = 2**26  # from which it takes in no more, if it has enough for all threads
_FEWEST_CLIENTS = 4  # in a window, for each thread
_CALL_BYTES = 2**24  # the most data, rows and dense changes in one call
_DEVICE_CALL_BYTES = 2**28  # the same on an accelerator, where a stack should be as deep as its memory allows
_TABLE_BYTES = 2**19  # or this much per table: every call pays for every table, so many tables need large calls
_CALL_COST = 1000  # the number of steps from which the overhead of a call is small
_CLIENT_COST, _STACK_COST = 4, 200  # in examples: what a step costs per client, and for a whole stack
_REPLICA_BYTES = 2**31  # of weights that all threads together may hold copies of


class Local(Engine):
    """The default engine."""

    def _start(self, cache: TrainerCache) -> Runner:
        return LocalRunner(cache)


class LocalRunner:
    """Loads a cohort in windows, groups each window into a few calls, and folds their results in a fixed order."""

    loads_here, has_workers = True, False
    simulates = True  # whoever runs it can mend the clients' data, so gaps in that are an error

    def __init__(self, cache: TrainerCache, threads: int | None = None) -> None:
        self.cache = cache
        self._devices = backends.active().devices.of(cache.model)
        self._threads = len(self._devices) or (
            1 if backends.active().devices.has_accelerator() else threads or parallel.cores()
        )
        self._has_summed = False  # whether the last round's dense changes were added up by the loop

    def run(self, job: Job) -> RoundResult:
        """Runs the cohort. Results are merged in an order that timing cannot change, so runs repeat bit for bit."""
        result = RoundResult()
        for group in itertools.chain.from_iterable(map(_by_length, self._windows(job, result.failures))):
            trainer = self._trainer(group, job)
            if result.program not in (None, trainer.program) and layout(result.program) != layout(trainer.program):
                raise PlanChanged
            aggregator = job.aggregator(trainer.plan)
            call = _Call(job, self._executing(trainer, group, aggregator, job), aggregator, self.simulates)
            call.trainer.start_round(job.task, group)
            result.program = trainer.program
            calls, threads = self._divide(call.trainer, group)
            call.trainer.loop.one_thread = 2 * min(len(calls), threads) > parallel.cores()
            with contextlib.closing(parallel.in_parallel(call.run, calls, threads)) as parts:
                for part in parts:
                    result.add(part, aggregator, job.details)
        if job.task.returns_update:
            self._has_summed = result.sums is not None
        return result

    def prepare(self, job: Job, failures: list[Failure]) -> Program | None:
        for client in job.cohort:
            if group := self.load(job.task, job.clients, [client], failures):
                return self._trainer(group, job).program
        return None

    def readings(self, job: Job, failures: list[Failure]) -> Iterator[Reading]:
        for group in self._windows(job, failures):
            yield self._trainer(group, job).reading(group)

    def gather(self, job: Job, survey: AdaptPass, failures: list[Failure]) -> AdaptResult:
        model, request = self.cache.model, survey.request
        summarizer = Summarizer(model, request, None if self.cache.holds_global_weights else survey.weights)
        total, count = None, 0
        for start in range(0, len(job.cohort), _SURVEY_WINDOW):
            group = self.load(job.task, job.clients, job.cohort[start : start + _SURVEY_WINDOW], failures)
            if group and not request.positions:
                return AdaptResult(1, group[0].signatures()[0])
            pairs = [(batches.client, batches) for batches in group]
            for _, arrays in _each(pairs, lambda _, batches: summarizer.arrays(batches), failures):
                total = total or Statistics(layers.adaptable(model), request)  # whose layers are built by now
                total.merge(arrays)
                count += 1
        return AdaptResult(count, None, total)

    def describe(self, program: Program) -> str:
        loop = program.last_loop or program.loop
        sentences = [loop.describe()]
        if loop.budget is not None:
            sentences += [loop.budget.describe(), f"{self.cache.examples.nbytes / 1e6:,.1f} MB of examples are cached."]
            sentences.append("Dense changes are summed " + ("on the device." if self._has_summed else "on the host."))
        accelerators = backends.active().accelerators
        devices = self._devices or (accelerators.names()[:1] if accelerators else ())
        if devices and program.loop.threads:
            sentences.append(f"Clients run on {', '.join(devices)}.")
        return " ".join(sentences)

    def load(self, task: Task, clients: Clients, ids: Sequence[Any], failures: list[Failure]) -> list[ClientBatches]:
        """Returns the batches of the clients that have examples. The user's loaders and samplers run on this thread."""
        adapter = self.cache.adapter
        loaded = _each(((client, None) for client in ids), lambda client, _: clients[client], failures)
        if clients._collation.collate is None:
            with self.cache.trying_out():
                adapter.look_at(loaded, () if clients._is_lazy else itertools.islice(clients.items(), WINDOW))
        batched = _each(
            loaded,
            lambda client, data: adapter.batches_of(client, data, clients._collation, task, not clients._is_lazy),
            failures,
        )
        return [client_batches for _, client_batches in batched if client_batches.size]

    def _windows(self, job: Job, failures: list[Failure]) -> Iterator[list[ClientBatches]]:
        """Loads the cohort a window of clients at a time, so that memory stays bounded.

        The first few clients tell how many more there is room for. Those with little data make a longer window, in
        which more of them have the same batch sizes.
        """
        if job.loaded is not None:
            yield job.loaded
            return
        group: list[ClientBatches] = []
        start, tried, held, count = 0, 0, 0, min(fewest := _FEWEST_CLIENTS * self._threads, WINDOW)
        while start < len(job.cohort):
            loaded = self.load(job.task, job.clients, job.cohort[start : start + count], failures)
            group += loaded
            start, tried, held = start + count, tried + count, held + _data_bytes(loaded)
            room = max(_MAX_WINDOW_BYTES * tried // (held + 1), fewest)
            is_full = tried >= room or (tried % WINDOW == 0 and held >= _WINDOW_BYTES)
            if is_full or start >= len(job.cohort):
                yield from [group] if group else []
                group, loaded, tried, held = [], [], 0, 0
            count = min(room - tried, WINDOW - tried % WINDOW)

    # Other engines override the rest.

    def _trainer(self, group: Sequence[ClientBatches], job: Job) -> ClientTrainer:
        trainer = self._with_weights(group, job.task)
        trainer.check_metrics(job.task, group, job.source)
        return trainer

    def _with_weights(self, group: Sequence[ClientBatches], task: Task) -> ClientTrainer:
        """Returns the trainer for these clients, on a model that has the global weights."""
        return self.cache.trainer(group, task)

    def _executing(
        self, trainer: ClientTrainer, group: Sequence[ClientBatches], aggregator: Aggregator, job: Job
    ) -> ClientTrainer:
        task, weighting = job.task, None
        needs_each = task.transforms or task.site_transforms or job.details.update_bytes
        # Sums stay tensors, which only the server's own process can use.
        if trainer.loop.can_sum and task.returns_update and self.cache.holds_global_weights and not needs_each:
            weighting = per_weight.weighting_of_mean(aggregator, sums.positions(trainer.plan))
        return trainer.suited_to(task, group, weighting)

    def _divide(self, trainer: ClientTrainer, group: Sequence[ClientBatches]) -> tuple[list[list[ClientBatches]], int]:
        """Divides the clients into calls. Also returns the number of threads that make them."""
        room = self._threads if self._devices else _REPLICA_BYTES // (trainer.dense_bytes or 1)
        threads = max(1, min(self._threads, room)) if trainer.loop.threads else 1
        on_device = trainer.loop.budget is not None
        divide = functools.partial(_calls_of_stacks, even=on_device) if trainer.loop.stacks else _calls
        call_bytes = max(_CALL_BYTES, _TABLE_BYTES * min(len(trainer.plan.tables), 256))
        call_bytes = _DEVICE_CALL_BYTES if on_device else call_bytes
        return divide(group, threads, trainer.memory(group) / call_bytes), threads


def _by_length(group: list[ClientBatches]) -> list[list[ClientBatches]]:
    """Sets the clients that run in pieces apart, so that the others can still share calls and stacks."""
    long = [client_batches for client_batches in group if client_batches.is_long]
    return [part for part in ([c for c in group if not c.is_long] if long else group, long) if part] or [group]


def _data_bytes(group: Sequence[ClientBatches]) -> int:
    """Estimates the memory of the clients' data, including the Python objects around their arrays."""
    return 2**10 * len(group) + estimated(group, held_bytes)


def _each(items: Iterable[tuple[Any, Any]], function: Callable[[Any, Any], Any], failures: list[Failure]) -> list[Any]:
    """Applies the function to each pair of a client and an item. A client on which it raises goes into `failures`."""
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
class _Call:
    """Runs some clients of a job on one thread."""

    job: Job
    trainer: ClientTrainer
    aggregator: Aggregator
    simulates: bool

    def run(self, group: Sequence[ClientBatches], replica: int) -> RoundResult:
        job, program = self.job, self.trainer.program

        def run(*some: ClientBatches) -> missing_values.Outcome:
            states = [job.state_of(client_batches.client) for client_batches in some]
            return self.trainer.run(job.task, some, job.source, states, self.aggregator.needs_rows(), replica)

        try:
            outcome = run(*group)
            if self.simulates:
                missing_values.check(group, outcome, program, run)
        except Error:
            raise
        except Exception as error:
            if len(group) == 1:
                return self._failed(group[0], error, run)
            outcome = None
        if outcome is None:  # outside the handler, whose error may hold on to a device's memory
            return self._in_halves(group, replica)
        results, failures = outcome
        context = AggregationContext(job.task.round, program.plan.weights, TablesByPosition(program.plan, job.source))
        result = RoundResult.of(results, program, self.aggregator, context, job.details)
        result.failures += failures
        if job.details.rows:
            result.rows = rows_read.of_each(self.trainer, group, replica)
        return result

    def _failed(
        self, client: ClientBatches, error: Exception, run: Callable[..., missing_values.Outcome]
    ) -> RoundResult:
        """Returns the failure of a client that ran by itself, or raises if the whole run cannot go on."""
        if is_out_of_memory(error):
            raise RoundError(
                f"Client {client.client!r} does not fit into the device's memory even by itself ({gist(error)}). "
                "Lower `batch_size`, or keep large embedding tables in host memory."
            ) from error
        if self.simulates:
            missing_values.check_failed(client, self.trainer.program, run)
        if backends.active().compiler.is_misfit(error):
            raise diagnostics.explain(client, error) from error
        return RoundResult(failures=[Failure(client.client, error)])

    def _in_halves(self, group: Sequence[ClientBatches], replica: int) -> RoundResult:
        """Runs each half of the clients by itself, to learn which of them failed."""
        result = RoundResult()
        for half in group[: len(group) // 2], group[len(group) // 2 :]:
            result.add(self.run(half, replica), self.aggregator, self.job.details)
        return result


def _calls(group: Sequence[ClientBatches], threads: int, fewest: float) -> list[list[ClientBatches]]:
    """Groups clients into calls of equal cost: the `fewest` that fit, or where work is long, a few per thread."""
    costs = [client_batches.cost() for client_batches in group]
    each = max(fewest / threads, min(sum(costs) / _CALL_COST / threads, 4), 1)
    count = min(len(group), threads * math.ceil(each))
    calls: list[tuple[int, int, list[ClientBatches]]] = [(0, i, []) for i in range(count)]
    for cost, client_batches in sorted(zip(costs, group, strict=True), key=lambda pair: -pair[0]):
        total, i, members = calls[0]
        members.append(client_batches)
        heapq.heapreplace(calls, (total + cost, i, members))
    return [members for _, _, members in sorted(calls, reverse=True)]


def _calls_of_stacks(
    group: Sequence[ClientBatches], threads: int, fewest: float, even: bool
) -> list[list[ClientBatches]]:
    """Cuts the clients, in the order of their batch sizes, into calls of equal cost: the `fewest` that fit.

    With `even`, a stack's own cost is shared among its clients, so that even a single stack is cut into equal parts.
    """
    ordered = sorted(group, key=operator.attrgetter("sizes"))
    sizes = [client_batches.sizes for client_batches in ordered]
    share = np.array([True, *map(operator.ne, sizes[1:], sizes)])  # the first client of a stack bears its cost
    if even:
        share = 1 / np.bincount(stack := share.cumsum())[stack]
    steps, examples = np.array([*map(len, sizes)]), np.array([*map(sum, sizes)])
    costs = np.cumsum(examples + steps * (_CLIENT_COST + _STACK_COST * share))
    count = threads * math.ceil(max(fewest / threads, 1))
    cuts = np.searchsorted(costs, costs[-1] * np.arange(count + 1) / count, side="right").tolist()
    return [ordered[start:end] for start, end in itertools.pairwise([*cuts[:-1], len(ordered)]) if start < end]
