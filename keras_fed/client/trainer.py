"""The exchange of a client, for several at a time: ids out, rows in, update out."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from keras_fed import _backend
from keras_fed.client import clipping, shrinkage
from keras_fed.client.local_weights import LocalWeights
from keras_fed.client.own import Own
from keras_fed.client.updates import RowChanges, Updates
from keras_fed.compiler.analysis import Plan, Weight
from keras_fed.compiler.loop import CompactTable, Loop
from keras_fed.compiler.row_finder import Reads, RowFinder
from keras_fed.compiler.table_analysis import Table
from keras_fed.data.batching import ClientBatches, PackedBatches
from keras_fed.errors import ModelError


class RowSource(Protocol):
    """Where a client gets the rows of the global tables."""

    def rows(self, variable: Any, rows: np.ndarray) -> np.ndarray: ...

    def squared_norm(self, variable: Any) -> float: ...


@dataclasses.dataclass(frozen=True)
class Demands:
    """What the rules ask of clients. Weights go by their position."""

    by_readers: Collection[int] = ()  # their rule needs to know who read which row
    clips: Sequence[tuple[Sequence[int], float]] = ()  # weights whose joint update is bounded, and the bound


class TableReading(NamedTuple):
    positions: list[int]  # of its weights
    size: int  # its number of rows
    rows: np.ndarray
    readers: np.ndarray  # for each entry of `rows`, the number of the client


class Reading(NamedTuple):
    """The rows that the real examples of several clients read."""

    examples: np.ndarray
    tables: list[TableReading]


class ClientTrainer:
    """Runs clients under one plan, for training or for evaluation."""

    def __init__(self, plan: Plan, loop: Loop) -> None:
        self.plan, self.loop = plan, loop
        self._finder = RowFinder(plan, loop.columns) if plan.step else None
        self.metrics_checked = False
        dense = [weight for weight in plan.weights if not weight.sparse]
        self.dense_bytes = sum(weight.bytes for weight in dense if weight.changes or weight.local)
        self._travelling_bytes = sum(weight.bytes for weight in dense if weight.returns)
        self._row_bytes: dict[str, int] = {}  # that an id in a column fetches
        for weight in plan.weights:
            for name in plan.id_columns(weight.table) if weight.sparse and weight.table else ():
                self._row_bytes[name] = self._row_bytes.get(name, 0) + weight.bytes // weight.shape[0]
        self.frozen_bytes = sum(weight.bytes for weight in dense if not weight.changes and not weight.local)

    def memory(self, client_batches: ClientBatches) -> int:
        """About how many bytes a client takes in a call, if each value of its inputs is the id of another row."""
        held = self.dense_bytes
        for run in client_batches.epochs[-1]:
            for name, column in run.examples.columns.items():
                held += column.values.size * (
                    column.values.itemsize * len(client_batches.epochs) + self._row_bytes.get(name, 0)
                )
        return held

    def start_round(self, round_index: int, batch_size: int) -> None:
        self.loop.start_round(round_index, batch_size, self.loop.metrics.initial)

    def check_metrics(self, client_batches: ClientBatches, batch_size: int, source: RowSource) -> None:
        def probe(start: Sequence[tf.Tensor]) -> np.ndarray:
            self.loop.start_round(0, batch_size, start)
            return self.run([client_batches.first_batch()], source, Demands(), [{}]).metrics[0]

        self.loop.metrics.check_adds_up(probe)
        self.metrics_checked = True

    def run(
        self, group: Sequence[ClientBatches], source: RowSource, demands: Demands, own: Sequence[Own], replica: int = 0
    ) -> Updates:
        """`own` has each client's local weights."""
        plan, local = self.plan, LocalWeights(own)
        batches = PackedBatches.pack(group, plan.signature, self.loop.columns)
        reads = self._finder.find(batches, mark_padding=bool(demands.by_readers)) if self._finder else {}
        tables = {table: self._fetch(table, reads[table], source, local) for table in plan.sparse_tables()}
        whole = {i: local.whole(w.variable) for i, w in enumerate(plan.weights) if w.local and not w.sparse}
        results = self.loop.run(batches, tables, whole, replica)

        dense, rows, kept = {}, {}, [dict(before) for before in own]
        for i, change in results.changes.items():
            weight, after = plan.weights[i], []
            if weight.table is not None and weight.sparse:
                before, read = tables[weight.table].values[i], reads[weight.table]
                rows[i] = _row_changes(weight, change, before, read)
                if weight.local:
                    before = np.delete(before, shrinkage.proxy_rows(read), 0) if weight.table.has_proxy_row else before
                    after = local.after_rows(weight.variable, before, rows.pop(i))
            elif weight.local:
                after = local.after_whole(whole[i], change)
            elif weight.table is not None and i in demands.by_readers:
                rows[i] = self._rows_of_whole_table(i, change, reads[weight.table])
            else:
                dense[i] = change
            for weights, value in zip(kept, after, strict=False):
                weights[id(weight.variable)] = value
        clients, examples = [s.client for s in group], np.array([s.size for s in group])
        traffic = self.traffic({table: np.diff(reads[table].starts) for table in tables}, len(own), demands)
        return self.clipped(Updates(clients, examples, dense, rows, results.metrics, *traffic, kept), demands, source)

    def clipped(self, updates: Updates, demands: Demands, source: RowSource) -> Updates:
        weights = self.plan.weights
        for positions, norm in demands.clips:
            updates = clipping.clipped(
                updates,
                positions,
                norm,
                lambda i, at: source.rows(weights[i].variable, at),
                lambda i: source.squared_norm(weights[i].variable),
            )
        return updates

    def reading(self, group: Sequence[ClientBatches]) -> Reading:
        """Of each table whose ids are known."""
        batches, tables = PackedBatches.pack(group, self.plan.signature, self.loop.columns), []
        for table, own in (self._finder.find(batches, mark_padding=True) if self._finder else {}).items():
            real: Any = slice(None) if own.real is None else own.real
            tables.append(TableReading(self.plan.positions(table), table.rows, own.rows[real], own.owners()[real]))
        return Reading(np.array([client_batches.size for client_batches in group]), tables)

    def _fetch(self, table: Table, reads: Reads, source: RowSource, local: LocalWeights) -> CompactTable:
        values = {}
        for i in self.plan.positions(table):
            weight, variable = self.plan.weights[i], self.plan.weights[i].variable
            values[i] = source.rows(variable, reads.rows)
            if weight.local:
                local.overlay(variable, reads, values[i])
            if table.has_proxy_row:
                norm: Any = source.squared_norm(variable) if id(variable) in table.needs_norm else 0.0
                if weight.local and id(variable) in table.needs_norm:
                    norm = local.squared_norms(variable, norm, functools.partial(source.rows, variable))
                values[i] = shrinkage.with_proxy_rows(values[i], reads, norm)
        return CompactTable(
            reads.starts + np.arange(len(reads.starts)) * table.has_proxy_row, reads.local, values, reads.rows
        )

    def _rows_of_whole_table(self, position: int, changes: np.ndarray, reads: Reads) -> RowChanges:
        weight = self.plan.weights[position]
        before = _backend.view(_backend.read(weight.variable))
        found = shrinkage.from_whole_table(before, changes, reads, weight.shrinks)
        if found is None:
            raise ModelError(
                f"The rule for {weight.path!r} goes by the readers of each row, but training also moves rows that a "
                f'client does not read, in a way that cannot be told apart: {weight.why_dense}. Or use "mean" for it.'
            )
        return found

    def traffic(
        self, read: Mapping[Table, np.ndarray], count: int, demands: Demands, may_send_whole: bool = True
    ) -> tuple[np.ndarray, np.ndarray, dict[int, np.ndarray]]:
        """As in `Updates`, from the number of rows that each of `count` clients reads of each table."""
        down, up = np.full((2, count), self._travelling_bytes)
        sent_whole = {}
        for table in self.plan.sparse_tables():
            weights = {i: self.plan.weights[i] for i in self.plan.positions(table) if not self.plan.weights[i].local}
            row_down = sum(weight.bytes for weight in weights.values()) // table.rows
            row_up = sum(weight.bytes for weight in weights.values() if weight.changes) // table.rows
            rows, id_bytes = read[table], (4 if table.rows < 2**31 else 8) * bool(weights)
            whole = rows * (id_bytes + row_down + row_up) > table.rows * (row_down + row_up)
            whole &= weights.keys().isdisjoint(demands.by_readers)  # those rules need the ids in any case
            whole &= may_send_whole
            down += np.where(whole, table.rows, rows) * row_down
            up += np.where(whole, table.rows * row_up, rows * (row_up + id_bytes))
            sent_whole.update(dict.fromkeys(weights, whole))
        return down, up, sent_whole


def _row_changes(weight: Weight, change: np.ndarray, before: np.ndarray, reads: Reads) -> RowChanges:
    if weight.table is None or not weight.table.has_proxy_row:
        return RowChanges(reads.rows, change, reads.starts, reads.real)
    return shrinkage.without_proxy_rows(before, change, reads, weight.shrinks)
