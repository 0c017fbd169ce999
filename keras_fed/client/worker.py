"""The exchange of a client, for several at a time: ids out, rows in, update out."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from keras_fed import compat
from keras_fed.analysis.plan import Plan
from keras_fed.analysis.tables import Table
from keras_fed.client import shrinkage
from keras_fed.client.loop import CompactTable, Loop
from keras_fed.client.reads import Reads, RowFinder
from keras_fed.client.updates import RowChanges, Updates
from keras_fed.data.batching import Batches, Schedule
from keras_fed.errors import ModelError


class RowSource(Protocol):
    """Where a client gets the rows of the global tables."""

    def rows(self, variable: Any, rows: np.ndarray) -> np.ndarray: ...

    def squared_norm(self, variable: Any) -> float: ...


class Worker:
    """Runs clients under one plan, for training or for evaluation."""

    def __init__(self, plan: Plan, loop: Loop) -> None:
        self.plan, self.loop = plan, loop
        self._finder = RowFinder(plan, loop.columns) if plan.step else None
        self.metrics_checked = False
        dense = [weight for weight in plan.weights if not weight.sparse]
        self.dense_bytes = sum(weight.bytes for weight in dense if weight.changes)
        self._row_bytes: dict[str, int] = {}  # that an id in a column fetches
        for weight in plan.weights:
            for name in plan.id_columns(weight.table) if weight.sparse and weight.table else ():
                self._row_bytes[name] = self._row_bytes.get(name, 0) + weight.bytes // weight.shape[0]
        self.frozen_bytes = sum(weight.bytes for weight in dense if not weight.changes)

    def memory(self, schedule: Schedule) -> int:
        """About how many bytes a client takes in a call, if each value of its inputs is the id of another row."""
        held = self.dense_bytes
        for run in schedule.epochs[-1]:
            for name, column in run.examples.columns.items():
                held += column.values.size * (
                    column.values.itemsize * len(schedule.epochs) + self._row_bytes.get(name, 0)
                )
        return held

    def start_round(self, round_index: int, batch_size: int) -> None:
        self.loop.start_round(round_index, batch_size, self.loop.metrics.initial)

    def check_metrics(self, schedule: Schedule, batch_size: int, source: RowSource) -> None:
        def probe(start: Sequence[tf.Tensor]) -> np.ndarray:
            self.loop.start_round(0, batch_size, start)
            return self.run([schedule.first_batch()], source).metrics[0]

        self.loop.metrics.check_adds_up(probe)
        self.metrics_checked = True

    def run(
        self, schedules: Sequence[Schedule], source: RowSource, by_readers: Collection[int] = (), lane: int = 0
    ) -> Updates:
        """`by_readers` are the weights whose rule needs to know who read which row."""
        plan = self.plan
        batches = Batches.pack(schedules, plan.signature, self.loop.columns)
        reads = self._finder.find(batches, mark_padding=bool(by_readers)) if self._finder else {}
        tables = {table: self._fetch(table, reads[table], source) for table in plan.sparse_tables()}
        results = self.loop.run(batches, tables, lane)

        dense, rows = {}, {}
        for i, change in results.changes.items():
            weight = plan.weights[i]
            if weight.table is None or not (weight.sparse or i in by_readers):
                dense[i] = change
                continue
            read = reads[weight.table]
            if not weight.sparse:
                rows[i] = self._rows_of_whole_table(i, change, read)
            elif weight.table.has_proxy_row:
                before = tables[weight.table].values[i]
                rows[i] = shrinkage.without_proxy_rows(before, change, read, weight.shrinks)
            else:
                rows[i] = RowChanges(read.rows, change, read.starts, read.real)
        clients, examples = [s.client for s in schedules], np.array([s.size for s in schedules])
        return Updates(clients, examples, dense, rows, results.metrics, *self._traffic(reads, len(schedules)))

    def reads(self, schedules: Sequence[Schedule]) -> dict[Table, np.ndarray]:
        """For each table whose ids are known, each row once for every client that reads it."""
        batches = Batches.pack(schedules, self.plan.signature, self.loop.columns)
        found = self._finder.find(batches, mark_padding=True) if self._finder else {}
        return {table: own.rows if own.real is None else own.rows[own.real] for table, own in found.items()}

    def _fetch(self, table: Table, reads: Reads, source: RowSource) -> CompactTable:
        variables = {i: self.plan.weights[i].variable for i in self.plan.positions(table)}
        values = {i: source.rows(variable, reads.rows) for i, variable in variables.items()}
        if not table.has_proxy_row:
            return CompactTable(reads.starts, reads.local, values)
        for i, variable in variables.items():
            norm = source.squared_norm(variable) if id(variable) in table.needs_norm else 0.0
            values[i] = shrinkage.with_proxy_rows(values[i], reads, norm)
        return CompactTable(reads.starts + np.arange(len(reads.starts)), reads.local, values)

    def _rows_of_whole_table(self, position: int, changes: np.ndarray, reads: Reads) -> RowChanges:
        weight = self.plan.weights[position]
        before = compat.view(tf.convert_to_tensor(compat.tf_variable(weight.variable)))
        found = shrinkage.from_whole_table(before, changes, reads, weight.shrinks)
        if found is None:
            raise ModelError(
                f"The rule for {weight.path!r} goes by the readers of each row, but training also moves rows that a "
                f'client does not read, in a way that cannot be told apart: {weight.why_dense}. Or use "mean" for it.'
            )
        return found

    def _traffic(self, reads: dict[Table, Reads], count: int) -> tuple[np.ndarray, np.ndarray]:
        down, up = np.full((2, count), self.dense_bytes)
        for table in self.plan.sparse_tables():
            rows = np.diff(reads[table].starts)
            up += rows * (4 if table.rows < 2**31 else 8)
            for weight in map(self.plan.weights.__getitem__, self.plan.positions(table)):
                down += rows * (weight.bytes // table.rows)
                up += rows * (weight.bytes // table.rows) * weight.changes
        return down, up
