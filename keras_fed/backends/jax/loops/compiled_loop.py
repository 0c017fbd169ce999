"""Runs clients in compiled functions, many to a call. It chooses each call's form, and holds what has been compiled."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from keras_fed.backends.common import stacks
from keras_fed.backends.common.device.budget import StackBudget
from keras_fed.backends.common.metrics import MetricState
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.common.sparsity import Table
from keras_fed.backends.contract import CompactTable, Loop, LoopResults, Pieces
from keras_fed.backends.jax import accelerators, variables
from keras_fed.backends.jax.loops import capacities
from keras_fed.backends.jax.loops.capacities import Capacities, Rooms
from keras_fed.backends.jax.loops.client_arrays import ClientArrays
from keras_fed.backends.jax.loops.client_function import CallForm, ClientFunction, StepShapes
from keras_fed.backends.jax.loops.feed import Feed
from keras_fed.backends.jax.loops.local_training import BatchStep, LocalTraining
from keras_fed.backends.jax.loops.padded_run import CannotPad
from keras_fed.core.task import Task
from keras_fed.core.update import Key
from keras_fed.data.batches.client_batches import ClientBatches
from keras_fed.data.batches.packed_batches import PackedBatches
from keras_fed.plumbing import aligned

_KEPT_FUNCTIONS = 128  # the least recently used one makes way for another, and its code is freed
_CPU_DEPTH, _CPU_STACK_BYTES = 16, 2**22  # a stack on a CPU pays off only while it stays in the cache
_LEAST_BATCH, _LEAST_STACKED_BATCH = 32, 8  # the least room for a batch that is worth a compilation
_TURN_STEPS = 16  # that a stack on an accelerator takes in one call
_CALL_BYTES = 2**25  # enough for the tape and the rows of a usual call


@dataclasses.dataclass
class _Common:
    """What a loop shares with its copies."""

    why_unpadded: str | None = None  # why the plan's trace cannot run on padded batches
    functions: collections.OrderedDict[CallForm, ClientFunction] = dataclasses.field(
        default_factory=collections.OrderedDict
    )
    lock: Any = dataclasses.field(default_factory=threading.Lock)
    can_stack: bool = True
    batch_size: int = 1
    start: Callable[[int], Any] | None = None  # gives a replica what all of the round's clients start from
    metric_start: Sequence[Any] = ()


class JaxLoop(Loop):
    """The `Loop` that replays the trace of the model's step on padded batches, for one client or stack at a time."""

    threads = can_sum = True

    def __init__(self, plan: ModelPlan, metrics: MetricState) -> None:
        self._plan, self._metrics, self.columns = plan, metrics, list(plan.signature.specs)
        self._training, self._step = LocalTraining(plan, metrics), BatchStep(plan.step, plan)
        self._capacities = Capacities(self._training, self._step, metrics)
        self._common, self._budget, self._scratch = (
            _Common(),
            functools.cache(StackBudget),
            aligned.Scratch(_CALL_BYTES),
        )
        self._other_step = functools.lru_cache(_KEPT_FUNCTIONS)(
            lambda trace: BatchStep(plan.step.for_shapes(trace), plan)
        )

    def describe(self) -> str:
        how = "run op by op, since jit_compile is False"
        how = how if self._plan.config.jit_compile is False else "are compiled with XLA"
        if self._common.why_unpadded:
            return f"Steps {how}, from a trace for each shape of batch: {self._common.why_unpadded}."
        if not self._capacities.takes_any_size:
            return f"Steps {how}, from a trace for each shape of batch: the step needs to know it."
        return f"Steps {how}{', and clients take them together' * self.stacks}."

    def suited_to(self, group: Sequence[ClientBatches], batch_size: int) -> JaxLoop:
        """Returns this loop or its stacked form. The choice depends on shapes and on the device, never on timing."""
        if not self._common.can_stack or not (accelerators.names() or self._stacks_pay(group, batch_size)):
            return self
        loop = copy.copy(self)
        loop.stacks = loop.is_fast = True
        loop.fast_path_errors = jax.errors.JaxRuntimeError, TypeError, ValueError, NotImplementedError
        loop.budget = self._budget() if accelerators.names() else None
        return loop

    def _stacks_pay(self, group: Sequence[ClientBatches], batch_size: int) -> bool:
        if self._common.why_unpadded or not stacks.is_worthwhile(group, batch_size):
            return False
        rooms = dict.fromkeys(map(str, self._plan.step.symbols), _LEAST_STACKED_BATCH)
        return _CPU_DEPTH * self._capacities.client_bytes(rooms) <= _CPU_STACK_BYTES

    def careful(self) -> JaxLoop:
        loop = copy.copy(self)
        loop.stacks, loop.is_fast, loop.budget = False, False, None
        return loop

    def give_up(self, error: Exception) -> None:
        self._common.can_stack = False

    def start_round(self, task: Task, batch_size: int, metric_start: Sequence[Any]) -> None:
        training, keys = self._training, list(self._plan.payloads)
        training.set_rates(task.round)
        start = {i: variables.peek(training.variables[i]) for i in training.shared}
        start |= zip(training.metrics, metric_start, strict=True)
        down = {
            keys.index(key): variables.tensor(task.payloads[key] if key in task.payloads else spec.zeros())
            for key, spec in self._plan.payloads_by("down").items()
        }
        self._common.start = functools.cache(functools.partial(accelerators.put, (start, down, np.float32(task.round))))
        self._common.batch_size, self._common.metric_start = batch_size, metric_start

    def run(
        self,
        batches: PackedBatches,
        tables: Mapping[Table, CompactTable],
        states: Mapping[Key, np.ndarray],
        replica: int,
    ) -> LoopResults:
        return self.run_summed(batches, tables, states, replica, None)

    def run_summed(
        self,
        batches: PackedBatches,
        tables: Mapping[Table, CompactTable],
        states: Mapping[Key, np.ndarray],
        replica: int,
        factors: np.ndarray | None,
    ) -> LoopResults:
        compact = [tables[table] for table in self._plan.sparse_tables()]
        train = functools.partial(self._clients, Feed(self._plan, batches, compact))
        return self._results(train, batches, compact, states, replica, factors)

    def run_pieces(self, seed: int, pieces: Pieces, states: Mapping[Key, np.ndarray], replica: int) -> LoopResults:
        tables = self._plan.sparse_tables()

        def train(arrays: ClientArrays, members: np.ndarray) -> None:
            feeds = (Feed(self._plan, p.batches, [p.tables[t] for t in tables], p.continues) for p in pieces())
            self._in_turns(arrays, feeds, members)

        first = next(pieces())
        return self._results(train, first.batches, [first.tables[table] for table in tables], states, replica, None)

    def _results(self, train: Callable[[ClientArrays, np.ndarray], None], *call: Any) -> LoopResults:
        """Trains a call's clients, and again from a lower loss scale those that have skipped too many steps."""
        common = self._common
        assert common.start is not None
        arrays = ClientArrays(self._training, common.start, *call)
        try:
            while arrays.pending.any():
                train(arrays, np.flatnonzero(arrays.pending))
        except CannotPad as error:
            common.why_unpadded = f"padding is unsafe, since {error}"
            return self._results(train, *call)
        return arrays.results(self._metrics, common.metric_start)

    def _clients(self, feed: Feed, arrays: ClientArrays, members: np.ndarray) -> None:
        """Runs the members. On an accelerator all share stacks, with those of about as many steps together."""
        fits = np.logical_and.reduceat(feed.fits, feed.bounds[:, 0])[members] & (not self._common.why_unpadded)
        for member in members[~fits]:
            self._in_turns(arrays, [feed], member[None])
        least = None if self.budget else _LEAST_STACKED_BATCH if self.stacks else _LEAST_BATCH
        groups = self._capacities.groups(feed, members[fits], arrays.rows, self._common.batch_size, least)
        for group, rooms, rows in groups if fits.any() else ():
            if self.budget is None:
                self._whole(arrays, feed, group, rooms, rows)
                continue
            size = self._capacities.client_bytes(dict(rooms), np.maximum(rows, arrays.rows.max(axis=0)))
            depth = self.budget.depth(size, len(group))
            step = 1 << max(depth.bit_length() - 3, 0)  # so that cohorts of about the same size share a compilation
            depth = min(-(-depth // step) * step, self.budget.limit)
            group = group[np.argsort(-feed.bounds[group, 1], kind="stable")]
            for first in range(0, len(group), depth):
                self._in_turns(arrays, [feed], group[first : first + depth], depth, (rooms, rows))

    def _whole(self, arrays: ClientArrays, feed: Feed, group: np.ndarray, rooms: Rooms, rows: tuple[int, ...]) -> None:
        """Runs clients from start to end, as many in a call as it has room for."""
        depth = _CPU_DEPTH if self.stacks else 1
        shapes, clients = capacities.step_shapes(self._step, rooms), self._capacities.clients(arrays.is_summed, depth)
        is_long = feed.bounds[group, 1] > shapes.steps
        for member in group[is_long]:
            self._in_turns(arrays, [feed], member[None], 1, (rooms, rows))
        group = group[~is_long]
        call_rows = self._capacities.call_rows(arrays.rows[group].max(axis=0, initial=0), clients)
        form = CallForm("whole", depth, clients, rows, call_rows, arrays.is_summed, shapes)
        needs = np.column_stack([np.ones_like(group), feed.bounds[group, 1], arrays.rows[group]])
        while len(group):
            count = (needs.cumsum(axis=0) <= [clients, shapes.steps, *call_rows]).all(axis=1).sum()
            members, group, needs = group[:count], group[count:], needs[count:]
            with self._scratch.lent() as empty:
                tape, batches = feed.tape(feed.bounds[members], clients, self._step, shapes, empty)
                given = arrays.inputs(members, form, empty), arrays.put(tape), arrays.running
                outputs, numbers = jax.block_until_ready(self._function(form)(*given))
                arrays.add_numbers(members, feed.bounds[members, 1], feed, batches, numbers)
                arrays.take(members, outputs)

    def _in_turns(
        self, arrays: ClientArrays, feeds: Iterable[Feed], members: np.ndarray, depth: int = 1, room: Any = None
    ) -> None:
        """Runs one stack in several calls, between which its values stay on the device.

        Args:
            room: The rooms and the client's rows, if they are the same for all feeds.
        """
        carried = form = given = None
        for feed in feeds:
            groups = self._capacities.groups(feed, members, arrays.rows, self._common.batch_size, None)
            rooms, rows = room or next(groups)[1:]
            if form is None:
                call_rows = self._capacities.call_rows(arrays.rows[members].sum(axis=0), depth)
                form = CallForm("begin", depth, depth, rows, call_rows, False, None)
                carried = self._function(form)(given := arrays.inputs(members, form, aligned.shareable))
            for bounds, shapes in self._turns(feed, members, depth, rooms):
                function = self._function(form._replace(phase="steps", shapes=shapes))
                with self._scratch.lent() as empty:
                    tape, batches = feed.tape(bounds, depth, self._step_of(shapes.trace), shapes, empty)
                    carried, numbers = jax.block_until_ready(function(given, arrays.put(tape), carried))
                arrays.add_numbers(members, bounds[:, 1], feed, batches, numbers)
        assert form is not None
        function = self._function(form._replace(phase="end", summed=arrays.is_summed))
        arrays.take(members, function(given, carried, arrays.running))

    def _turns(
        self, feed: Feed, members: np.ndarray, depth: int, rooms: Rooms
    ) -> Iterator[tuple[np.ndarray, StepShapes]]:
        """Cuts a stack's batches into those of single calls, and yields their bounds and shapes."""
        (first, count), common, done = feed.bounds[members].T, self._common, 0

        def trace_for(number: int) -> Any:
            return None if depth > 1 or (feed.fits[number] and not common.why_unpadded) else feed.shapes(number)

        for trace, run in itertools.groupby(range(first[0], first[0] + count.max()), trace_for):
            step, end = self._step_of(trace), done + len(list(run))
            most = _TURN_STEPS if accelerators.names() else 0
            shapes = capacities.step_shapes(step, () if trace else rooms, trace, depth, most)
            while done < end:
                steps = min(shapes.steps // depth, end - done)
                yield np.stack([first + np.minimum(done, count), np.clip(count - done, 0, steps)], 1), shapes
                done += steps

    def _step_of(self, trace: Any) -> BatchStep:
        return self._step if trace is None else self._other_step(trace)

    def _function(self, form: CallForm) -> ClientFunction:
        with self._common.lock:
            functions = self._common.functions
            if form not in functions:
                functions[form] = ClientFunction(self._training, form, self._step_of(form.shapes and form.shapes.trace))
                if len(functions) > _KEPT_FUNCTIONS:
                    functions.popitem(last=False)
            functions.move_to_end(form)
            return functions[form]
