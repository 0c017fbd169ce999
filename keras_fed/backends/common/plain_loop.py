"""Runs clients as `model.fit` would: the model's own step on its own variables, one batch per call."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_fed import backends
from keras_fed.backends.common.loops.plain_step import PlainStep
from keras_fed.backends.common.metrics import MetricState, as_array
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.common.sparsity import Table
from keras_fed.backends.contract import CompactTable, Loop, LoopResults, PackedPiece, Pieces, difference
from keras_fed.core.task import Task
from keras_fed.core.update import Key
from keras_fed.data.batches.packed_batches import PackedBatches


class PlainLoop(Loop):
    """The `Loop` that calls the model's step batch by batch."""

    threads = is_fast = False

    def __init__(self, plan: ModelPlan, metrics: MetricState, step: PlainStep) -> None:
        self._plan, self.metrics, self._step = plan, metrics, step
        self.columns = list(plan.signature.specs)
        step.use_algorithm(plan)

    def describe(self) -> str:
        return f"Clients run on the plain, dense path: {self._plan.why_plain}."

    def start_round(self, task: Task, batch_size: int, metric_start: Sequence[Any]) -> None:
        self._round, self._metric_start = task.round, metric_start
        down, tensor = self._plan.payloads_by("down"), backends.active().variables.tensor
        self._down = {key: tensor(np.array(task.payloads.get(key, spec.zeros()))) for key, spec in down.items()}

    def run(
        self,
        batches: PackedBatches,
        tables: Mapping[Table, CompactTable],
        states: Mapping[Key, np.ndarray],
        replica: int,
    ) -> LoopResults:
        each = []
        for number in range(len(batches.group)):
            pieces = functools.partial(iter, [PackedPiece(batches.of_client(number), {})])
            own = {key: values[number : number + 1] for key, values in states.items()}
            each.append(self.run_pieces(batches.group[number].seed, pieces, own, replica))
        return LoopResults.join(each)

    def run_pieces(self, seed: int, pieces: Pieces, states: Mapping[Key, np.ndarray], replica: int) -> LoopResults:
        """Runs one client, again and again from a lower loss scale if it skips too many steps."""
        step, weights, loss_scale = self._step, self._plan.weights, None
        local = {key: values[0] for key, values in states.items() if isinstance(key, int)}
        tensor = backends.active().variables.tensor
        kept = {key: tensor(np.array(values[0])) for key, values in states.items() if not isinstance(key, int)}
        while True:
            with step.client(self._round, seed, [(weights[i].variable, value) for i, value in local.items()]):
                step.start(self._down | kept, loss_scale)
                sums = self._epochs(pieces)
                if (loss_scale := step.finish()) is None:
                    return self._results(local, sums)

    def _epochs(self, pieces: Pieces) -> list[np.ndarray]:
        """Takes a client's steps. Returns the last epoch's sums of the plain numbers, weighted by batch size."""
        for batches, _, continues, _ in pieces():
            for first, end in itertools.pairwise(batches.epoch_starts):
                if first or not continues:
                    for variable, value in zip(self.metrics.variables, self._metric_start, strict=True):
                        variable.assign(value)
                    sums = [np.zeros(shape) for shape in self.metrics.plain_shapes.values()]
                for number in range(first, end):
                    logs = self._step(batches, number)
                    for total, name in zip(sums, self.metrics.plain_shapes, strict=True):
                        total += as_array(logs[name]).astype(np.float64) * batches.sizes[number]
        return sums

    def _results(self, local: Mapping[int, np.ndarray], sums: list[np.ndarray]) -> LoopResults:
        """Reads a client's results from the model, while that still holds the client's values."""
        ended, payloads = self._step.algorithm_results()
        changes = {i: as_array(change) for i, change in ended.items()}
        for i, weight in enumerate(self._plan.weights):
            if weight.changes and i not in changes:
                after = np.array(backends.active().variables.read(weight.variable))
                before = local[i] if i in local else self._step.saved(weight.variable)
                changes[i] = np.where(after == before, 0, difference(after, before))  # a mask may be -inf
        return LoopResults(
            {i: changes[i][None] for i in sorted(changes)},
            self.metrics.vector(self._metric_start, sums)[None],
            {key: as_array(value)[None] for key, value in payloads.items()},
        )
