"""Runs clients that have the same batch sizes together, as a *stack*. This is for very many, very small clients."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from keras_fed.backends.common import optimizers
from keras_fed.backends.common.plan import ModelPlan, Table
from keras_fed.backends.contract import CompactTable, LoopResults, difference
from keras_fed.backends.tensorflow import devices, tf_internals
from keras_fed.backends.tensorflow.loops import bundles, stacked_step
from keras_fed.backends.tensorflow.loops.stacked_step import State
from keras_fed.backends.tensorflow.loops.step import LocalStep
from keras_fed.backends.tensorflow.tracing import feeds, randomness, replicas
from keras_fed.backends.tensorflow.tracing.graph import Value
from keras_fed.backends.tensorflow.tracing.metrics import MetricState
from keras_fed.core.task import Task
from keras_fed.core.update import Key
from keras_fed.data.batches.batching import ClientBatches, PackedBatches
from keras_fed.data.columns import PackedTensor, starts_of

if TYPE_CHECKING:
    from keras_fed.backends.tensorflow.loops.compiled_loop import CompiledLoop

_MIN_CLIENTS = 64  # with fewer, a round is short anyway
_MIN_DEPTH = 6  # clients in an average step. A step of a stack costs about as much as three of one client
_STACK_BYTES = 2**26  # of all that one step of a stack computes


def is_worthwhile(group: Sequence[ClientBatches], xla_size: int | None, example_bytes: float = 1) -> bool:
    """Whether stacks of these clients would be deep enough to save time.

    Args:
        xla_size: That of the batches which XLA would run, for one client at a time and faster than a stack.
        example_bytes: What a step computes for each example.
    """
    if len(group) < _MIN_CLIENTS:
        return False
    depths = collections.Counter(client_batches.sizes for client_batches in group)
    steps = {sizes: len(sizes) - sizes.count(0) for sizes in depths}
    without_xla = sum(depth * (steps[sizes] - sizes.count(xla_size)) for sizes, depth in depths.items())
    all_steps = sum(depth * steps[sizes] for sizes, depth in depths.items())
    stacked = sum(steps[sizes] * math.ceil(depth / _room(sizes, example_bytes)) for sizes, depth in depths.items())
    return without_xla >= _MIN_DEPTH * stacked and 2 * without_xla > all_steps


def _room(sizes: tuple[int, ...], example_bytes: float) -> int:
    """How many clients with batches of these sizes fit into one stack."""
    return max(int(_STACK_BYTES / (max(sizes) * example_bytes)), 1)


@dataclasses.dataclass
class _Arguments:
    """What the traced function takes, as tensors or as their specs."""

    batches: list[Any]  # as `feeds.arguments` gives them. A batch is one step of a whole stack
    clients: Any  # the first client of each stack, and the end
    epochs: Any  # per stack and epoch: its first batch and the end
    seeds: Any
    spans: list[Any]  # per table: the first row of each stack, and the end
    rows: list[Any]  # per sparse weight
    start: list[Any]  # per variable that all clients start alike
    local: list[Any]  # per dense local weight, with an entry per client
    metric_start: list[Any]


class StackedLoop:
    """The `Loop` that runs neighbours with the same batch sizes in one step. Any number and size take one trace.

    Args:
        single: The loop that runs the same clients one after the other.
    """

    threads = is_fast = True

    def __init__(
        self, plan: ModelPlan, metrics: MetricState, plain_numbers: Sequence[Value], single: CompiledLoop
    ) -> None:
        step = plan.step
        assert step is not None
        self._plan, self._metrics, self._plain = plan, metrics, plain_numbers
        self._step = local = LocalStep(plan, plain_numbers, bundles.of(plan), stacked=True)
        self.columns, self._single = local.columns, single
        self.example_bytes = 1.0  # that a step computes
        self.has_failed = False
        self.one_thread = False  # for each op, since all cores run clients
        used, variables = list(step.variables.values()), [tf_internals.tf_variable(w.variable) for w in plan.weights]
        self._variables, self._seed_states = variables, randomness.seed_states(plan.model, used)
        self._local = [i for i, weight in enumerate(plan.weights) if weight.local and not weight.sparse]
        self._returned = [i for i, w in enumerate(plan.weights) if w.changes and (i in local.compact or not w.sparse)]
        apart = {id(v) for v in (*metrics.variables, *self._seed_states, *(variables[i] for i in self._local))}
        written = [v for v in used if step.assigns(v)] + [variables[i] for i in local.stacked]
        self._fresh = [v for v in written if id(v) not in apart]
        self._slot_values = [np.asarray(variable).reshape(-1)[0] for variable, _ in local.slots]

        def like(variables: Any, *leading: None) -> list[tf.TensorSpec]:
            return [tf.TensorSpec((*leading, *v.shape), v.dtype) for v in variables]

        self._specs = like(local.specs, None)
        specs = _Arguments(
            batches=feeds.argument_specs(self._specs),
            clients=tf.TensorSpec((None,), tf.int64),
            epochs=tf.TensorSpec((None, None, 2), tf.int64),
            seeds=tf.TensorSpec((None,), tf.int64),
            spans=[tf.TensorSpec((None,), tf.int64) for _ in local.tables],
            rows=like(local.compact.values()),
            start=like([*self._fresh, *local.optimizer_state]),
            local=like((variables[i] for i in self._local), None),
            metric_start=like(metrics.variables),
        )
        private = [*local.compact.values(), *local.stacked.values(), *local.optimizer_state]
        private += [variable for variable, _ in local.slots]
        with devices.apart(plan.model):
            self._function = replicas.ReplicatedFunction(
                lambda flat: self._stacks(_Arguments(**tf.nest.pack_sequence_as(vars(specs), flat))),
                tf.nest.flatten(vars(specs)),
                private,
                devices.of(plan.model),
                [weight.variable for weight in plan.weights],
                limits_threads=True,
            )

    def describe(self) -> str:
        return "Steps are compiled without XLA: clients with the same batch sizes take them together."

    def start_round(self, task: Task, batch_size: int, metric_start: Sequence[Any]) -> None:
        if self._step.optimizer:
            self._step.optimizer.set_rates(lambda original: optimizers.rate_in_round(original, task.round))
        shared = (*self._fresh, *self._step.optimizer_state)
        self._start = [tf.raw_ops.ReadVariableOp(resource=v.handle, dtype=v.dtype) for v in shared]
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
    ) -> LoopResults:
        joined = bundles.BundledTables(self._step.bundles, tables, batches.client_starts())
        given = self._arguments(batches, list(joined.tables.values()), states)
        *outputs, metrics = map(
            tf_internals.view, self._function(tf.nest.flatten(vars(given)), replica, self.one_thread)
        )
        start = dict(zip(map(id, self._fresh), given.start, strict=False))
        before = dict(zip([*self._step.compact, *self._local], [*given.rows, *given.local], strict=True))
        changes = {
            i: difference(after, tf_internals.view(before[i] if i in before else start[id(self._variables[i])]))
            for i, after in zip(self._returned, outputs, strict=True)
        }
        return LoopResults(joined.split(changes), metrics)

    def _arguments(
        self, batches: PackedBatches, tables: Sequence[CompactTable], states: Mapping[Key, np.ndarray]
    ) -> _Arguments:
        stacks, parts = _Stacks(batches, self.example_bytes), list(batches.parts)
        for table in tables:
            first_rows = table.starts[:-1] - np.repeat(table.starts[stacks.clients[:-1]], stacks.depths)
            parts += [bundles.shifted(ids, first_rows, batches.client_starts()) for ids in table.local]
        values = {i: array for table in tables for i, array in table.values.items()}
        return _Arguments(
            batches=feeds.arguments(self._specs, [stacks.stacked(part) for part in parts], stacks.sizes),
            clients=tf_internals.tensor(stacks.clients),
            epochs=tf_internals.tensor(stacks.epochs),
            seeds=tf_internals.tensor(batches.seeds()),
            spans=[tf_internals.tensor(table.starts[stacks.clients]) for table in tables],
            rows=[tf_internals.tensor(values[i]) for i in self._step.compact],
            start=self._start,
            local=[tf_internals.tensor(states[i]) for i in self._local],
            metric_start=self._metric_start,
        )

    def _stacks(self, given: _Arguments) -> list[tf.Tensor]:
        count, compact = tf.size(given.clients, tf.int64) - 1, self._step.compact
        empty = [
            replicas.collector(v.dtype, count, (None, *v.shape[i in compact :]))
            for i, v in ((i, self._variables[i]) for i in self._returned)
        ]
        empty.append(replicas.collector(tf.float64, count, (None, self._metrics.size)))
        filled = replicas.repeat(0, count, lambda i, out: replicas.collect(out, i, self._stack(given, i)), empty)
        return [array.concat() for array in filled]

    def _stack(self, given: _Arguments, stack: tf.Tensor) -> list[tf.Tensor]:
        """The weights that the clients of one stack end with, and their metrics."""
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
        after, moved = dict(zip(keys, carried, strict=False)), self._step.compact | self._step.stacked
        weights = [moved[i].value() if i in moved else after[id(self._variables[i])] for i in self._returned]
        added = [tf.cast(after[key], tf.float64) - tf.cast(start, tf.float64) for key, start in metric_start.items()]
        pieces = [tf.reshape(piece, [depth, -1]) for piece in (*added, *carried[len(keys) :])]
        return [*weights, tf.concat([tf.zeros([depth, 0], tf.float64), *pieces], 1)]

    def _start_stack(self, given: _Arguments, stack: tf.Tensor, seeds: tf.Tensor, local: list[tf.Tensor]) -> State:
        """Sets the variables that the optimizer uses, and gives the values of all others."""
        step, depth = self._step, tf.size(seeds, tf.int64)
        state = {id(v): _repeated(start, depth) for v, start in zip(self._fresh, given.start, strict=False)}
        state |= {id(self._variables[i]): values for i, values in zip(self._local, local, strict=True)}
        if self._seed_states:
            reseeded = functools.partial(randomness.first_states, self._seed_states)
            drawn = tf_internals.vectorized(lambda client: reseeded(tf.gather(seeds, client)), tf.size(seeds))
            state |= dict(zip(map(id, self._seed_states), drawn, strict=True))
        for i, variable in step.stacked.items():
            variable.assign(state.pop(id(self._variables[i])), read_value=False)
        spans: dict[Any, Any] = {
            table: _span(starts, stack) for table, starts in zip(step.tables, given.spans, strict=True)
        }
        for (i, variable), rows in zip(step.compact.items(), given.rows, strict=True):
            variable.assign(rows[slice(*spans[self._plan.weights[i].table])], read_value=False)
        for (variable, table), value in zip(step.slots, self._slot_values, strict=True):
            length = depth if table is None else spans[table][1] - spans[table][0]
            variable.assign(tf.fill([length, *variable.shape[1:]], value), read_value=False)
        for variable, value in zip(step.optimizer_state, given.start[len(self._fresh) :], strict=True):
            variable.assign(value, read_value=False)
        return state


class _Stacks:
    """How the clients of a call fall into stacks, and the order in which those take the clients' batches.

    Attributes:
        clients: The first client of each stack, and the end.
        depths: The number of clients in each stack.
        sizes: For each step of each stack, the number of examples that one client has in it.
        epochs: Per stack and epoch, its first step and the end.
    """

    def __init__(self, batches: PackedBatches, example_bytes: float) -> None:
        runs = itertools.groupby(client_batches.sizes for client_batches in batches.group)
        counts = [(len(list(alike)), _room(sizes, example_bytes)) for sizes, alike in runs]
        self.depths = np.array([min(count - done, room) for count, room in counts for done in range(0, count, room)])
        self.clients, starts = starts_of(self.depths), batches.client_starts()
        firsts, steps = starts[self.clients[:-1]], np.diff(starts)[self.clients[:-1]]
        by_step = [
            np.arange(first, first + depth * count).reshape(depth, count).T
            for first, depth, count in zip(firsts.tolist(), self.depths.tolist(), steps.tolist(), strict=True)
        ]
        self._order = np.concatenate(by_step, axis=None)
        self._leaders = np.concatenate([numbers[:, 0] for numbers in by_step])  # the first client's batch, by step
        self._depth_by_step, self.sizes = np.repeat(self.depths, steps), batches.sizes[self._leaders]
        spans = np.stack([batches.epoch_starts[:-1], batches.epoch_starts[1:]], 1).reshape(len(batches.group), -1, 2)
        self.epochs = spans[self.clients[:-1]] + (starts_of(steps)[:-1] - firsts)[:, None, None]

    def stacked(self, part: PackedTensor) -> PackedTensor:
        """With one batch for each step of each stack, whose first axis is the clients."""
        starts = part.starts()
        counts = np.diff(starts)[self._order]
        places = np.repeat(starts[self._order] - starts_of(counts)[:-1], counts) + np.arange(len(part.values))
        return PackedTensor(
            part.values.take(places), np.column_stack([self._depth_by_step, part.shapes[self._leaders]])
        )


def _span(starts: tf.Tensor, number: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.gather(starts, number), tf.gather(starts, number + 1)


def _repeated(value: tf.Tensor, depth: tf.Tensor) -> tf.Tensor:
    repeated = tf.broadcast_to(value, [depth, *value.shape])
    repeated.set_shape([None, *value.shape])
    return repeated
