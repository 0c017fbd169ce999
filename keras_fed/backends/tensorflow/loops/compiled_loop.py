"""Runs many clients, start to finish, in one call of one traced function."""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_fed.backends.common import bundled_tables, stacks
from keras_fed.backends.common.bundled_tables import BundledTables
from keras_fed.backends.common.device.sums import DeviceSums
from keras_fed.backends.common.loops import loss_scale
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.common.sparsity import Table
from keras_fed.backends.contract import CompactTable, Loop, LoopResults, Pieces, difference
from keras_fed.backends.tensorflow import devices, tf_internals
from keras_fed.backends.tensorflow.loops import bundles, stacked_step, xla
from keras_fed.backends.tensorflow.loops.client_graph import Arguments, ClientGraph, StepForm
from keras_fed.backends.tensorflow.loops.client_variables import current_values
from keras_fed.backends.tensorflow.loops.stacked_loop import StackedLoop
from keras_fed.backends.tensorflow.loops.step import LocalStep
from keras_fed.backends.tensorflow.rewrites import stacked_forms
from keras_fed.backends.tensorflow.tracing import feeds, replicas
from keras_fed.backends.tensorflow.tracing.graph import Output
from keras_fed.backends.tensorflow.tracing.metrics import GraphMetricState
from keras_fed.core.task import ALL, Task
from keras_fed.core.update import Key
from keras_fed.data.batches.client_batches import ClientBatches
from keras_fed.data.batches.packed_batches import PackedBatches
from keras_fed.errors import Error, ModelError, gist

_KEPT_FUNCTIONS = 4  # traces that are kept for batch sizes other than the current one
_COPIES = 5  # of its dense weights that a client in a stack may take: with its gradient, two slots and its change


