"""Hands the clients of a call to a TFF computation, and takes their results from it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_fed.backends.common.plan import ModelPlan, Table
from keras_fed.backends.contract import CompactTable, LoopResults
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.tensorflow.loops.compiled_loop import CompiledLoop
from keras_fed.core.task import Task
from keras_fed.core.update import Key
from keras_fed.data.batches.batching import PackedBatches
from keras_fed.engines.tff.computation import RoundComputation
from keras_fed.plumbing import parallel
from keras_fed.tff import _internals as tff_backend


class TFFLoop:
    """The `Loop` that runs a compiled loop's function inside TFF. `averaged` is as for `RoundComputation`."""

    threads = is_fast = False

    def __init__(self, plan: ModelPlan, inner: CompiledLoop, averaged: Mapping[int, str]) -> None:
        self._plan, self._inner, self._averaged = plan, inner.portable(), averaged
        self.columns, self.describe = inner.columns, self._inner.describe
        self._rounds: dict[Any, RoundComputation] = {}

    def start_round(self, task: Task, batch_size: int, metric_start: Sequence[Any]) -> None:
        self._inner.start_round(task, batch_size, metric_start)
        function = self._inner.function(use_xla=False)
        if function not in self._rounds:
            self._rounds[function] = RoundComputation(self._plan, self._inner, function, self._averaged)
        self._round = self._rounds[function]

    def run(
        self,
        batches: PackedBatches,
        tables: Mapping[Table, CompactTable],
        states: Mapping[Key, np.ndarray],
        replica: int,
    ) -> LoopResults:
        ids = {table: _ids(table, compact) for table, compact in tables.items()}
        clients = []
        for number, client_batches in enumerate(batches.group):
            span = batches.client_starts()[number : number + 2]
            mine = {table: compact.of_client(number, *span) for table, compact in tables.items()}
            given = self._inner.arguments(batches.of_client(number), mine, {}, use_xla=False)
            asked = [ids[table][slice(*compact.starts[number : number + 2])] for table, compact in tables.items()]
            data = [*given.batches, given.bounds, given.seeds, *given.spans]
            clients.append((number, float(client_batches.size), list(map(tf_internals.view, data)), asked))
        shared = list(map(tf_internals.view, [*given.start, *given.metric_start, *self._round.captured()]))
        held = [_distinct(ids[table], compact) for table, compact in tables.items()]
        try:
            joined, sums = tff_backend.local_context(parallel.cores()).invoke(
                self._round.computation, self._round.pack(shared, held, clients)
            )
        except Exception as error:
            if not hasattr(error, "details"):
                raise
            raise ValueError(error.details()) from None  # what TensorFlow said inside the executor
        return self._round.results(list(joined), list(sums))


def _ids(table: Table, compact: CompactTable) -> np.ndarray:
    """Each client's proxy row, if there are any, counts as a row beyond the table."""
    if not table.has_proxy_row:
        return compact.rows
    clients = np.arange(len(compact.starts) - 1)
    return np.insert(compact.rows, compact.starts[1:] - clients - 1, table.rows + clients)


def _distinct(ids: np.ndarray, compact: CompactTable) -> list[np.ndarray]:
    """A table as the executor gets it: the rows that the cohort reads, so that its size costs nothing."""
    rows, first = np.unique(ids, return_index=True)
    return [rows, *(values[first] for values in compact.values.values())]
