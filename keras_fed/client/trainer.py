"""Runs several clients at a time: finds their ids, fetches those rows, takes the steps and returns the updates."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from keras_fed import backends
from keras_fed.algorithms import means
from keras_fed.backends.common import diagnostics
from keras_fed.backends.common.device import sums
from keras_fed.backends.common.device.example_cache import ExampleCache
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.common.row_finder import TableReads
from keras_fed.backends.common.sparsity import Table
from keras_fed.backends.contract import CompactTable, Loop, Program
from keras_fed.client import shrinkage, traffic, validation
from keras_fed.client.in_pieces import InPieces
from keras_fed.client.local_weights import LocalWeights
from keras_fed.client.results import ClientResults, Failure
from keras_fed.client.state import NO_STATE, ClientState
from keras_fed.client.transforms import TransformChain
from keras_fed.core.task import Task
from keras_fed.core.update import SHRINK, Key, RowBatch, UpdateBatch
from keras_fed.data.batches.client_batches import ClientBatches, estimated, full_size
from keras_fed.data.batches.packed_batches import PackedBatches
from keras_fed.errors import ModelError
from keras_fed.plumbing import aligned

ReadWeight = Callable[[Any], np.ndarray]  # gives the global value of a whole weight


class RowSource(Protocol):
    """Gives a client the rows of the global tables."""

    def rows(self, variable: Any, rows: np.ndarray) -> np.ndarray: ...

    def squared_norm(self, variable: Any) -> float: ...


@dataclasses.dataclass(frozen=True)
class TablesByPosition:
    """Presents a `RowSource` as `GlobalTables`, in which a weight goes by its position in one plan."""

    plan: ModelPlan
    source: RowSource

    def rows(self, position: int, rows: np.ndarray) -> np.ndarray:
        return self.source.rows(self.plan.weights[position].variable, rows)

    def squared_norm(self, position: int) -> float:
        return self.source.squared_norm(self.plan.weights[position].variable)


class TableReading(NamedTuple):
    """Which of several clients read which rows of one table."""

    positions: list[int]  # of its weights
    size: int  # its number of rows
    rows: np.ndarray
    readers: np.ndarray  # for each entry of `rows`, the number of the client


class Reading(NamedTuple):
    """The rows that the real examples of several clients read."""

    examples: np.ndarray
    tables: list[TableReading]
    clients: Sequence[Any] = ()  # their ids, where they are simulated


def returned_by_rows(plan: ModelPlan, task: Task, for_aggregator: Collection[int]) -> set[int]:
    """Returns the positions of the tables whose changes come back by rows, even if they were sent whole.

    Transforms get a table by rows whenever it could be sparse, so that how it travels cannot change the result.
    """
    could = (table for table in plan.tables if table.could_be_sparse and task.transforms)
    return {*for_aggregator, *(i for table in could for i in plan.positions(table))}


class ClientTrainer:
    """Runs clients under one program, for training or for evaluation.

    Attributes:
        weighting: If the loop adds up the dense changes, how it weights the clients.
    """

    def __init__(self, program: Program, read: ReadWeight, examples: ExampleCache) -> None:
        self.program, self.plan, self._read, self._examples = program, program.plan, read, examples
        self.weighting: str | None = None
        self.loop: Loop = program.loop
        self._finder = program.finder
        self._pieces = InPieces(program)
        self._metrics_checked = False
        dense = sum(
            weight.bytes for weight in self.plan.weights if not weight.sparse and (weight.changes or weight.local)
        )
        self.dense_bytes = dense + self.plan.payload_bytes("up") + 2 * self.plan.payload_bytes("client")
        self._row_bytes: dict[str, int] = {}  # that an id in a column fetches
        for weight in self.plan.weights:
            for name in weight.table.id_columns if weight.sparse and weight.table else ():
                self._row_bytes[name] = self._row_bytes.get(name, 0) + weight.bytes // weight.shape[0]

    def memory(self, group: Sequence[ClientBatches]) -> int:
        """Estimates the bytes that the clients take in one call, assuming that each of their ids reads another row."""

        def of_client(client_batches: ClientBatches) -> int:
            held = {id(run.examples): run.examples for run in client_batches.epochs[-1]}.values()
            rows = sum(c.values.size * self._row_bytes.get(name, 0) for e in held for name, c in e.columns.items())
            return rows + client_batches.packed_bytes()

        summed = sum(self.plan.weights[i].bytes for i in sums.positions(self.plan)) if self.weighting else 0
        return (self.dense_bytes - summed) * len(group) + estimated(group, of_client)

    def suited_to(self, task: Task, group: Sequence[ClientBatches], weighting: str | None = None) -> ClientTrainer:
        """Returns a trainer whose loop is the quickest for these clients.

        Args:
            weighting: Give it if only the weighted sum is needed of the changes at `sums.positions`.
        """
        chosen = copy.copy(self)
        if not self._runs_in_pieces(group):
            chosen.loop = self.loop.suited_to(group, full_size(group, task.batching))
            chosen.weighting = weighting if chosen.loop.can_sum else None
        self.program.last_loop = chosen.loop
        return chosen

    def _runs_in_pieces(self, group: Sequence[ClientBatches]) -> bool:
        """Whether these clients' work is split over several calls. A loop that an engine put in never does that."""
        return self.loop is self.program.loop and self._pieces.suits(group)

    def start_round(self, task: Task, group: Sequence[ClientBatches]) -> None:
        self.loop.start_round(task, full_size(group, task.batching), self.program.metrics.initial)

    def check_metrics(self, task: Task, group: Sequence[ClientBatches], source: RowSource) -> None:
        """Refuses a custom metric whose state does not add up over clients. Only the first call checks."""

        def probe(client_batches: ClientBatches, start: Sequence[Any]) -> np.ndarray:
            self.loop.start_round(dataclasses.replace(task, round=0), full_size(group, task.batching), start)
            return self._checked([client_batches.first_batch()], source, [NO_STATE], (), 0)[0].metrics[0]

        try:
            if not self._metrics_checked:
                diagnostics.on_any(
                    group, lambda client: self.program.metrics.check_adds_up(functools.partial(probe, client))
                )
            self._metrics_checked = True
        except diagnostics.AllFailed:  # the round itself will report them
            pass

    def run(
        self,
        task: Task,
        group: Sequence[ClientBatches],
        source: RowSource,
        states: Sequence[ClientState],
        needs_rows: Collection[int],
        replica: int,
    ) -> tuple[ClientResults, list[Failure]]:
        """Runs the clients. Returns the results of those that count, and the failures of the others.

        Args:
            needs_rows: The tables that the aggregator needs by rows, with their readers.
            replica: Calls that run at once each need a number of their own.
        """
        as_rows, failures = returned_by_rows(self.plan, task, needs_rows), list[Failure]()
        results, reads, faulty = self._checked(group, source, states, as_rows, replica)
        if task.batching.steps:
            factors = np.array([client_batches.size / client_batches.seen() for client_batches in group])
            results = dataclasses.replace(results, metrics=self.program.metrics.rescaled(results.metrics, factors))
        results, kept = _screened(results, faulty, group, failures)
        if (task.transforms or task.site_transforms) and kept:
            results = dataclasses.replace(results, states=results.states or [states[number] for number in kept])
            expected = validation.expected_update(self.plan, as_rows)
            chain = TransformChain(self.plan, task, expected, TablesByPosition(self.plan, source))
            results = chain.apply(results, [self._asked_for(reads, number) for number in kept])
            faulty = validation.faults(results, self.program)
            results, _ = _screened(results, faulty, [group[number] for number in kept], failures)
        return results, failures

    def reads(self, group: Sequence[ClientBatches], replica: int = 0) -> dict[Table, TableReads]:
        """Returns the rows that the clients read of each table whose ids are known, with those of padding marked."""
        if self._finder is None:
            return {}
        if self._pieces.suits(group):
            return self._pieces.find(group, True, replica)
        return self._finder.find(PackedBatches.pack(group, self.plan.signature, self.loop.columns), True, replica)

    def reading(self, group: Sequence[ClientBatches]) -> Reading:
        """Returns the rows that the clients' real examples read, of each table whose ids are known."""
        tables = []
        for table, reads in self.reads(group).items():
            real: Any = slice(None) if reads.real is None else reads.real
            tables.append(TableReading(self.plan.positions(table), table.rows, reads.rows[real], reads.owners()[real]))
        return Reading(np.array([batches.size for batches in group]), tables, [batches.client for batches in group])

    def _checked(self, *call: Any) -> tuple[ClientResults, dict[Table, TableReads], Collection[int]]:
        """Calls `_train`, and also returns the numbers of the clients whose results are not finite.

        Whenever anything goes wrong on a fast path, the clients run again without it, and that decides their outcome.
        Sums count as a fast path, since no client can be taken out of them.
        """
        loop, failure = self.loop, None
        if loop.is_fast or self.weighting:
            try:
                results, reads = self._within_memory(loop, *call)
                is_finite = np.isfinite(results.metrics).all() and (results.sums is None or results.sums.is_finite())
                if is_finite and not validation.faults(results, self.program):
                    return results, reads, ()
            except loop.fast_path_errors as error:
                failure = error.with_traceback(None)  # whose frames hold on to the device's memory
            loop = loop.careful()
        results, reads = self._train(loop, None, *call)
        if failure is not None:
            self.loop.give_up(failure)
        return results, reads, validation.faults(results, self.program)

    def _within_memory(self, loop: Loop, *call: Any) -> tuple[ClientResults, dict[Table, TableReads]]:
        """Calls `_train` until it fits into the device's memory: with ever lower stacks, then without the cache."""
        while loop.budget is not None:
            limit = loop.budget.limit
            try:
                return self._train(loop, self.weighting, *call)
            except loop.fast_path_errors as error:
                if not (is_out_of_memory(error) and (loop.budget.lower(limit) or self._examples.give_up())):
                    raise
        return self._train(loop, self.weighting, *call)

    def _train(
        self,
        loop: Loop,
        weighting: str | None,
        group: Sequence[ClientBatches],
        source: RowSource,
        states: Sequence[ClientState],
        as_rows: Collection[int],
        replica: int,
    ) -> tuple[ClientResults, dict[Table, TableReads]]:
        plan, local = self.plan, LocalWeights(states)
        if self._runs_in_pieces(group):
            reads = self._pieces.find(group, bool(as_rows), replica)
            run: Any = functools.partial(self._pieces.run, loop, group, reads)
        else:
            batches, reads = self._packed(loop, group, bool(as_rows), replica)
            run = functools.partial(loop.run, batches)
            if weighting:
                factors = np.array([c.size if weighting == "examples" else 1 for c in group], np.float32)
                run = functools.partial(loop.run_summed, batches, factors=factors)
        tables = {table: self._fetch(table, reads[table], source, local) for table in plan.sparse_tables()}
        stacked = self._stacked(states, local)
        if means.EXAMPLES in stacked:
            stacked[means.EXAMPLES] = np.array([client_batches.size for client_batches in group], np.float32)
        stepped = run(tables, stacked, replica)

        changes: dict[Key, np.ndarray | RowBatch] = {}
        local_weights: dict[int, Sequence[Any]] = {}
        for i, change in stepped.changes.items():
            weight = plan.weights[i]
            if weight.table is None or not (weight.sparse or (i in as_rows and not weight.local)):
                if weight.local:
                    local_weights[i] = local.after_whole(stacked[i], change)
                else:
                    changes[i] = change
                continue
            before, read = tables[weight.table].values[i] if weight.sparse else None, reads[weight.table]
            rows, shrink = self._by_rows(i, change, before, read)
            if weight.local and before is not None:
                before = np.delete(before, shrinkage.proxy_rows(read), 0) if weight.table.has_proxy_row else before
                local_weights[i] = local.after_rows(i, before, rows, shrink)
            else:
                changes |= {i: rows} if shrink is None else {i: rows, (SHRINK, i): shrink}

        updates = UpdateBatch([c.client for c in group], np.array([c.size for c in group]), changes)
        down, up = traffic.down_and_up(plan, {table: np.diff(reads[table].starts) for table in tables}, len(group))
        payloads = {key: stepped.payloads[key] for key in plan.payloads_by("up")}
        after = self._states_after(states, local_weights, stepped.payloads)
        return ClientResults(updates, stepped.metrics, payloads, down, up, after, sums=stepped.sums), reads

    def _packed(
        self, loop: Loop, group: Sequence[ClientBatches], mark_padding: bool, replica: int
    ) -> tuple[PackedBatches, dict[Table, TableReads]]:
        """Returns the clients' batches in the form that the loop takes, and the rows that they read."""
        if loop.budget is None:
            batches = PackedBatches.pack(group, self.plan.signature, self.loop.columns)
            return batches, self._finder.find(batches, mark_padding, replica) if self._finder else {}
        batches = self._examples.pack(self.plan, group, self.loop.columns, replica)
        if not (self._finder and self._finder.has_ids):
            return batches, {}
        values = PackedBatches.pack(group, self.plan.signature, self.loop.columns) if batches.buffers else batches
        return batches, self._finder.find(values, mark_padding, replica)

    def _fetch(self, table: Table, reads: TableReads, source: RowSource, local: LocalWeights) -> CompactTable:
        values = {}
        for i in self.plan.positions(table):
            weight, variable = self.plan.weights[i], self.plan.weights[i].variable
            values[i] = source.rows(variable, reads.rows)
            if weight.local:
                local.overlay(i, reads, values[i])
            if table.has_proxy_row:
                norm: Any = source.squared_norm(variable) if id(variable) in table.needs_norm else 0.0
                if weight.local and id(variable) in table.needs_norm:
                    norm = local.squared_norms(i, norm, functools.partial(source.rows, variable))
                values[i] = shrinkage.with_proxy_rows(values[i], reads, norm)
        starts = reads.starts + np.arange(len(reads.starts)) * table.has_proxy_row
        return CompactTable(starts, reads.local, values, reads.rows)

    def _stacked(self, states: Sequence[ClientState], local: LocalWeights) -> dict[Key, np.ndarray]:
        """Returns the clients' dense local weights and payloads, with an entry per client."""
        stacked: dict[Key, np.ndarray] = {
            i: local.whole(i, self._read(weight.variable))
            for i, weight in enumerate(self.plan.weights)
            if weight.local and not weight.sparse
        }
        for key, spec in self.plan.payloads_by("client").items():
            stacked[key] = aligned.joined(
                [(s.payloads[key] if key in s.payloads else spec.zeros())[None] for s in states]
            )
        return stacked

    def _by_rows(
        self, position: int, change: np.ndarray, before: np.ndarray | None, reads: TableReads
    ) -> tuple[RowBatch, np.ndarray | None]:
        """Splits a table's change into rows and shrinkage. `before` is the compact table, or None if it went whole."""
        weight = self.plan.weights[position]
        if before is not None:
            if weight.table is not None and weight.table.has_proxy_row:
                return shrinkage.without_proxy_rows(before, change, reads, weight.shrinks)
            return RowBatch(reads.rows, change, reads.starts, reads.real), None
        found = shrinkage.from_whole_table(self._read(weight.variable), change, reads, weight.shrinks)
        if found is None:
            raise ModelError(
                f"The rule for {weight.path!r} goes by the readers of each row, but training also moves rows that a "
                f'client does not read, in a way that cannot be told apart: {weight.why_dense}. Or use "mean" for it.'
            )
        return found

    def _states_after(
        self, before: Sequence[ClientState], weights: Mapping[int, Sequence[Any]], payloads: Mapping[Key, np.ndarray]
    ) -> Sequence[ClientState]:
        kept = self.plan.payloads_by("client")
        if not (weights or kept):
            return ()
        return [
            dataclasses.replace(
                state,
                weights={**state.weights, **{i: values[number] for i, values in weights.items()}},
                payloads={**state.payloads, **{key: np.array(payloads[key][number]) for key in kept}},
            )
            for number, state in enumerate(before)
        ]

    def _asked_for(self, reads: Mapping[Table, TableReads], number: int) -> dict[int, np.ndarray]:
        """Returns the rows that one client has asked the server for, by the position of each sparse weight."""
        return {
            i: reads[table].rows[slice(*reads[table].starts[number : number + 2])]
            for table in self.plan.sparse_tables()
            for i in self.plan.positions(table)
        }


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether an error says that an accelerator had too little memory."""
    accelerators = backends.active().accelerators
    return accelerators is not None and bool(accelerators.names()) and accelerators.is_out_of_memory(error)


def _screened(
    results: ClientResults, faulty: Collection[int], group: Sequence[ClientBatches], failures: list[Failure]
) -> tuple[ClientResults, list[int]]:
    """Leaves out the clients whose updates are not finite, and returns the numbers of those that remain."""
    keep = np.ones(len(group), bool)
    for number in sorted(faulty):
        failures.append(Failure(group[number].client, diagnostics.not_finite(group[number])))
        keep[number] = False
    return results if keep.all() else results.select(keep), np.flatnonzero(keep).tolist()
