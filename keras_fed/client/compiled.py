"""Runs many clients, start to finish, in one call of one traced function."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_fed import compat
from keras_fed.analysis import optimizers
from keras_fed.analysis.plan import Plan
from keras_fed.analysis.tables import Table
from keras_fed.client import feeds, lanes, metrics, randomness
from keras_fed.client.loop import CompactTable, Results, difference
from keras_fed.client.step import LocalStep
from keras_fed.data.batching import Batches


@dataclasses.dataclass
class _Arguments:
    """What the traced function takes, as tensors or as their specs."""

    batches: list[Any]  # as `feeds.arguments` gives them
    bounds: Any  # per client and epoch: its first batch, the first that is not full, and the end
    seeds: Any
    row_starts: list[Any]  # per table
    rows: list[Any]  # per sparse weight
    start: list[Any]  # per variable that every client gets afresh
    metric_start: list[Any]

    def flat(self) -> list[Any]:
        return [*self.batches, self.bounds, self.seeds, *self.row_starts, *self.rows, *self.start, *self.metric_start]

    def like(self, flat: list[Any]) -> _Arguments:
        return _Arguments(*tf.nest.pack_sequence_as(list(vars(self).values()), flat))


class CompiledLoop:
    threads = True

    def __init__(self, plan: Plan) -> None:
        step = plan.step
        assert step is not None
        self._plan = plan
        self.metrics, self._plain = metrics.of_step(plan.model, step)
        self._step = LocalStep(plan, self._plain)
        self.columns = self._step.columns

        used = list(step.variables.values())
        self._seed_states = randomness.seed_states(plan.model, used)
        apart = {id(v) for v in (*self.metrics.variables, *self._seed_states)}
        apart |= {id(compat.tf_variable(plan.weights[i].variable)) for i in self._step.compact}
        written = [v for v in used if step.gradients(v) or step.assigns(v)]
        self._fresh = [v for v in written if id(v) not in apart] + self._step.optimizer_state
        self._returned = [i for i, weight in enumerate(plan.weights) if weight.changes]
        self._slot_values = [np.asarray(variable).reshape(-1)[0] for variable, _ in self._step.slots]

        self._specs = _Arguments(
            batches=feeds.argument_specs(self._step.specs),
            bounds=tf.TensorSpec((None, None, 3), tf.int64),
            seeds=tf.TensorSpec((None,), tf.int64),
            row_starts=[tf.TensorSpec((None,), tf.int64) for _ in self._step.tables],
            rows=[tf.TensorSpec(v.shape, v.dtype) for v in self._step.compact.values()],
            start=[tf.TensorSpec(v.shape, v.dtype) for v in self._fresh],
            metric_start=[tf.TensorSpec(v.shape, v.dtype) for v in self.metrics.variables],
        )
        slots = [variable for variable, _ in self._step.slots]
        self._private = [*self._fresh, *self._step.compact.values(), *slots, *self._seed_states, *self.metrics.variables]
        self._functions: dict[int | None, lanes.Function] = {}

    def start_round(self, round_index: int, batch_size: int, metric_start: Sequence[Any]) -> None:
        # Knowing the size of full batches spares their steps all arithmetic on shapes.
        self._full_size = batch_size if self._step.has_fixed_shapes() else None
        if self._full_size not in self._functions:
            self._functions[self._full_size] = lanes.Function(self._clients, self._specs.flat(), self._private)
        if self._step.optimizer:
            self._step.optimizer.set_rates(lambda original: optimizers.rate_in_round(original, round_index))
        self._start = [tf.convert_to_tensor(variable) for variable in self._fresh]
        self._metric_start = list(metric_start)

    def run(self, batches: Batches, tables: Mapping[Table, CompactTable], lane: int) -> Results:
        compact = [tables[table] for table in self._step.tables]
        values = {i: tensor for table in compact for i, tensor in table.values.items()}
        parts = [*batches.parts, *(part for table in compact for part in table.local)]
        arguments = _Arguments(
            batches=feeds.arguments(self._step.specs, parts, batches.sizes),
            bounds=tf.constant(self._bounds(batches)),
            seeds=tf.constant(np.array([schedule.seed >> 1 for schedule in batches.schedules], np.int64)),
            row_starts=[tf.constant(table.starts) for table in compact],
            rows=[values[i] for i in self._step.compact],
            start=self._start,
            metric_start=self._metric_start,
        )
        *changes, state = map(compat.view, self._functions[self._full_size](arguments.flat(), lane))
        return Results(dict(zip(self._returned, changes, strict=True)), state)

    def _bounds(self, batches: Batches) -> np.ndarray:
        first, end = batches.epoch_starts[:-1], batches.epoch_starts[1:]
        short = np.flatnonzero(np.append(batches.sizes != (self._full_size or 0), True))
        middle = np.minimum(short[np.searchsorted(short, first)], end)
        return np.stack([first, middle, end], axis=1).reshape(len(batches.schedules), -1, 3)

    def _clients(self, flat: list[tf.Tensor]) -> list[tf.Tensor]:
        given = self._specs.like(flat)
        count = tf.size(given.seeds, tf.int64)
        weights = [self._plan.weights[i] for i in self._returned]
        dtypes = [difference(*[tf.zeros([], compat.tf_variable(w.variable).dtype)] * 2).dtype for w in weights]
        shapes = [(None, *w.shape[1:]) if w.sparse else (1, *w.shape) for w in weights]
        empty = [lanes.collector(dtype, count, shape) for dtype, shape in zip(dtypes, shapes, strict=True)]
        empty.append(lanes.collector(tf.float64, count, (1, self.metrics.size)))
        filled = lanes.repeat(0, count, lambda i, arrays: lanes.collect(arrays, i, self._client(given, i)), empty)
        return [array.concat() for array in filled]

    def _client(self, given: _Arguments, client: tf.Tensor) -> list[tf.Tensor]:
        step, plan = self._step, self._plan
        seed, bounds = tf.gather(given.seeds, client), tf.gather(given.bounds, client)
        spans = {
            t: tf.unstack(tf.gather(s, tf.stack([client, client + 1]))) for t, s in zip(step.tables, given.row_starts, strict=True)
        }
        rows = {table: end - start for table, (start, end) in spans.items()}

        before = {}
        for variable, value in zip(self._fresh, given.start, strict=True):
            before[id(variable)] = value
        for (i, variable), values in zip(step.compact.items(), given.rows, strict=True):
            start, end = spans[plan.weights[i].table]
            before[id(variable)] = values[start:end]
        for variable in (*self._fresh, *step.compact.values()):
            variable.assign(before[id(variable)], read_value=False)
        for (variable, table), value in zip(step.slots, self._slot_values, strict=True):
            variable.assign(tf.fill([rows[table], *variable.shape[1:]], value), read_value=False)
        randomness.reseed(self._seed_states, seed)
        if step.optimizer:
            step.optimizer.start(step.trained)

        def take_step(size: int | None, number: tf.Tensor, sums: list[tf.Tensor]) -> list[tf.Tensor]:
            batch = feeds.Batch(step.specs, given.batches, number)
            numbers = step.emit(batch, size, rows, seed, number - first_batch)
            return [
                s + tf.cast(n, tf.float64) * tf.cast(batch.size, tf.float64) for s, n in zip(sums, numbers, strict=True)
            ]

        def epoch(number: tf.Tensor, sums: list[tf.Tensor]) -> list[tf.Tensor]:
            for variable, value in zip(self.metrics.variables, given.metric_start, strict=True):
                variable.assign(value, read_value=False)
            sums = [tf.zeros_like(total) for total in sums]
            first, middle, end = tf.unstack(tf.gather(bounds, number))
            if self._full_size:
                sums = lanes.repeat(first, middle, lambda *state: take_step(self._full_size, *state), sums)
            return lanes.repeat(middle, end, lambda *state: take_step(None, *state), sums)

        first_batch = bounds[0, 0]
        sums = lanes.repeat(
            0, tf.shape(bounds, tf.int64)[0], epoch, [tf.zeros(v.shape, tf.float64) for v in self._plain]
        )
        if step.optimizer:
            step.optimizer.optimizer.finalize_variable_values(step.trained)

        changes = []
        for i in self._returned:
            variable = step.compact.get(i, compat.tf_variable(plan.weights[i].variable))
            change = difference(tf.convert_to_tensor(variable), before[id(variable)])
            changes.append(change if i in step.compact else change[None])
        return [*changes, self.metrics.vector(given.metric_start, sums)[None]]