class CompiledLoop(Loop):
    """The `Loop` that runs a rewritten trace of the model's step, for one client after the other.

    It chooses among XLA, TensorFlow's own kernels and stacks, and turns clients into the arguments of a `ClientGraph`.

    Args:
        plain_numbers: The step's logs that are not metrics.
        portable: Whether the function is for another runtime, which takes each table by itself and runs no Python.

    Attributes:
        compact: The positions of the weights whose rows are in `Arguments.rows`.
        returned: The positions of the weights that the function returns.
        handles: Each replica's copies of the variables that the function writes to.
        one_thread: Whether each op keeps to one thread, which is faster while all cores run clients.
        rounds_before_xla: How many more rounds this loop runs without XLA.
    """

    threads = True
    fast_path_errors = (tf.errors.OpError,)

    def __init__(
        self, plan: ModelPlan, metrics: GraphMetricState, plain_numbers: Sequence[Output], portable: bool = False
    ) -> None:
        self.plan, self.metrics, self._portable = plan, metrics, portable
        self._step = LocalStep(plan, plain_numbers, bundles.singles(plan) if portable else bundles.of(plan))
        self._on_device = devices.has_accelerator() and not portable
        self._variables, self.graph = self._step.variables, ClientGraph(plan, self._step, metrics, self._on_device)
        self.can_sum = bool(self.graph.summing.positions)
        self.columns, self.specs, self.before = self._step.columns, self.graph.specs, self.graph.before
        self.compact, self.returned = list(self._variables.compact), self._variables.returned
        self.handles: dict[tuple[int, int], tf.Tensor] = {}
        self.one_thread, self.rounds_before_xla = False, 0

        self._functions: dict[tuple[str, StepForm], replicas.ReplicatedFunction] = {}
        self._tracing = threading.RLock()
        self._placement = devices.of(plan.model), [weight.variable for weight in plan.weights]
        self._step_bytes = functools.cache(self._measure)
        self._batch_size, self.is_fast, self._waits = 1, False, False
        self._full_size: int | None = None
        jit_compile = plan.config.jit_compile
        self._obstacle = "jit_compile is False" if jit_compile is False else None
        self._obstacle = self._obstacle or xla.obstacle(plan, self._step.nodes(), forced=jit_compile is True)

    def portable(self) -> CompiledLoop:
        return CompiledLoop(self.plan, self.metrics, self._step.fetches, portable=True)

    def suited_to(self, group: Sequence[ClientBatches], batch_size: int) -> CompiledLoop | StackedLoop:
        """Returns this loop or its stacked form. The choice depends on the clients' batch sizes, never on timing."""
        xla_size = None if self._obstacle or batch_size == ALL else batch_size
        if self._on_device:
            return (stacks.is_worthwhile_on_device(group, bool(xla_size)) and self._stacked_on_device(group)) or self
        if not stacks.is_worthwhile(group, xla_size) or not self._can_stack:
            return self
        largest = max(map(max, {client_batches.sizes for client_batches in group}))
        example_bytes = self._example_bytes(1 << (largest - 1).bit_length())  # powers of two, so that few are traced
        if example_bytes is None or not stacks.is_worthwhile(group, xla_size, example_bytes):
            return self
        if self._stacked is None or self._stacked.has_failed:
            return self
        self._stacked.example_bytes = example_bytes
        return self._stacked

    def _stacked_on_device(self, group: Sequence[ClientBatches]) -> StackedLoop | None:
        """Returns the stacked form, told how much memory these clients take, or None if there is none."""
        size = max(2, 1 << (max(max(batches.sizes) for batches in group) - 1).bit_length())
        if not self._can_stack or (one := self._step_bytes(1)) is None or (full := self._step_bytes(size)) is None:
            return None
        if self._stacked is None or self._stacked.has_failed:
            return None
        dense = sum(w.bytes for w in self.plan.weights if not w.sparse and (w.changes or w.local))
        self._stacked.client_bytes = _COPIES * dense + one
        self._stacked.example_bytes = max(full - one, 0) / (size - 1) + stacked_forms.patch_bytes(self._step.nodes())
        return self._stacked

    @functools.cached_property
    def _can_stack(self) -> bool:
        is_possible = stacked_step.is_possible(self.plan, self._step.nodes())
        return is_possible and self.plan.config.jit_compile is not True and self._is_fixed(1)

    def _example_bytes(self, size: int) -> float | None:
        """Returns the most bytes that a step computes per example, in batches up to `size`. None if that is unknown."""
        full, alone = self._step_bytes(size), self._step_bytes(1)  # a single example bears all of the fixed cost
        return None if full is None else max(full / size, alone or 1)

    def _measure(self, size: int) -> int | None:
        """Returns the bytes that a step computes from a batch of this size, or None if that is unknown."""
        try:
            specs = self._step.fixed_specs(size)
            return None if specs is None else self._step.activation_bytes(specs)
        except ValueError:
            return None

    @functools.cached_property
    def _stacked(self) -> StackedLoop | None:
        try:
            return StackedLoop(self.plan, self.metrics, self._step.fetches, self)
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
        """Returns whether all full batches of this size have the same shapes."""
        return batch_size != ALL and bool(self._step.fixed_specs(batch_size))

    def start_round(self, task: Task, batch_size: int, metric_start: Sequence[Any]) -> None:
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
        """Reads the round's weights, payloads and learning rate. Unlike `start_round`, it traces nothing."""
        self._variables.start_round(task.round)
        self._payloads = [
            tf_internals.tensor(task.payloads[key] if key in task.payloads else spec.zeros())
            for key, spec in self.plan.payloads_by("down").items()
        ]
        self._start = current_values(self.graph.restarted)
        self._metric_start = list(metric_start)

    def has_used_xla(self) -> bool:
        return any(form.use_xla for _, form in self._functions)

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
        """Returns the traced function that runs whole clients."""
        return self._traced(self.graph.all_clients, use_xla)

    def _traced(
        self,
        body: Callable[[StepForm, list[tf.Tensor]], list[tf.Tensor]],
        use_xla: bool,
        more_specs: Sequence[tf.TensorSpec] = (),
    ) -> replicas.ReplicatedFunction:
        """Returns one of the graph's functions for this round's batch size, and traces it on first use."""
        form = StepForm(self._full_size, use_xla)
        key = body.__name__, form
        with self._tracing, devices.apart(self.plan.model):
            if key not in self._functions:
                for old in [old for old in self._functions if old[1].full_size != form.full_size][:-_KEPT_FUNCTIONS]:
                    del self._functions[old]
                try:
                    self._functions[key] = replicas.ReplicatedFunction(
                        functools.partial(body, form),
                        [*self.specs.flat(), *more_specs],
                        self.graph.private,
                        *self._placement,
                        limits_threads=not (use_xla or self._portable or self._on_device),
                        handles=self.handles,
                    )
                except (Error, MemoryError):
                    raise
                except Exception as error:  # everything but the optimizer has been traced before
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
        factors: np.ndarray | None = None,
    ) -> LoopResults:
        joined = BundledTables(self._step.bundles, tables, batches.client_starts())
        arguments = self.arguments(batches, joined.tables, states, self.is_fast, factors)
        returned = self.function(self.is_fast)(arguments.flat(), replica, self.one_thread)
        tensors, sums = self.graph.summing.split(returned, factors is not None)
        return self.results(tensors, arguments, joined, sums)

    run_summed = run

    def run_pieces(self, seed: int, pieces: Pieces, states: Mapping[Key, np.ndarray], replica: int) -> LoopResults:
        """Runs one client in several calls. Between them, its weights and its optimizer stay in the replica."""
        optimizer = self._variables.optimizer
        scales = [loss_scale.current(optimizer)] if loss_scale.is_dynamic(optimizer) else []

        def call(loop: CompiledLoop, body: Any, arguments: Arguments, more: list[tf.Tensor]) -> list[tf.Tensor]:
            specs = [tf.TensorSpec([None] * tensor.shape.rank, tensor.dtype) for tensor in more]
            function = loop._traced(body, loop.is_fast and body == loop.graph.take_piece, specs)
            return function([*arguments.flat(), *more], replica, self.one_thread)

        while True:
            first, sums = None, self.graph.zero_sums()
            for batches, tables, continues, loop in pieces():
                joined = BundledTables(loop._step.bundles, tables, batches.client_starts())
                arguments = loop.arguments(batches, joined.tables, states, loop.is_fast)
                if first is None:
                    first = loop, arguments, joined, call(loop, loop.graph.begin_client, arguments, scales)
                position = tf.constant([batches.first_step, continues], tf.int64)
                sums = call(loop, loop.graph.take_piece, arguments, [position, *sums])
            assert first is not None
            loop, arguments, joined, at_start = first
            outputs = call(loop, loop.graph.end_client, arguments, [*scales, *sums, *at_start])
            if not scales or not outputs[0]:
                return loop.results(outputs[2 * len(scales) :], arguments, joined)
            scales = [outputs[1]]

    def results(
        self, tensors: Sequence[tf.Tensor], arguments: Arguments, joined: BundledTables, sums: DeviceSums | None = None
    ) -> LoopResults:
        """Turns what the traced function has returned for these arguments into changes."""
        *outputs, state = map(tf_internals.view, tensors)
        changes = {
            i: after if start is None else difference(after, tf_internals.view(start))
            for i, after, start in zip(self.returned, outputs, self.before(arguments), strict=False)
            if sums is None or i not in sums.totals
        }
        return LoopResults(
            joined.split(changes),
            state,
            dict(zip(self.graph.ending_keys, outputs[len(self.returned) :], strict=True)),
            sums,
        )

    def arguments(
        self,
        batches: PackedBatches,
        tables: Mapping[Table, CompactTable],
        states: Mapping[Key, np.ndarray],
        use_xla: bool,
        factors: np.ndarray | None = None,
    ) -> Arguments:
        """Returns the function's arguments for these clients. `tables` has one table for each bundle."""
        step = self._step
        compact = [tables[table] for table in step.tables]
        values = {i: array for table in compact for i, array in table.values.items()}
        parts = [*batches.parts, *(part for table in compact for part in table.local)]
        rows = {table: np.diff(tables[table].starts) for table in step.tables}
        room = list(rows.values())
        if use_xla and self._full_size:
            ids = step.ids_per_batch(self._step.fixed_specs(self._full_size) or [])
            per_example = {table: max(count, 1) / self._full_size for table, count in ids.items()}
            room = bundled_tables.capacities(rows, per_example, step.bundles)
        return Arguments(
            batches=feeds.arguments(step.specs, parts, batches.sizes),
            bounds=tf_internals.tensor(self._bounds(batches)),
            seeds=tf_internals.tensor(batches.seeds()),
            spans=[
                tf_internals.tensor(np.stack([t.starts[:-1], t.starts[1:], n], 1))
                for t, n in zip(compact, room, strict=True)
            ],
            rows=[tf_internals.tensor(values[i]) for i in self.compact],
            start=self._start,
            down=self._payloads,
            states=[tf_internals.tensor(states[key]) for key in self.graph.state_keys],
            metric_start=self._metric_start,
            summing=self.graph.summing.arguments(len(batches.group), factors),
        )

    def _bounds(self, batches: PackedBatches) -> np.ndarray:
        first, end = batches.epoch_starts[:-1], batches.epoch_starts[1:]
        short = np.flatnonzero(np.append(batches.sizes != (self._full_size or 0), True))
        middle = np.minimum(short[np.searchsorted(short, first)], end)
        return np.stack([first, middle, end], axis=1).reshape(len(batches.group), -1, 3)
