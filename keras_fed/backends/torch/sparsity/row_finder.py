"""Runs the part of a step that computes ids, ahead of training."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from keras_fed import keras_internals
from keras_fed.backends.common.batches import check_range
from keras_fed.backends.common.flow import rows
from keras_fed.backends.common.flow.graph import FlowGraph, Role, Value, run_ops
from keras_fed.backends.common.loops import randomness
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.common.row_finder import EXACT_UP_TO, FoundIds, RowFinder
from keras_fed.backends.common.sparsity import Table
from keras_fed.backends.torch import variables
from keras_fed.backends.torch.loops.plain_step import seeded
from keras_fed.backends.torch.tracing import feeds
from keras_fed.backends.torch.tracing.trace import RandomState, StepRecorder
from keras_fed.data.batches.packed_batches import PackedBatches
from keras_fed.data.columns import PackedTensor

_KEPT_SHAPES = 4096
Key = tuple[Table, str]  # a table, and "int64" for its ids or the type of floats that become ids
Found = list[tuple[Key, torch.Tensor]]


class RecordedRowFinder(RowFinder):
    """The `RowFinder` of PyTorch. It records the step up to its last lookup, once for each shape of batch.

    Where ids are drawn, or Python has read numbers by then, it records each batch.
    """

    def __init__(self, plan: ModelPlan, columns: Sequence[str]) -> None:
        super().__init__(plan, columns)
        graph: FlowGraph = plan.analysis.graph  # type: ignore[union-attr]
        self._tracer: StepRecorder = plan.step.tracer
        self._weights = [weight.variable for weight in plan.weights]
        self.lookups = {table: [(table, "int64")] for table in self.tables}
        self.floats = list(dict.fromkeys(key for key, _ in self._wanted(graph) if key[1] != "int64"))
        self._draws = any(table.drawn for table in self.tables)
        ours = {op for table in self.tables for op in table.space.lookups}
        places = [i for i, op in enumerate((op for op in graph.ops if op.role is Role.LOOKUP), 1) if op in ours]
        # The generators must go on as they do in whole steps.
        self._last_lookup = max(places, default=None) if plan.step.counts_lookups and not self._draws else None
        self._by_shape: dict[Any, Callable[[Sequence[np.ndarray]], Found]] = {}
        self._random: dict[int, RandomState | None] = {}  # by replica, after its last batch

    def _columns_behind(self, key: Key) -> list[str]:
        return key[0].id_columns

    def _wanted(self, graph: FlowGraph) -> list[tuple[Key, Value]]:
        wanted = []
        for table in self.tables:
            ids = rows.follow(graph, table.weights[0], self._weights).ids()
            casts = [op.inputs[0] for op in graph.needed(ids) if op.role is Role.CAST and not op.outputs[0].is_float]
            wanted += [((table, "int64"), value) for value in ids]
            wanted += [((table, value.dtype), value) for value in casts if value.dtype in EXACT_UP_TO]
        return wanted

    def _ids(self, batches: PackedBatches, replica: int) -> FoundIds:
        check_range(batches, self._plan.signature, self._columns)
        keys = [*((table, "int64") for table in self.tables), *self.floats]
        parts = {key: [np.zeros(0, key[1])] for key in keys}
        sizes = {key: np.zeros((len(batches.sizes), 1), np.int64) for key in keys}
        starts = batches.client_starts()
        for client, first, end in zip(batches.group, starts, starts[1:], strict=False):
            if self._draws and not batches.first_step:
                states = randomness.first_states(self._tracer.seed_states, np.array([client.seed >> 1]))
                with seeded(client.seed):
                    self._random[replica] = self._tracer.generator.get_rng_state(), [state[0] for state in states]
            for number in range(first, end):
                for key, tensor in self._of_batch(batches.arrays(number), replica):
                    if key in parts:
                        parts[key].append(variables.view(tensor).reshape(-1))
                        sizes[key][number] += tensor.numel()
        return FoundIds({key: PackedTensor(np.concatenate(parts[key]), sizes[key]) for key in keys}, batches.parts)

    def _of_batch(self, arrays: Sequence[np.ndarray], replica: int) -> Found:
        shapes = tuple(array.shape for array in arrays)
        if shapes in self._by_shape:
            return self._by_shape[shapes](arrays)
        recording = self._tracer.record(arrays, self._last_lookup, self._random.get(replica))
        self._random[replica], graph = recording.random_state, recording.graph
        wanted = self._wanted(graph)
        keys, values = [key for key, _ in wanted], [value for _, value in wanted]
        ops, columns = graph.needed(values), graph.columns(values)
        kinds = {self._plan.signature.specs[name].kind for name in columns}
        last = max((i for i, op in enumerate(graph.ops) if op.role is Role.LOOKUP), default=0)
        has_read = self._plan.step.may_branch or not set(recording.recorder.reads).isdisjoint(graph.ops[:last])
        # An error is left to the client's own step, which will meet it too.
        if self._draws or has_read or recording.error or "sparse" in kinds:
            with torch.no_grad():
                return list(zip(keys, graph.evaluate(values, recording.given), strict=True))
        held = {value: keras_internals.raw_value(v).detach for value, v in graph.variables.items()}
        held = {value: read for value, read in held.items() if value in values or any(value in op.inputs for op in ops)}
        inputs = [value for value, name in graph.batch.items() if name in columns]
        feed = feeds.feeder(self._plan.signature, graph, inputs, self._tracer.device)

        def run(arrays: Sequence[np.ndarray]) -> Found:
            given = dict(zip(inputs, feed(arrays), strict=True)) | {v: read() for v, read in held.items()}
            return list(zip(keys, run_ops(ops, values, given), strict=True))

        if len(self._by_shape) >= _KEPT_SHAPES:
            del self._by_shape[next(iter(self._by_shape))]
        self._by_shape[shapes] = run
        return run(arrays)
