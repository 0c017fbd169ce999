"""Runs many clients, start to finish, in one call of one traced function."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_fed import _backend
from keras_fed.compiler import devices, feeds, metrics, optimizers, randomness, replicas, xla, xla_blocks
from keras_fed.compiler.analysis import Plan
from keras_fed.compiler.loop import CompactTable, Results, difference
from keras_fed.compiler.step import LocalStep
from keras_fed.compiler.table_analysis import Table
from keras_fed.data.batching import PackedBatches
from keras_fed.errors import ModelError, gist


@dataclasses.dataclass
class Arguments:
    """What the traced function takes, as tensors or as their specs."""

    batches: list[Any]  # as `feeds.arguments` gives them
    bounds: Any  # per client and epoch: its first batch, the first that is not full, and the end
    seeds: Any
    spans: list[Any]  # per table and client: where its rows start and end, and how many it has room for
    rows: list[Any]  # per sparse weight
    start: list[Any]  # per variable that every client gets afresh
    own: list[Any]  # per dense local weight
    metric_start: list[Any]

    def flat(self) -> list[Any]:
        return [
            *self.batches,
            self.bounds,
            self.seeds,
            *self.spans,
            *self.rows,
            *self.start,
            *self.own,
            *self.metric_start,
        ]

    def like(self, flat: list[Any]) -> Arguments:
        return Arguments(*tf.nest.pack_sequence_as(list(vars(self).values()), flat))


class CompiledLoop:
    threads = True

    def __init__(self, plan: Plan, jit_compile: bool | str) -> None:
        step = plan.step
        assert step is not None
        self._plan = plan
        self.metrics, self._plain = metrics.of_step(plan.model, step)
        self._step = LocalStep(plan, self._plain)
        self.columns, self.compact = self._step.columns, list(self._step.compact)

        used = list(step.variables.values())
        self._seed_states = randomness.seed_states(plan.model, used)
        apart = {id(v) for v in (*self.metrics.variables, *self._seed_states)}
        apart |= {id(_backend.tf_variable(plan.weights[i].variable)) for i in self._step.compact}
        self._own = [i for i, weight in enumerate(plan.weights) if weight.local and not weight.sparse]
        apart |= {id(self._variable(i)) for i in self._own}
        written = [v for v in used if step.gradients(v) or step.assigns(v)]
        self._fresh = [v for v in written if id(v) not in apart] + self._step.optimizer_state
        self.returned = [i for i, weight in enumerate(plan.weights) if weight.changes]
        self._slot_values = [np.asarray(variable).reshape(-1)[0] for variable, _ in self._step.slots]

        self.specs = Arguments(
            batches=feeds.argument_specs(self._step.specs),
            bounds=tf.TensorSpec((None, None, 3), tf.int64),
            seeds=tf.TensorSpec((None,), tf.int64),
            spans=[tf.TensorSpec((None, 3), tf.int64) for _ in self._step.tables],
            rows=[tf.TensorSpec(v.shape, v.dtype) for v in self._step.compact.values()],
            start=[tf.TensorSpec(v.shape, v.dtype) for v in self._fresh],
            own=[tf.TensorSpec((None, *v.shape), v.dtype) for v in map(self._variable, self._own)],
            metric_start=[tf.TensorSpec(v.shape, v.dtype) for v in self.metrics.variables],
        )
        slots = [variable for variable, _ in self._step.slots]
        self._private = [
            *self._fresh,
            *self._step.compact.values(),
            *slots,
            *self._step.descent.state,
            *map(self._variable, self._own),
            *self._seed_states,
            *self.metrics.variables,
        ]
        self._fixed_specs = functools.cache(self._step.fixed_specs)
        self._functions: dict[tuple[int | None, bool], replicas.Function] = {}
        self._tracing = threading.Lock()
        self._batch_size = 1
        self._placement = devices.of(plan.model), [weight.variable for weight in plan.weights]
        self._obstacle = "jit_compile is False" if jit_compile is False else None
        self._obstacle = self._obstacle or xla.obstacle(plan, self._step.nodes(), forced=jit_compile is True)

    def describe(self) -> str:
        reason = self._why_not_xla(self._batch_size)
        return (
            f"Steps are compiled without XLA: {reason}." if reason else "Steps on full batches are compiled with XLA."
        )

    def _why_not_xla(self, batch_size: int) -> str | None:
        return self._obstacle or (None if self._fixed_specs(batch_size) else "the shapes of its batches vary")

    def start_round(self, round_index: int, batch_size: int, metric_start: Sequence[Any]) -> None:
        # Knowing the size of full batches spares their steps all arithmetic on shapes.
        self._full_size = batch_size if self._fixed_specs(batch_size) else None
        self._batch_size = batch_size
        self._xla = not self._why_not_xla(batch_size)
        try:
            self.function(self._xla)
        except ModelError:  # a model with a batch size of its own has no step for this one
            self._full_size, self._xla = None, False
            self.function(self._xla)
        if self._step.optimizer:
            self._step.optimizer.set_rates(lambda original: optimizers.rate_in_round(original, round_index))
        self._start = [tf.raw_ops.ReadVariableOp(resource=v.handle, dtype=v.dtype) for v in self._fresh]
        self._metric_start = list(metric_start)

    def function(self, use_xla: bool) -> replicas.Function:
        key = self._full_size, use_xla
        with self._tracing, devices.apart(self._plan.model):
            if key not in self._functions:
                clients = functools.partial(self._clients, use_xla)
                try:
                    self._functions[key] = replicas.Function(
                        clients, self.specs.flat(), self._private, *self._placement
                    )
                except Exception as error:  # all else has been traced before
                    raise ModelError(
                        f"The client optimizer cannot take a step on this model ({gist(error)}). "
                        "Check that model.fit works with it, or choose other settings for it."
                    ) from error
        return self._functions[key]

    def run(
        self, batches: PackedBatches, tables: Mapping[Table, CompactTable], own: Mapping[int, np.ndarray], replica: int
    ) -> Results:
        if not self._xla:
            return self._run(batches, tables, own, replica, use_xla=False)
        try:
            results = self._run(batches, tables, own, replica, use_xla=True)
        except tf.errors.OpError as error:
            results = self._run(batches, tables, own, replica, use_xla=False)  # raises if a client is at fault
            self._obstacle = f"it could not compile the step ({gist(error)})"
        if np.isnan(results.metrics).any():  # XLA answers a label out of range with NaN, where TensorFlow raises
            self._run(batches, tables, own, replica, use_xla=False)
        return results

    def _run(
        self,
        batches: PackedBatches,
        tables: Mapping[Table, CompactTable],
        own: Mapping[int, np.ndarray],
        replica: int,
        use_xla: bool,
    ) -> Results:
        arguments = self.arguments(batches, tables, own, use_xla)
        *after, state = map(_backend.view, self.function(use_xla)(arguments.flat(), replica))
        changes = map(difference, after, map(_backend.view, self.before(arguments)))
        return Results(dict(zip(self.returned, changes, strict=True)), state)

    def before(self, given: Arguments) -> list[tf.Tensor]:
        """What each of the `returned` weights starts from."""
        start = dict(zip(map(id, self._fresh), given.start, strict=True))
        values = dict(zip([*self.compact, *self._own], [*given.rows, *given.own], strict=True))
        return [values[i] if i in values else start[id(self._variable(i))] for i in self.returned]

    def arguments(
        self, batches: PackedBatches, tables: Mapping[Table, CompactTable], own: Mapping[int, np.ndarray], use_xla: bool
    ) -> Arguments:
        step = self._step
        compact = [tables[table] for table in step.tables]
        values = {i: array for table in compact for i, array in table.values.items()}
        parts = [*batches.parts, *(part for table in compact for part in table.local)]
        rows = {table: np.diff(tables[table].starts) for table in step.tables}
        room = list(rows.values())
        if use_xla and self._full_size:
            ids = step.ids_per_batch(self._fixed_specs(self._full_size) or [])
            room = xla_blocks.capacities(rows, {table: max(count, 1) / self._full_size for table, count in ids.items()})
        return Arguments(
            batches=feeds.arguments(step.specs, parts, batches.sizes),
            bounds=_backend.tensor(self._bounds(batches)),
            seeds=_backend.tensor(np.array([client_batches.seed >> 1 for client_batches in batches.group], np.int64)),
            spans=[
                _backend.tensor(np.stack([t.starts[:-1], t.starts[1:], n], 1))
                for t, n in zip(compact, room, strict=True)
            ],
            rows=[_backend.tensor(values[i]) for i in step.compact],
            start=self._start,
            own=[_backend.tensor(own[i]) for i in self._own],
            metric_start=self._metric_start,
        )

    def _variable(self, position: int) -> tf.Variable:
        """What holds a client's copy of a weight."""
        return self._step.compact.get(position, _backend.tf_variable(self._plan.weights[position].variable))

    def _bounds(self, batches: PackedBatches) -> np.ndarray:
        first, end = batches.epoch_starts[:-1], batches.epoch_starts[1:]
        short = np.flatnonzero(np.append(batches.sizes != (self._full_size or 0), True))
        middle = np.minimum(short[np.searchsorted(short, first)], end)
        return np.stack([first, middle, end], axis=1).reshape(len(batches.group), -1, 3)

    def _clients(self, use_xla: bool, flat: list[tf.Tensor]) -> list[tf.Tensor]:
        given = self.specs.like(flat)
        count = tf.size(given.seeds, tf.int64)
        empty = [
            replicas.collector(v.dtype, count, v.shape if i in self._step.compact else (1, *v.shape))
            for i, v in zip(self.returned, map(self._variable, self.returned), strict=True)
        ]
        empty.append(replicas.collector(tf.float64, count, (1, self.metrics.size)))
        filled = replicas.repeat(
            0, count, lambda i, out: replicas.collect(out, i, self._client(use_xla, given, i)), empty
        )
        return [array.concat() for array in filled]

    def _client(self, use_xla: bool, given: Arguments, client: tf.Tensor) -> list[tf.Tensor]:
        """The weights that the client ends with, and its metrics."""
        step = self._step
        seed, bounds = tf.gather(given.seeds, client), tf.gather(given.bounds, client)
        spans = {table: tf.unstack(tf.gather(s, client)) for table, s in zip(step.tables, given.spans, strict=True)}
        self._start_client(given, client, spans, seed)
        first_batch = bounds[0, 0]
        fixed = self._fixed_specs(self._full_size) if self._full_size else None

        def take_step(
            batch: feeds.Parts, size: Any, number: tf.Tensor, sums: list[Any], xla: bool = False
        ) -> list[Any]:
            numbers = step.emit(batch, size, seed, number - first_batch, xla)
            return [s + tf.cast(n, tf.float64) * tf.cast(size, tf.float64) for s, n in zip(sums, numbers, strict=True)]

        def step_in_graph(specs: Sequence[tf.TensorSpec], number: tf.Tensor, sums: list[Any]) -> list[Any]:
            batch = feeds.Batch(specs, given.batches, number)
            return take_step(batch, batch.size, number, sums)

        def step_in_xla(batch: feeds.Parts, number: tf.Tensor, sums: list[Any]) -> list[Any]:
            return take_step(batch, self._full_size, number, sums, xla=True)

        def epoch(number: tf.Tensor, sums: list[tf.Tensor]) -> list[tf.Tensor]:
            for variable, value in zip(self.metrics.variables, given.metric_start, strict=True):
                variable.assign(value, read_value=False)
            sums = [tf.zeros_like(total) for total in sums]
            first, middle, end = tf.unstack(tf.gather(bounds, number))
            if fixed and use_xla:
                sums = xla_blocks.run(fixed, given.batches, first, middle, step_in_xla, sums)
            elif fixed:
                sums = replicas.repeat(first, middle, functools.partial(step_in_graph, fixed), sums)
            return replicas.repeat(middle, end, functools.partial(step_in_graph, step.specs), sums)

        zeros = [tf.zeros(value.shape, tf.float64) for value in self._plain]
        sums = replicas.repeat(0, tf.shape(bounds, tf.int64)[0], epoch, zeros)
        if step.optimizer:
            step.descent.finish(step.optimizer.optimizer.apply_gradients)
            step.optimizer.optimizer.finalize_variable_values(step.trained)

        results = []
        for i in self.returned:
            value, table = tf.convert_to_tensor(self._variable(i)), self._plan.weights[i].table
            results.append(value[: spans[table][1] - spans[table][0]] if table in spans else value[None])
        return [*results, self.metrics.vector(given.metric_start, sums)[None]]

    def _start_client(
        self, given: Arguments, client: tf.Tensor, spans: Mapping[Any, list[tf.Tensor]], seed: tf.Tensor
    ) -> None:
        step = self._step
        for variable, value in zip(self._fresh, given.start, strict=True):
            variable.assign(value, read_value=False)
        for (i, variable), values in zip(step.compact.items(), given.rows, strict=True):
            table = self._plan.weights[i].table
            start, end, room = spans[table]
            # The next client's rows are padding that costs no copy, but only zeros leave a sum over the table as it is.
            own = values[start : end if table and table.needs_norm else start + room]
            variable.assign(xla_blocks.padded(own, room), read_value=False)
        for (variable, table), value in zip(step.slots, self._slot_values, strict=True):
            variable.assign(tf.fill([spans[table][2], *variable.shape[1:]], value), read_value=False)
        for i, values in zip(self._own, given.own, strict=True):
            self._variable(i).assign(tf.gather(values, client), read_value=False)
        step.descent.start()
        randomness.reseed(self._seed_states, seed)
        if step.optimizer:
            step.optimizer.start(step.trained)
