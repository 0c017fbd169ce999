"""Runs many clients, start to finish, in one call of one traced function."""

from __future__ import annotations

import copy
import dataclasses
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_fed.backends.common import optimizers
from keras_fed.backends.common.plan import ModelPlan, Table
from keras_fed.backends.contract import CompactTable, LoopResults, Pieces, difference
from keras_fed.backends.tensorflow import devices, tf_internals
from keras_fed.backends.tensorflow.loops import (
    bundles,
    loss_scale,
    safe_ops,
    stacked_loop,
    stacked_step,
    xla,
    xla_blocks,
)
from keras_fed.backends.tensorflow.loops.stacked_loop import StackedLoop
from keras_fed.backends.tensorflow.loops.step import LocalStep
from keras_fed.backends.tensorflow.tracing import feeds, randomness, replicas
from keras_fed.backends.tensorflow.tracing.graph import Value
from keras_fed.backends.tensorflow.tracing.metrics import MetricState
from keras_fed.core.task import ALL, Task
from keras_fed.core.update import Key
from keras_fed.data.batches.batching import ClientBatches, PackedBatches
from keras_fed.errors import Error, ModelError, gist

_KEPT_FUNCTIONS = 4  # for other sizes of batch than the current one


@dataclasses.dataclass
class Arguments:
    """What the traced function takes, as tensors or as their specs."""

    batches: list[Any]  # as `feeds.arguments` gives them
    bounds: Any  # per client and epoch: its first batch, the first that is not full, and the end
    seeds: Any
    spans: list[Any]  # per table and client: where its rows start and end, and how many it has room for
    rows: list[Any]  # per sparse weight
    start: list[Any]  # per variable that every client gets afresh
    down: list[Any]  # per payload that the server sends
    states: list[Any]  # per dense local weight, then per payload that stays on the client; with an entry per client
    metric_start: list[Any]

    def flat(self) -> list[Any]:
        return [item for field in vars(self).values() for item in (field if isinstance(field, list) else [field])]

    def like(self, flat: list[Any]) -> Arguments:
        return Arguments(*tf.nest.pack_sequence_as(list(vars(self).values()), flat))


class _Client(NamedTuple):
    """One client's share of the traced function's arguments."""

    given: Arguments
    seed: tf.Tensor
    bounds: tf.Tensor
    spans: dict[Any, list[tf.Tensor]]  # by table
    states: dict[Key, tf.Tensor]
    payloads: dict[Key, tf.Tensor]


