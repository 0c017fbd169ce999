"""Runs stacks of clients, each step of a stack in one go. `common/stacks.py` says which clients share a stack."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from keras_fed.backends.common import stacks as stacking
from keras_fed.backends.common.bundled_tables import BundledTables
from keras_fed.backends.common.device.budget import StackBudget
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.common.sparsity import Table
from keras_fed.backends.common.stacks import Stacks
from keras_fed.backends.contract import CompactTable, Loop, LoopResults, difference
from keras_fed.backends.tensorflow import devices, tf_internals
from keras_fed.backends.tensorflow.loops import bundles, stacked_step
from keras_fed.backends.tensorflow.loops.client_variables import current_values, specs_of
from keras_fed.backends.tensorflow.loops.stacked_step import State
from keras_fed.backends.tensorflow.loops.step import LocalStep
from keras_fed.backends.tensorflow.loops.summing import Summing
from keras_fed.backends.tensorflow.tracing import feeds, randomness, replicas
from keras_fed.backends.tensorflow.tracing.graph import Output
from keras_fed.backends.tensorflow.tracing.metrics import GraphMetricState
from keras_fed.core.task import Task
from keras_fed.core.update import Key
from keras_fed.data.batches.packed_batches import PackedBatches

if TYPE_CHECKING:
    from keras_fed.backends.tensorflow.loops.compiled_loop import CompiledLoop


@dataclasses.dataclass
class _StackArguments:
    """The arguments of the traced function, as tensors or as their specs."""

    batches: list[Any]  # as `feeds.arguments` gives them. A batch is one step of a whole stack
    clients: Any  # the first client of each stack, and the end
    epochs: Any  # per stack and epoch: its first batch and the end
    seeds: Any
    spans: list[Any]  # per table: the first row of each stack, and the end
    rows: list[Any]  # per sparse weight
    start: list[Any]  # per variable that every client starts from the same value
    local: list[Any]  # per dense local weight, with an entry per client
    metric_start: list[Any]
    summing: list[Any]  # as `Summing.arguments` gives them


class StackedLoop(Loop):
    """The `Loop` that runs neighbouring clients with the same batch sizes together. One trace serves all stacks.

    Args:
        single: The loop that runs the same clients one after the other.
    """

    threads = is_fast = stacks = True
    fast_path_errors = (tf.errors.OpError,)

    def __init__(
        self, plan: ModelPlan, metrics: GraphMetricState, plain_numbers: Sequence[Output], single: CompiledLoop
    ) -> None:
        self._plan, self._metrics, self._plain = plan, metrics, plain_numbers
        self._step = step = LocalStep(plan, plain_numbers, bundles.of(plan), stacked=True)
        self._variables = variables = step.variables
        self.columns, self._single = step.columns, single
        self.example_bytes = 1.0  # that a step computes for each example
        self.client_bytes = 0.0  # that it takes on an accelerator for each client, apart from those
        on_device = devices.has_accelerator()
        self._summing = Summing(plan, variables.returned, on_device)
        self.can_sum, self.budget = bool(self._summing.positions), StackBudget() if on_device else None
        self.has_failed = False
        self.one_thread = False  # whether each op keeps to one thread, since all cores run clients
        self._restarted = variables.restarted(metrics.variables)
        self._specs = specs_of(step.specs, None)
        specs = _StackArguments(
            batches=feeds.argument_specs(self._specs),
            clients=tf.TensorSpec((None,), tf.int64),
            epochs=tf.TensorSpec((None, None, 2), tf.int64),
            seeds=tf.TensorSpec((None,), tf.int64),
            spans=[tf.TensorSpec((None,), tf.int64) for _ in step.tables],
            rows=specs_of(variables.compact.values()),
            start=specs_of([*self._restarted, *variables.optimizer_state]),
            local=specs_of(map(variables.of_weight, variables.local), None),
            metric_start=specs_of(metrics.variables),
            summing=self._summing.specs,
        )
        private = [*variables.compact.values(), *variables.stacked.values(), *variables.optimizer_state]
        private += [variable for variable, _ in variables.slots]
        with devices.apart(plan.model):
            self._function = replicas.ReplicatedFunction(
                lambda flat: self._stacks(_StackArguments(**tf.nest.pack_sequence_as(vars(specs), flat))),
                tf.nest.flatten(vars(specs)),
                private,
                devices.of(plan.model),
                [weight.variable for weight in plan.weights],
                limits_threads=not on_device,
            )

    def describe(self) -> str:
        return "Steps are compiled without XLA: clients with the same batch sizes take them together."

    def start_round(self, task: Task, batch_size: int, metric_start: Sequence[Any]) -> None:
        self._variables.start_round(task.round)
        self._start = current_values([*self._restarted, *self._variables.optimizer_state])
        self._metric_start = list(metric_start)
        self._round = task, batch_size, metric_start

    def careful(self) -> CompiledLoop:
        return self._single.careful(*self._round)

    def give_up(self, error: Exception) -> None:
        self.has_failed = True

    def run(
        self,
        batches: PackedBatches,
        tables: Mapping[Table, CompactTable],
        states: Mapping[Key, np.ndarray],
        replica: int,
        factors: np.ndarray | None = None,
    ) -> LoopResults:
        joined = BundledTables(self._step.bundles, tables, batches.client_starts())
        given = self._arguments(batches, list(joined.tables.values()), states, factors)
        returned = self._function(tf.nest.flatten(vars(given)), replica, self.one_thread)
        (*outputs, metrics), sums = self._summing.split(returned, factors is not None)
        changes = {
            i: difference(tf_internals.view(after), tf_internals.view(before))
            for i, after, before in zip(self._variables.returned, outputs, self._before(given), strict=True)
            if sums is None or i not in sums.totals
        }
        return LoopResults(joined.split(changes), tf_internals.view(metrics), sums=sums)

    run_summed = run

    def _before(self, given: _StackArguments) -> list[tf.Tensor]:
        """Returns what each returned weight starts from."""
        variables, start = self._variables, dict(zip(map(id, self._restarted), given.start, strict=False))
        own = dict(zip([*variables.compact, *variables.local], [*given.rows, *given.local], strict=True))
        return [own[i] if i in own else start[id(variables.of_weight(i))] for i in variables.returned]

    def _depth(self, sizes: tuple[int, ...], clients: int) -> int:
        if self.budget is None:
            return stacking.room(sizes, self.example_bytes)
        return self.budget.depth(self.client_bytes + max(sizes) * self.example_bytes, clients)

    def _arguments(
        self,
        batches: PackedBatches,
        tables: Sequence[CompactTable],
        states: Mapping[Key, np.ndarray],
        factors: np.ndarray | None,
    ) -> _StackArguments:
        stacks = Stacks(batches, self._depth)
        values = {i: array for table in tables for i, array in table.values.items()}
        return _StackArguments(
            batches=feeds.arguments(self._specs, stacks.parts(batches, tables), stacks.sizes, batches.buffers),
            clients=tf_internals.tensor(stacks.clients),
            epochs=tf_internals.tensor(stacks.epochs),
            seeds=tf_internals.tensor(batches.seeds()),
            spans=[tf_internals.tensor(table.starts[stacks.clients]) for table in tables],
            rows=[tf_internals.tensor(values[i]) for i in self._variables.compact],
            start=self._start,
            local=[tf_internals.tensor(states[i]) for i in self._variables.local],
            metric_start=self._metric_start,
            summing=self._summing.arguments(len(batches.group), factors),
        )

    def _stacks(self, given: _StackArguments) -> list[tf.Tensor]:
        count, compact = tf.size(given.clients, tf.int64) - 1, self._variables.compact
        returned = {i: self._variables.of_weight(i) for i in self._variables.returned}
        empty = [replicas.collector(v.dtype, count, (None, *v.shape[i in compact :])) for i, v in returned.items()]
        empty.append(replicas.collector(tf.float64, count, (None, self._metrics.size)))

        def one_stack(i: tf.Tensor, carried: list[Any]) -> list[Any]:
            clients = slice(*_span(given.clients, i))
            running, kept = self._summing.add(
                carried[1], self._stack(given, i), self._before(given), given.summing, clients
            )
            return [replicas.collect(carried[0], i, kept), running]

        filled, running = replicas.repeat(0, count, one_stack, [empty, self._summing.zeros()])
        return [*(array.concat() for array in filled), *running]

    def _stack(self, given: _StackArguments, stack: tf.Tensor) -> list[tf.Tensor]:
        """Runs one stack. Returns the weights that its clients end with, and their metrics."""
        first, end = _span(given.clients, stack)
        seeds, depth, epochs = given.seeds[first:end], end - first, tf.gather(given.epochs, stack)
        state = self._start_stack(given, stack, seeds, [values[first:end] for values in given.local])
        metric_start = {
            id(v): _repeated(start, depth) for v, start in zip(self._metrics.variables, given.metric_start, strict=True)
        }
        no_sums = [_repeated(tf.zeros(value.shape, tf.float64), depth) for value in self._plain]
        keys, first_batch = [*state, *metric_start], epochs[0, 0]

        def take_step(number: tf.Tensor, carried: list[tf.Tensor]) -> list[tf.Tensor]:
            batch, before = (
                feeds.PackedBatch(self._specs, given.batches, number),
                dict(zip(keys, carried, strict=False)),
            )
            after, numbers = stacked_step.emit(self._plan, self._step, batch, seeds, number - first_batch, before)
            size, sums = tf.cast(batch.size, tf.float64), carried[len(keys) :]
            sums = [total + tf.cast(n, tf.float64) * size for total, n in zip(sums, numbers, strict=True)]
            return [
                tf.ensure_shape(new, old.shape)
                for new, old in zip([*map(after.get, keys), *sums], carried, strict=True)
            ]

        def epoch(number: tf.Tensor, carried: list[tf.Tensor]) -> list[tf.Tensor]:
            afresh = [*carried[: len(state)], *metric_start.values(), *no_sums]
            return replicas.repeat(epochs[number, 0], epochs[number, 1], take_step, afresh)

        carried = [*state.values(), *metric_start.values(), *no_sums]
        carried = replicas.repeat(0, tf.shape(epochs, tf.int64)[0], epoch, carried)
        after, moved = dict(zip(keys, carried, strict=False)), self._variables.compact | self._variables.stacked
        weights = [
            moved[i].value() if i in moved else after[id(self._variables.of_weight(i))]
            for i in self._variables.returned
        ]
        added = [tf.cast(after[key], tf.float64) - tf.cast(start, tf.float64) for key, start in metric_start.items()]
        pieces = [tf.reshape(piece, [depth, -1]) for piece in (*added, *carried[len(keys) :])]
        return [*weights, tf.concat([tf.zeros([depth, 0], tf.float64), *pieces], 1)]

    def _start_stack(self, given: _StackArguments, stack: tf.Tensor, seeds: tf.Tensor, local: list[tf.Tensor]) -> State:
        """Sets the variables that the optimizer uses. Returns the starting values of the others, for each client."""
        variables, depth = self._variables, tf.size(seeds, tf.int64)
        state = {id(v): _repeated(start, depth) for v, start in zip(self._restarted, given.start, strict=False)}
        state |= {id(variables.of_weight(i)): values for i, values in zip(variables.local, local, strict=True)}
        if variables.seed_states:
            reseeded = functools.partial(randomness.first_states, variables.seed_states)
            with tf.device("CPU:0") if self.budget else contextlib.nullcontext():  # a loop of tiny ops
                drawn = tf_internals.vectorized(lambda client: reseeded(tf.gather(seeds, client)), tf.size(seeds))
            state |= dict(zip(map(id, variables.seed_states), drawn, strict=True))
        for i, variable in variables.stacked.items():
            variable.assign(state.pop(id(variables.of_weight(i))), read_value=False)
        spans: dict[Any, Any] = {
            table: _span(starts, stack) for table, starts in zip(self._step.tables, given.spans, strict=True)
        }
        for (i, variable), rows in zip(variables.compact.items(), given.rows, strict=True):
            variable.assign(rows[slice(*spans[self._plan.weights[i].table])], read_value=False)
        variables.start_slots(lambda table: depth if table is None else spans[table][1] - spans[table][0])
        for variable, value in zip(variables.optimizer_state, given.start[len(self._restarted) :], strict=True):
            variable.assign(value, read_value=False)
        return state


def _span(starts: tf.Tensor, number: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.gather(starts, number), tf.gather(starts, number + 1)


def _repeated(value: tf.Tensor, depth: tf.Tensor) -> tf.Tensor:
    """Returns a copy of the value for each of `depth` clients."""
    repeated = tf.broadcast_to(value, [depth, *value.shape])
    repeated.set_shape([None, *value.shape])
    return repeated
