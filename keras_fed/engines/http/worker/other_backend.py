"""Lets a worker train with a server whose Keras runs on another backend.

Each backend analyses the step for itself, so their plans may differ, as in whether a table stays sparse. The worker
runs its own plan, and brings its results into the form that the server's plan expects.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.contract import Program
from keras_fed.client.results import ClientResults, Failure
from keras_fed.client.state import ClientState
from keras_fed.client.trainer import ClientTrainer, Reading, RowSource, TablesByPosition
from keras_fed.client.transforms import TransformChain
from keras_fed.client.validation import ExpectedEntry
from keras_fed.core.rows import as_matrix
from keras_fed.core.task import Task
from keras_fed.core.update import SHRINK, Key, RowBatch
from keras_fed.data.batches.client_batches import ClientBatches
from keras_fed.engines.http.protocol import backend_facts
from keras_fed.errors import EngineError

Changes = Mapping[Key, np.ndarray | RowBatch]  # of the worker's one client


class OtherBackend:
    """The server's program for one task, as a worker on another backend sees it.

    Attributes:
        positions: For each of the worker's variables that the server has too, its position there. `agree` sets it.
    """

    positions: dict[int, int]

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._facts, self._layout, self._kind = fields["backend"], fields["layout"], fields["kind"]
        self._by_rows = {
            i
            for i, weight in enumerate(self._layout["weights"])
            if weight["returns"] and (weight["sparse"] or (weight["table"] and i in fields["by_readers"]))
        }
        # Otherwise a row that was read and did not move is as good as one that was not read.
        self._needs_readers = fields["setup"]["needs_tables"] or "secure" in fields

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> OtherBackend | None:
        """Returns None for a task from the worker's own backend, or from a store that does not name its own."""
        return cls(fields) if "backend" in fields and fields["backend"]["name"] != keras.backend.backend() else None

    def agree(self, program: Program) -> list[int]:
        """Raises if this program's results cannot be converted. Returns its sparse weights that will come whole."""
        plan, ours, theirs = program.plan, backend_facts.of(program), self._facts
        if len(plan.weights) != len(self._layout["weights"]) or ours["payloads"] != theirs["payloads"]:
            raise self._error("its step trains other weights")
        if program.metrics.size != self._layout["metrics"] or sorted(ours["numbers"]) != sorted(theirs["numbers"]):
            raise self._error("its step has other metrics, or returns other values")
        for table in (table for table in theirs["tables"] if table not in ours["tables"]):
            if self._kind == "reads" or (self._needs_readers and not self._by_rows.isdisjoint(table)):
                weight = plan.weights[table[0]]
                raise self._error(
                    f"the run goes by the rows of {weight.path!r} that a client reads, and here those are not known "
                    f"({weight.why_dense or 'other weights are read by the same ids'})"
                )
        self.positions = {i: i for i in range(len(plan.weights))} | self._others(ours["others"], len(plan.weights))
        self._numbers = _order(ours["numbers"], theirs["numbers"], program.metrics.size)
        return [
            i for i, weight in enumerate(plan.weights) if weight.sparse and not self._layout["weights"][i]["sparse"]
        ]

    def _others(self, ours: Sequence[Any], first: int) -> dict[int, int]:
        """Matches the variables that are no weights. One that the server's step does not read keeps its value here."""
        theirs = self._facts["others"]
        if any(place is None and not ours.count([None, s]) == theirs.count([None, s]) == 1 for place, s in ours):
            raise self._error("its step reads variables that no layer or loss holds, which cannot be matched")
        return {first + i: first + theirs.index(name) for i, name in enumerate(ours) if name in theirs}

    def _error(self, difference: str) -> EngineError:
        name = self._facts["name"]
        return EngineError(
            f"The worker's model trains otherwise on {keras.backend.backend()} than the server's on {name}: "
            f"{difference}. Make and compile it as the server's, or run this worker with KERAS_BACKEND={name}."
        )

    def reading(self, own: Reading) -> Reading:
        """Leaves out the tables that only the worker's backend has found."""
        return own._replace(tables=[table for table in own.tables if table.positions in self._facts["tables"]])

    def trainer(self, own: ClientTrainer) -> ClientTrainer:
        """Returns a trainer like this one, whose results have the server's form."""
        converting: Any = copy.copy(own)
        converting.run = functools.partial(self._run, own)
        return converting

    def _run(
        self,
        own: ClientTrainer,
        task: Task,
        group: Sequence[ClientBatches],
        source: RowSource,
        states: Sequence[ClientState],
        _: Collection[int],
        replica: int,
    ) -> tuple[ClientResults, list[Failure]]:
        """Does the work of `ClientTrainer.run`. The transforms come last, so that they see the server's form."""
        plan, untransformed = own.plan, dataclasses.replace(task, transforms=(), site_transforms=())
        as_rows = self._by_rows if self._needs_readers else ()
        results, failures = own.run(untransformed, group, source, states, as_rows, replica)
        if not results.clients:
            return results, failures
        tables, expected = TablesByPosition(plan, source), self._expected(plan)
        changes = self._converted(plan, results.updates.changes, expected, tables.rows)
        updates = dataclasses.replace(results.updates, changes=changes)
        results = dataclasses.replace(results, updates=updates, metrics=results.metrics[:, self._numbers])
        if task.transforms or task.site_transforms:
            weights = [
                dataclasses.replace(weight, is_table=there["table"], changes=there["returns"] or weight.local)
                for weight, there in zip(plan.weights, self._layout["weights"], strict=True)
            ]
            chain = TransformChain(dataclasses.replace(plan, weights=weights), task, expected, tables)
            results = chain.apply(dataclasses.replace(results, states=results.states or states), [{}])
        return results, failures

    def _expected(self, plan: ModelPlan) -> dict[Key, ExpectedEntry]:
        """Returns what `validation.expected_update` gives on the server."""
        expected: dict[Key, ExpectedEntry] = {}
        for i, weight in enumerate(plan.weights):
            if self._layout["weights"][i]["returns"]:
                expected[i] = ExpectedEntry(weight.shape, weight.dtype, i in self._by_rows, weight.path)
                if i in self._by_rows and i in self._facts["shrinking"]:
                    expected[SHRINK, i] = ExpectedEntry((1,), np.dtype(np.float64), path=weight.path)
        return expected

    def _converted(
        self,
        plan: ModelPlan,
        changes: Changes,
        expected: Mapping[Key, ExpectedEntry],
        global_rows: Callable[[int, np.ndarray], np.ndarray],
    ) -> Changes:
        converted: dict[Key, np.ndarray | RowBatch] = {}
        for i, weight in enumerate(plan.weights):
            change, shrink = changes.get(i), changes.get((SHRINK, i))
            if i not in expected and change is None:
                continue
            if not (
                i in self._by_rows and isinstance(change, RowBatch) and (shrink is None or (SHRINK, i) in expected)
            ):
                if i in self._by_rows and self._needs_readers:
                    raise self._error(f"its step treats the rows of {weight.path!r} that it does not read otherwise")
                whole = change[0, ...] if isinstance(change, np.ndarray) else np.zeros(weight.shape, weight.dtype)
                if isinstance(change, RowBatch):
                    whole[change.rows] = change.values
                if isinstance(shrink, np.ndarray):
                    whole += shrink.item() * global_rows(i, np.arange(len(whole)))
                if i not in expected and whole.any():
                    raise self._error(f"its step changes {weight.path!r}, and the server's does not")
                change, shrink = _moved_rows(whole) if i in self._by_rows else whole[None], None
            converted |= {i: change, (SHRINK, i): np.zeros((1, 1)) if shrink is None else shrink}
        return {key: converted[key] for key in expected}


def _moved_rows(change: np.ndarray) -> RowBatch:
    rows = np.flatnonzero(as_matrix(change).any(axis=1)).astype(np.int64)
    return RowBatch(rows, change[rows], np.array([0, len(rows)]))


def _order(ours: Sequence[Any], theirs: Sequence[Any], size: int) -> np.ndarray:
    """Returns the indices that put the step's plain numbers, which end a vector of metrics, in the server's order."""
    cuts = np.cumsum([0, *(math.prod(shape) for _, shape in ours)])
    cuts += size - cuts[-1]
    spans = {name: range(start, end) for (name, _), start, end in zip(ours, cuts, cuts[1:], strict=False)}
    return np.array([*range(cuts[0]), *(at for name, _ in theirs for at in spans[name])], np.int64)