class CompiledLoop:
    """The `Loop` that runs a rewritten trace of the model's step, for one client after the other.

    Args:
        plain_numbers: The step's logs that are no metrics.
        portable: Whether its function is for another runtime, which takes each table by itself and runs no Python.
    """

    threads = True

    def __init__(
        self, plan: ModelPlan, metrics: MetricState, plain_numbers: Sequence[Value], portable: bool = False
    ) -> None:
        step, jit_compile = plan.step, plan.config.jit_compile
        assert step is not None
        self._plan, self._portable = plan, portable
        self.one_thread = False  # for each op, since all cores run clients
        self.metrics, self._plain = metrics, plain_numbers
        self._step = LocalStep(plan, self._plain, bundles.singles(plan) if portable else bundles.of(plan))
        self.columns, self.compact = self._step.columns, list(self._step.compact)

        used = list(step.variables.values())
        self._seed_states = randomness.seed_states(plan.model, used)
        apart = {id(v) for v in (*self.metrics.variables, *self._seed_states)}
        apart |= {id(tf_internals.tf_variable(weight.variable)) for weight in plan.weights if weight.sparse}
        self._local = [i for i, weight in enumerate(plan.weights) if weight.local and not weight.sparse]
        apart |= {id(self._variable(i)) for i in self._local}
        written = [v for v in used if step.gradients(v) or step.assigns(v)]
        positions = {id(tf_internals.tf_variable(weight.variable)): i for i, weight in enumerate(plan.weights)}
        written.sort(key=lambda v: positions.get(id(v), len(positions)))  # the same order in every trace of the step
        self._fresh = [v for v in written if id(v) not in apart] + self._step.optimizer_state
        self.returned = [i for i, w in enumerate(plan.weights) if w.changes and (i in self.compact or not w.sparse)]
        self._down, self._kept = plan.payloads_by("down"), plan.payloads_by("client")
        self._ending = list(plan.payloads_by("up", "client"))
        self._optimizer: Any = self._step.optimizer and self._step.optimizer.optimizer
        self._step.transform.build(self._optimizer)
        self._slot_values = [np.asarray(variable).reshape(-1)[0] for variable, _ in self._step.slots]

        self.specs = Arguments(
            batches=feeds.argument_specs(self._step.specs),
            bounds=tf.TensorSpec((None, None, 3), tf.int64),
            seeds=tf.TensorSpec((None,), tf.int64),
            spans=[tf.TensorSpec((None, 3), tf.int64) for _ in self._step.tables],
            rows=[tf.TensorSpec(v.shape, v.dtype) for v in self._step.compact.values()],
            start=[tf.TensorSpec(v.shape, v.dtype) for v in self._fresh],
            down=[tf.TensorSpec(spec.shape, spec.dtype) for spec in self._down.values()],
            states=[
                tf.TensorSpec((None, *like.shape), like.dtype)
                for like in (*map(self._variable, self._local), *self._kept.values())
            ],
            metric_start=[tf.TensorSpec(v.shape, v.dtype) for v in self.metrics.variables],
        )
        slots = [variable for variable, _ in self._step.slots]
        self.private = [
            *self._fresh,
            *self._step.compact.values(),
            *slots,
            *self._step.transform.carry,
            *map(self._variable, self._local),
            *self._seed_states,
            *self.metrics.variables,
        ]
        self._fixed_specs = functools.cache(self._step.fixed_specs)
        self._functions: dict[tuple[str, int | None, bool], replicas.ReplicatedFunction] = {}
        self.handles: dict[tuple[int, int], tf.Tensor] = {}  # each replica's copies of the private variables
        self._tracing = threading.RLock()
        self._example_bytes = functools.cache(self._measure)
        self._batch_size, self.is_fast, self._waits = 1, False, False
        self._full_size: int | None = None
        self.rounds_before_xla = 0  # that this loop is still to run without it
        self._placement = devices.of(plan.model), [weight.variable for weight in plan.weights]
        self._obstacle = "jit_compile is False" if jit_compile is False else None
        self._obstacle = self._obstacle or xla.obstacle(plan, self._step.nodes(), forced=jit_compile is True)

    def portable(self) -> CompiledLoop:
        return CompiledLoop(self._plan, self.metrics, self._plain, portable=True)

    def suited_to(self, group: Sequence[ClientBatches], batch_size: int) -> CompiledLoop | StackedLoop:
        """The choice goes by the sizes of the clients' batches alone, and never by timing."""
        xla_size = None if self._obstacle or batch_size == ALL else batch_size
        if not stacked_loop.is_worthwhile(group, xla_size) or not self._can_stack:
            return self
        largest = max(map(max, {client_batches.sizes for client_batches in group}))
        example_bytes = self._example_bytes(1 << (largest - 1).bit_length())  # powers of two, so that few are traced
        if example_bytes is None or not stacked_loop.is_worthwhile(group, xla_size, example_bytes):
            return self
        if self._stacked is None or self._stacked.has_failed:
            return self
        self._stacked.example_bytes = example_bytes
        return self._stacked

    @functools.cached_property
    def _can_stack(self) -> bool:
        is_possible = stacked_step.is_possible(self._plan, self._step.nodes())
        return is_possible and self._plan.config.jit_compile is not True and self._is_fixed(1)

    def _measure(self, size: int) -> float | None:
        """The most that a step computes for each example, in batches of up to this size. None if it takes no such."""
        try:
            specs = self._fixed_specs(size)
            alone = size > 1 and self._example_bytes(1)  # a single example bears all that does not grow with the batch
            return None if specs is None else max(self._step.activation_bytes(specs) / size, alone or 1)
        except ValueError:
            return None

    @functools.cached_property
    def _stacked(self) -> StackedLoop | None:
        try:
            return StackedLoop(self._plan, self.metrics, self._plain, self)
        except (ValueError, TypeError, NotImplementedError):  # TensorFlow cannot vectorize every use of every op
            return None

    def describe(self) -> str:
        reason = self._why_not_xla(self._batch_size)
        return (
            f"Steps are compiled without XLA: {reason}." if reason else "Steps on full batches are compiled with XLA."
        )

    def _why_not_xla(self, batch_size: int) -> str | None:
        if not self._obstacle and self._waits:
            return "the model keeps changing, and TensorFlow never frees what XLA has compiled"
        return self._obstacle or (None if self._is_fixed(batch_size) else "the shapes of its batches vary")

    def _is_fixed(self, batch_size: int) -> bool:
        return batch_size != ALL and bool(self._fixed_specs(batch_size))

    def start_round(self, task: Task, batch_size: int, metric_start: Sequence[Any]) -> None:
        # Knowing the size of full batches spares their steps all arithmetic on shapes.
        self._full_size = batch_size if self._is_fixed(batch_size) else None
        self._batch_size = batch_size
        self._waits, self.rounds_before_xla = self.rounds_before_xla > 0, self.rounds_before_xla - 1
        self.is_fast = not self._why_not_xla(batch_size)
        try:
            self.function(self.is_fast)
        except ModelError:  # a model with a batch size of its own has no step for this one
            self._full_size, self.is_fast = None, False
            self.function(self.is_fast)
        self.note_round(task, metric_start)

    def note_round(self, task: Task, metric_start: Sequence[Any]) -> None:
        """The part of `start_round` that traces nothing."""
        if self._step.optimizer:
            self._step.optimizer.set_rates(lambda original: optimizers.rate_in_round(original, task.round))
        self._step.transform.set_round(task.round)
        self._payloads = [
            tf_internals.tensor(task.payloads[key] if key in task.payloads else spec.zeros())
            for key, spec in self._down.items()
        ]
        self._start = [tf.raw_ops.ReadVariableOp(resource=v.handle, dtype=v.dtype) for v in self._fresh]
        self._metric_start = list(metric_start)

    def has_used_xla(self) -> bool:
        return any(use_xla for _, _, use_xla in self._functions)

    def careful(self, *other_round: Any) -> CompiledLoop:
        """Returns this loop without XLA. `other_round` has the arguments of `start_round`, if that was not called."""
        loop = copy.copy(self)
        loop._obstacle, loop.is_fast = "a fast path has failed", False
        if other_round:
            with self._tracing:
                loop.start_round(*other_round)
        return loop

    def give_up(self, error: Exception) -> None:
        self._obstacle = f"it could not compile or run the step ({gist(error)})"

    def function(self, use_xla: bool) -> replicas.ReplicatedFunction:
        return self._traced(self._clients, use_xla)

    def _traced(
        self,
        body: Callable[[bool, list[tf.Tensor]], list[tf.Tensor]],
        use_xla: bool,
        more_specs: Sequence[tf.TensorSpec] = (),
    ) -> replicas.ReplicatedFunction:
        key = body.__name__, self._full_size, use_xla
        with self._tracing, devices.apart(self._plan.model):
            if key not in self._functions:
                for old in [old for old in self._functions if old[1] != self._full_size][:-_KEPT_FUNCTIONS]:
                    del self._functions[old]
                try:
                    self._functions[key] = replicas.ReplicatedFunction(
                        functools.partial(body, use_xla),
                        [*self.specs.flat(), *more_specs],
                        self.private,
                        *self._placement,
                        limits_threads=not (use_xla or self._portable),
                        handles=self.handles,
                    )
                except (Error, MemoryError):
                    raise
                except Exception as error:  # all else has been traced before
                    raise ModelError(
                        f"The client optimizer cannot take a step on this model ({gist(error)}). "
                        "Check that model.fit works with it, or choose other settings for it."
                    ) from error
            return self._functions[key]

    def run(
        self,
        batches: PackedBatches,
        tables: Mapping[Table, CompactTable],
        states: Mapping[Key, np.ndarray],
        replica: int,
    ) -> LoopResults:
        joined = bundles.BundledTables(self._step.bundles, tables, batches.client_starts())
        arguments = self.arguments(batches, joined.tables, states, self.is_fast)
        return self.results(self.function(self.is_fast)(arguments.flat(), replica, self.one_thread), arguments, joined)

    def run_pieces(self, seed: int, pieces: Pieces, states: Mapping[Key, np.ndarray], replica: int) -> LoopResults:
        """Runs one client in several calls. Between them, its weights and its optimizer stay in the replica."""
        scales = [loss_scale.current(self._optimizer)] if loss_scale.is_dynamic(self._optimizer) else []

        def call(loop: CompiledLoop, body: Any, arguments: Arguments, more: list[tf.Tensor]) -> list[tf.Tensor]:
            specs = [tf.TensorSpec([None] * tensor.shape.rank, tensor.dtype) for tensor in more]
            function = loop._traced(body, loop.is_fast and body == loop._take_piece, specs)
            return function([*arguments.flat(), *more], replica, self.one_thread)

        while True:
            first, sums = None, self._no_sums()
            for batches, tables, continues, loop in pieces():
                joined = bundles.BundledTables(loop._step.bundles, tables, batches.client_starts())
                arguments = loop.arguments(batches, joined.tables, states, loop.is_fast)
                if first is None:
                    first = loop, arguments, joined, call(loop, loop._begin_client, arguments, scales)
                position = tf.constant([batches.first_step, continues], tf.int64)
                sums = call(loop, loop._take_piece, arguments, [position, *sums])
            assert first is not None
            loop, arguments, joined, at_start = first
            outputs = call(loop, loop._end_client, arguments, [*scales, *sums, *at_start])
            if not scales or not outputs[0]:
                return loop.results(outputs[2 * len(scales) :], arguments, joined)
            scales = [outputs[1]]

    def results(self, tensors: Sequence[tf.Tensor], arguments: Arguments, joined: bundles.BundledTables) -> LoopResults:
        """Turns what the traced function has returned for these arguments into changes."""
        *outputs, state = map(tf_internals.view, tensors)
        changes = {
            i: after if start is None else difference(after, tf_internals.view(start))
            for i, after, start in zip(self.returned, outputs, self.before(arguments), strict=False)
        }
        return LoopResults(
            joined.split(changes), state, dict(zip(self._ending, outputs[len(self.returned) :], strict=True))
        )

    def before(self, given: Arguments) -> list[tf.Tensor | None]:
        """What each of the `returned` weights starts from. None where the traced function gives the change itself."""
        start = dict(zip(map(id, self._fresh), given.start, strict=True))
        values = dict(zip([*self.compact, *self._local], [*given.rows, *given.states], strict=False))
        values |= dict.fromkeys(self._step.transform.ending)
        return [values[i] if i in values else start[id(self._variable(i))] for i in self.returned]

    def arguments(
        self,
        batches: PackedBatches,
        tables: Mapping[Table, CompactTable],
        states: Mapping[Key, np.ndarray],
        use_xla: bool,
    ) -> Arguments:
        step = self._step
        compact = [tables[table] for table in step.tables]
        values = {i: array for table in compact for i, array in table.values.items()}
        parts = [*batches.parts, *(part for table in compact for part in table.local)]
        rows = {table: np.diff(tables[table].starts) for table in step.tables}
        room = list(rows.values())
        if use_xla and self._full_size:
            ids = step.ids_per_batch(self._fixed_specs(self._full_size) or [])
            per_example = {table: max(count, 1) / self._full_size for table, count in ids.items()}
            room = xla_blocks.capacities(rows, per_example, step.bundles)
        return Arguments(
            batches=feeds.arguments(step.specs, parts, batches.sizes),
            bounds=tf_internals.tensor(self._bounds(batches)),
            seeds=tf_internals.tensor(batches.seeds()),
            spans=[
                tf_internals.tensor(np.stack([t.starts[:-1], t.starts[1:], n], 1))
                for t, n in zip(compact, room, strict=True)
            ],
            rows=[tf_internals.tensor(values[i]) for i in step.compact],
            start=self._start,
            down=self._payloads,
            states=[tf_internals.tensor(states[key]) for key in (*self._local, *self._kept)],
            metric_start=self._metric_start,
        )

    def _variable(self, position: int) -> tf.Variable:
        """What holds a client's copy of a weight."""
        return self._step.compact.get(position, tf_internals.tf_variable(self._plan.weights[position].variable))

    def _bounds(self, batches: PackedBatches) -> np.ndarray:
        first, end = batches.epoch_starts[:-1], batches.epoch_starts[1:]
        short = np.flatnonzero(np.append(batches.sizes != (self._full_size or 0), True))
        middle = np.minimum(short[np.searchsorted(short, first)], end)
        return np.stack([first, middle, end], axis=1).reshape(len(batches.group), -1, 3)

    def _clients(self, use_xla: bool, flat: list[tf.Tensor]) -> list[tf.Tensor]:
        given = self.specs.like(flat)
        count = tf.size(given.seeds, tf.int64)
        empty = []
        for i in self.returned:
            variable = self._variable(i)
            dtype = tf.as_dtype(self._plan.weights[i].dtype) if i in self._step.transform.ending else variable.dtype
            shape = variable.shape if i in self._step.compact else (1, *variable.shape)
            empty.append(replicas.collector(dtype, count, shape))
        for spec in map(self._plan.payloads.__getitem__, self._ending):
            empty.append(replicas.collector(tf.as_dtype(spec.dtype), count, (1, *spec.shape)))
        empty.append(replicas.collector(tf.float64, count, (1, self.metrics.size)))
        filled = replicas.repeat(
            0, count, lambda i, out: replicas.collect(out, i, self._client(use_xla, given, i)), empty
        )
        return [array.concat() for array in filled]

    def _client(self, use_xla: bool, given: Arguments, number: tf.Tensor) -> list[tf.Tensor]:
        client = self._client_in(given, number)

        def train() -> list[tf.Tensor]:
            sums = self._epochs(use_xla, client, self._no_sums())
            self._last_step()
            return sums

        self._start_client(client)
        weights_at_start = self._step.transform.weights() if self._step.transform.ending else {}
        start = functools.partial(self._start_client, client)
        sums = self._until_scaled(start, train) if loss_scale.is_dynamic(self._optimizer) else train()
        return self._outputs(client, weights_at_start, sums)

    def _client_in(self, given: Arguments, number: Any) -> _Client:
        tables = self._step.tables
        spans = {table: tf.unstack(tf.gather(s, number)) for table, s in zip(tables, given.spans, strict=True)}
        states = dict(zip([*self._local, *self._kept], (tf.gather(s, number) for s in given.states), strict=True))
        payloads = dict(zip(self._down, given.down, strict=True)) | {key: states[key] for key in self._kept}
        return _Client(given, tf.gather(given.seeds, number), tf.gather(given.bounds, number), spans, states, payloads)

    def _outputs(self, client: _Client, at_start: dict[int, tf.Tensor], sums: list[tf.Tensor]) -> list[tf.Tensor]:
        """The weights that the client ends with, its payloads and its metrics."""
        changes, payloads = self._step.transform.end(self._optimizer, at_start, client.payloads)
        results, spans = [], client.spans
        for i in self.returned:
            value = changes[i] if i in changes else tf.convert_to_tensor(self._variable(i))
            table = self._plan.weights[i].table
            results.append(value[: spans[table][1] - spans[table][0]] if table in spans else value[None])
        results += [payloads[key][None] for key in self._ending]
        return [*results, self.metrics.vector(client.given.metric_start, sums)[None]]

    # The three functions of `run_pieces`. Each takes the arguments of one client, and some more.

    def _only_client(self, flat: list[tf.Tensor]) -> tuple[_Client, list[tf.Tensor]]:
        count = len(self.specs.flat())
        return self._client_in(self.specs.like(flat[:count]), 0), flat[count:]

    def _begin_client(self, use_xla: bool, flat: list[tf.Tensor]) -> list[tf.Tensor]:
        client, scales = self._only_client(flat)
        self._start_client(client)
        for scale in scales:
            loss_scale.start_from(self._optimizer, scale)
        return list(self._step.transform.weights().values()) if self._step.transform.ending else []

    def _take_piece(self, use_xla: bool, flat: list[tf.Tensor]) -> list[tf.Tensor]:
        client, (position, *sums) = self._only_client(flat)
        sums = [tf.ensure_shape(total, value.shape) for total, value in zip(sums, self._plain, strict=True)]
        return self._epochs(use_xla, client, sums, position[0], position[1] > 0)

    def _end_client(self, use_xla: bool, flat: list[tf.Tensor]) -> list[tf.Tensor]:
        """With a dynamic loss scale, the outputs follow whether to run the client again, and from which scale."""
        client, more = self._only_client(flat)
        self._last_step()
        retry = loss_scale.retry(self._optimizer, more.pop(0)) if loss_scale.is_dynamic(self._optimizer) else ()
        at_start = dict(zip(self._step.transform.ending, more[len(self._plain) :], strict=True))
        return [*retry, *self._outputs(client, at_start, more[: len(self._plain)])]

    def _until_scaled(self, start: Callable[[], None], train: Callable[[], list[tf.Tensor]]) -> list[tf.Tensor]:
        """Runs a client again, from a lower loss scale, for as long as it skips too many steps."""

        def attempt(again: tf.Tensor, scale: tf.Tensor, sums: list[tf.Tensor]) -> tuple[Any, ...]:
            start()
            loss_scale.start_from(self._optimizer, scale)
            sums = train()
            return *loss_scale.retry(self._optimizer, scale), sums

        first = tf.constant(True), loss_scale.current(self._optimizer), self._no_sums()
        return tf.while_loop(lambda again, *_: again, attempt, first, parallel_iterations=1)[2]

    def _no_sums(self) -> list[tf.Tensor]:
        return [tf.zeros(value.shape, tf.float64) for value in self._plain]

    def _epochs(
        self, use_xla: bool, client: _Client, sums: list[tf.Tensor], first_step: Any = 0, continues: Any = None
    ) -> list[tf.Tensor]:
        """Takes a client's steps. Gives the last epoch's sums of the plain numbers, times their examples.

        `first_step` and `continues` are as for a `Piece`, and `sums` are then those that the previous piece gave.
        """
        step, (given, seed, bounds, *_) = self._step, client
        first_batch = bounds[0, 0] - first_step
        fixed = self._fixed_specs(self._full_size) if self._full_size else None

        def take_step(
            batch: feeds.BatchTensors, size: Any, number: tf.Tensor, sums: list[Any], guards: Any = None
        ) -> list[Any]:
            numbers = step.emit(batch, size, seed, number - first_batch, guards is not None, guards)
            return [s + tf.cast(n, tf.float64) * tf.cast(size, tf.float64) for s, n in zip(sums, numbers, strict=True)]

        def step_in_graph(specs: Sequence[tf.TensorSpec], number: tf.Tensor, sums: list[Any]) -> list[Any]:
            batch = feeds.PackedBatch(specs, given.batches, number)
            return take_step(batch, batch.size, number, sums)

        def step_in_xla(batch: feeds.BatchTensors, number: tf.Tensor, state: list[Any]) -> list[Any]:
            *sums, was_valid = state
            verdicts = [was_valid]
            guards = safe_ops.guarded(xla.unchecked(self._plan, step.nodes()), verdicts)
            sums = take_step(batch, self._full_size, number, sums, guards)
            return [*sums, functools.reduce(tf.logical_and, verdicts)]

        def reset_metrics() -> None:
            for variable, value in zip(self.metrics.variables, given.metric_start, strict=True):
                variable.assign(value, read_value=False)

        def epoch(number: tf.Tensor, sums: list[tf.Tensor]) -> list[tf.Tensor]:
            if continues is None:
                reset_metrics()
                sums = [tf.zeros_like(total) for total in sums]
            else:
                is_new = (number > 0) | ~continues
                replicas.when(is_new, reset_metrics)
                sums = [tf.where(is_new, tf.zeros_like(total), total) for total in sums]
            first, middle, end = tf.unstack(tf.gather(bounds, number))
            if fixed and use_xla:
                *sums, valid = xla_blocks.run(
                    fixed, given.batches, first, middle, step_in_xla, [*sums, tf.constant(True)]
                )
                safe_ops.assertion([valid])
            elif fixed:
                sums = replicas.repeat(first, middle, functools.partial(step_in_graph, fixed), sums)
            return replicas.repeat(middle, end, functools.partial(step_in_graph, step.specs), sums)

        return replicas.repeat(0, tf.shape(bounds, tf.int64)[0], epoch, sums)

    def _last_step(self) -> None:
        if self._optimizer is not None:
            self._step.transform.last_step(self._optimizer, self._optimizer.apply_gradients)
            self._optimizer.finalize_variable_values(self._step.trained)

    def _start_client(self, client: _Client) -> None:
        step, (given, seed, _, spans, states, payloads) = self._step, client
        for variable, value in zip(self._fresh, given.start, strict=True):
            variable.assign(value, read_value=False)
        for (i, variable), values in zip(step.compact.items(), given.rows, strict=True):
            table = self._plan.weights[i].table
            start, end, room = spans[table]
            # The next client's rows are padding that costs no copy, but only zeros leave a sum over the table as it is.
            rows = values[start : end if table and table.needs_norm else start + room]
            variable.assign(xla_blocks.padded(rows, room), read_value=False)
        for (variable, table), value in zip(step.slots, self._slot_values, strict=True):
            variable.assign(tf.fill([spans[table][2], *variable.shape[1:]], value), read_value=False)
        for i in self._local:
            self._variable(i).assign(states[i], read_value=False)
        randomness.reseed(self._seed_states, seed)
        if step.optimizer:
            step.optimizer.start(step.trained)
        step.transform.start(self._optimizer, payloads)
