"""Runs clients on the plain loop's step, but on compact tables, and where that is safe without the step's Python."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from keras_fed import keras_internals
from keras_fed.backends.common.flow.analysis import FlowAnalysis
from keras_fed.backends.common.loops.gradient_transform import Pairs
from keras_fed.backends.common.metrics import MetricState
from keras_fed.backends.common.plain_loop import PlainLoop
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.common.sparsity import Table
from keras_fed.backends.contract import CompactTable, LoopResults, PackedPiece, Pieces, difference
from keras_fed.backends.torch import variables
from keras_fed.backends.torch.loops.client_rows import ClientRows
from keras_fed.backends.torch.loops.guarded_tables import GuardedTables
from keras_fed.backends.torch.loops.plain_step import TorchStep
from keras_fed.backends.torch.loops.replay import Replay
from keras_fed.backends.torch.sparsity import analysis
from keras_fed.backends.torch.tracing import feeds
from keras_fed.core.task import Task
from keras_fed.core.update import Key
from keras_fed.data.batches.packed_batches import PackedBatches
from keras_fed.errors import ModelError

_SHORT_BATCHES = 64  # up to this size, a batch that is not full is worth a recording of its own
_WORTH_THREADS = (
    2**17
)  # numbers in a tensor. Below, threads gain nothing, and on a busy machine they wait for each other


class TorchCompactStep(TorchStep):
    """The model's step on the rows that one client holds.

    Attributes:
        tables: The client's compact tables, with their `rows`. Set them before `client`.
        full_size: The size of the round's full batches.
        why_in_python: Why steps run the model's Python code, and are not replayed.
    """

    def __init__(self, plan: ModelPlan) -> None:
        self._plan, self._device = plan, plan.step.tracer.device
        self._rows = {table: ClientRows(table, self._device) for table in plan.sparse_tables()}
        self.tables: Mapping[Table, CompactTable] = {}
        self.full_size, self.why_in_python = 0, _why_in_python(plan)
        self._replays: dict[int, Replay | None] = {}  # by the size of the batch
        self._in_python = True
        # Each stand-in starts with a number of rows that nothing else has, which then tells its slots.
        counts = (n for n in itertools.count(2) if not any(n in weight.shape for weight in plan.weights))
        sparse = {i: weight for i, weight in enumerate(plan.weights) if weight.sparse}
        self._compact = {
            i: keras_internals.stand_in(w.variable, (next(counts), *w.shape[1:])) for i, w in sparse.items()
        }
        super().__init__(plan.model, plan.signature, plan.training, plan.config, self._compact)
        if keras_internals.is_loss_scaled(self._optimizer) and not self._keeps_optimizers():
            self.why_in_python = "it reads the loss scale of an optimizer that each client gets anew"
        by_shape = {stand_in.shape: stand_in for stand_in in self._compact.values()}
        state = (v for fresh in self._optimizers.values() for v in fresh.optimizer.variables if v.shape in by_shape)
        self._slots = [(v, by_shape[v.shape], variables.read(v).flat[0].item()) for v in state]
        self._guard = GuardedTables(plan, list(self._rows.values()), self._compact)

    @contextlib.contextmanager
    def client(self, round_index: int, seed: int, local: Sequence[tuple[Any, np.ndarray]] = ()) -> Iterator[None]:
        for table, rows in self._rows.items():
            rows.hold(self.tables[table].rows)
            for i, values in self.tables[table].values.items():
                _set(self._compact[i], variables.in_host_memory(values).to(self._device, copy=True))
        for slot, stand_in, start in self._slots:
            _set(slot, torch.full_like(variables.peek(stand_in), start, dtype=variables.peek(slot).dtype))
        try:
            with super().client(round_index, seed, local):
                yield
        finally:
            self._guard.forget_client()

    def _run(self, arrays: Sequence[np.ndarray]) -> Mapping[str, Any]:
        replay = self._replay_for(arrays)
        self._in_python = replay is None
        if replay is None:
            with self._guard.step() if self._rows else contextlib.nullcontext():
                return super()._run(arrays)
        try:
            replay(arrays)
        except (IndexError, RuntimeError):
            self._in_python = True
            with self._guard.step():
                super()._run(arrays)  # for an error that says more
            raise
        return {}

    def _replay_for(self, arrays: Sequence[np.ndarray]) -> Replay | None:
        # This goes by the batch alone, and never by what has run before, so that a seed gives the same bits.
        if self.why_in_python or (self._examples > _SHORT_BATCHES and self._examples != self.full_size):
            return None
        if (size := self._examples) not in self._replays:
            tracer = self._plan.step.tracer
            recording = tracer.record([np.zeros_like(array) for array in arrays])
            if analysis.why_in_python(recording):
                return self._replays.setdefault(size, None)
            graph = recording.graph
            spaces = FlowAnalysis(graph, None).spaces_for(self._plan)
            tensors = {value: keras_internals.raw_value(self._target(v)) for value, v in graph.variables.items()}
            # The only state of the optimizer that Keras's step reads is the scale of the loss.
            ours = keras_internals.scalar_state(self._optimizer) if self._optimizer else {}
            by_id = {id(counter): ours[name] for name, counter in tracer.counters.items() if name in ours}
            tensors |= {value: keras_internals.raw_value(by_id.get(id(v), v)) for value, v in graph.counters.items()}
            replay = Replay(
                graph,
                self._signature,
                tensors,
                {rows: spaces[table] for table, rows in self._rows.items()},
                self._replayed,
            )
            self._replays[size] = replay
        return self._replays[size]

    def _replayed(self, pairs: Pairs) -> None:
        """Takes the optimizer's step inside a replay. Others' code gets tensors that it may keep and write to."""
        if self._transform is None and self._keeps_optimizers():
            self._on_gradients(pairs)
        else:
            with torch.inference_mode(False), torch.no_grad():
                self._on_gradients([(gradient.clone(), weight) for gradient, weight in pairs])

    def _fresh_optimizers(self) -> Any:
        fresh = super()._fresh_optimizers()
        if "optimizer" in fresh and "apply" not in vars(fresh["optimizer"].optimizer):
            self._apply = self._intercept(fresh["optimizer"].optimizer)
        for _, copy in (pair for each in fresh.values() for pair in each.pairs):
            count = keras_internals.iterations(copy)  # Keras takes a tenth of a small step to add one to it
            vars(count)["assign_add"] = lambda steps, count=count: variables.peek(count).add_(steps)
        return fresh

    def _on_gradients(self, given: Pairs) -> None:
        if self._in_python and self._rows:
            # A step that names no variables gets the stand-ins, for which the optimizer was built.
            weights = {id(stand_in): self._plan.weights[i].variable for i, stand_in in self._compact.items()}
            given = [(gradient, weights.get(id(variable), variable)) for gradient, variable in given]
            given = self._guard.gradients(
                [(g, v) for g, v in given if g is not None and self._config.trains(self._model, v)]
            )
        super()._on_gradients(given)

    def algorithm_results(self) -> tuple[Mapping[int, Any], Mapping[Key, Any]]:
        """Also returns the changes of the compact tables, and checks that no weight has changed against the plan."""
        changes, payloads = super().algorithm_results()
        for i, weight in enumerate(self._plan.weights):
            if weight.table in self._rows and weight.changes and i not in changes:
                after, before = variables.read(self._compact[i]), self.tables[weight.table].values[i]
                changes = {**changes, i: difference(after, before)}
            elif self._training and not (weight.changes or weight.sparse or weight.local or self._plan.step.is_stock):
                now = variables.view(variables.peek(weight.variable))
                if not np.array_equal(now, self.saved(weight.variable), equal_nan=now.dtype.kind == "f"):
                    raise ModelError(
                        f"On one batch the step changes {weight.path!r}, which it left alone when it was analysed. Its "
                        "Python code must have taken another branch. Compile the model with run_eagerly=True."
                    )
        return changes, payloads


def _set(variable: Any, tensor: torch.Tensor) -> None:
    """Gives a variable other memory, of any shape. Its parameter stays the same, since replays hold that."""
    parameter = keras_internals.raw_value(variable)
    parameter.data = tensor
    keras_internals.set_raw_value(variable, parameter)


def _why_in_python(plan: ModelPlan) -> str | None:
    if plan.config.jit_compile is False:
        return "jit_compile is off"
    if not feeds.has_fixed_shapes(plan.signature):
        return "the shape of its examples varies"
    return "they run on an accelerator" if plan.step.tracer.device.type != "cpu" else plan.step.why_in_python


class CompactLoop(PlainLoop):
    """The `Loop` of a step that could be recorded."""

    _step: TorchCompactStep

    def __init__(self, plan: ModelPlan, metrics: MetricState) -> None:
        super().__init__(plan, metrics, TorchCompactStep(plan))

    def describe(self) -> str:
        if why := self._step.why_in_python:
            return f"Clients run the step in Python, since {why}."
        return "Clients replay the recorded ops of the step."

    def start_round(self, task: Task, batch_size: int, metric_start: Sequence[Any]) -> None:
        super().start_round(task, batch_size, metric_start)
        self._step.full_size = batch_size
        self._is_small = _largest_tensor(self._plan, batch_size) < _WORTH_THREADS

    def run(
        self,
        batches: PackedBatches,
        tables: Mapping[Table, CompactTable],
        states: Mapping[Key, np.ndarray],
        replica: int,
    ) -> LoopResults:
        each = []
        for number, client in enumerate(batches.group):
            own = {table: _of_client(compact, number, table.has_proxy_row) for table, compact in tables.items()}
            pieces = functools.partial(iter, [PackedPiece(batches.of_client(number), own)])
            own_states = {key: values[number : number + 1] for key, values in states.items()}
            each.append(self.run_pieces(client.seed, pieces, own_states, replica))
        return LoopResults.join(each)

    def run_pieces(self, seed: int, pieces: Pieces, states: Mapping[Key, np.ndarray], replica: int) -> LoopResults:
        self._step.tables = tables = next(pieces()).tables if self._plan.sparse_tables() else {}
        with _one_thread() if self._is_small else contextlib.nullcontext():
            results = super().run_pieces(seed, pieces, states, replica)
        by_rows = {i for compact in tables.values() for i in compact.values}
        results.changes.update({i: results.changes[i][0] for i in by_rows.intersection(results.changes)})
        return results


def _largest_tensor(plan: ModelPlan, batch_size: int) -> int:
    """Estimates how many numbers the largest tensor of a step has, apart from sparse tables."""
    graph = plan.analysis.graph  # type: ignore[union-attr]
    compact, recorded = {v for t in plan.sparse_tables() for v in t.space.members}, next(iter(graph.batch)).shape[0]
    shapes = {value.shape for op in graph.ops for value in op.outputs if value.users and value not in compact}
    return max((math.prod(s) * (batch_size if recorded in s else recorded) // recorded for s in shapes), default=0)


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _of_client(compact: CompactTable, number: int, has_proxy_row: bool) -> CompactTable:
    """Returns one client's slice of a table, with the row ids. The step finds the positions of its ids by itself."""
    start, end = compact.starts[number : number + 2]
    rows = compact.rows[start - number * has_proxy_row : end - (number + 1) * has_proxy_row]
    return CompactTable(np.array([0, end - start]), [], {i: v[start:end] for i, v in compact.values.items()}, rows)
