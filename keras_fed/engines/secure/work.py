"""Computes a real worker's rows and values for a secure task, from its model and data."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping

import numpy as np

from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.contract import Program
from keras_fed.client import rows_read
from keras_fed.client.results import ClientResults, Failure
from keras_fed.client.rows_read import ByTable, RowsRead
from keras_fed.client.trainer import TablesByPosition
from keras_fed.engines import remote
from keras_fed.engines.contract import Job
from keras_fed.engines.remote import RemoteExecutor
from keras_fed.engines.secure import participant
from keras_fed.engines.secure.protocol import (
    Violation,
)
from keras_fed.engines.secure.vectors import (
    SumRequest,
    Values,
    rows_name,
    union_name,
)


class MemberWork:
    """Computes what a worker puts into a secure task. This base class serves a worker that has no examples.

    Attributes:
        version: The version of the local state that the worker has kept from the task, if any.
    """

    version: str | None = None

    def rows(self) -> ByTable | None:
        """Returns the rows that the worker reads, by table, or None if it has no examples."""
        return None

    def values(self, step: SumRequest) -> Values:
        """Returns the worker's values for the parts in a request for "levels"."""
        return {}


class _OnBatches(MemberWork):
    """Work on batches, which it makes only once, so that the rows it counts are the rows it uses."""

    def __init__(self, executor: RemoteExecutor, job: Job) -> None:
        self._executor, self._job = executor, job
        executor.server = self._source = UnionSource(executor.server)

    def rows(self) -> ByTable | None:
        job, failures = self._job, list[Failure]()
        group = self._executor.load(job.task, job.clients, job.cohort, failures)
        if failures:
            raise failures[0].error
        if not group:
            return None
        trainer = self._executor._with_weights(group, job.task)
        self._job, self._plan = dataclasses.replace(job, loaded=group), trainer.plan
        (self._rows,) = rows_read.of_each(trainer, group).values()
        return self._rows


class ModelWork(_OnBatches):
    """Trains, evaluates or reconstructs.

    Args:
        run: Runs the job as a plain task would. It returns the results, and the version of the state that it has kept.
    """

    def __init__(
        self, executor: RemoteExecutor, job: Job, run: Callable[[Job], tuple[ClientResults | None, str | None]]
    ) -> None:
        super().__init__(executor, job)
        self._run = run

    def values(self, step: SumRequest) -> Values:
        self._source.fill(step, self._rows)
        results, self.version = self._run(self._job)
        assert results is not None
        (values,) = participant.of_results(results, step, TablesByPosition(self._plan, self._executor)).values()
        if isinstance(values, Exception):
            raise values
        return values


class ReadingWork(_OnBatches):
    """Finds rows for a count of readers, or scores them for `RowSelection`. Both ignore padding."""

    def rows(self) -> ByTable | None:
        if (rows := super().rows()) is None:
            return None
        self._rows = {table: RowsRead(read.real, read.real) for table, read in rows.items()}
        return self._rows

    def values(self, step: SumRequest) -> Values:
        return participant.of_reading(self._rows, step)


class AdaptWork(MemberWork):
    """Computes the moments for `fed.adapt`. `summarize` returns the number of examples, and their statistics."""

    def __init__(self, summarize: Callable[[], tuple[int, Values]]) -> None:
        self._summarize = summarize

    def rows(self) -> ByTable | None:
        examples, self._arrays = self._summarize()
        return {} if examples else None

    def values(self, step: SumRequest) -> Values:
        return self._arrays


class UnionSource:
    """The `WeightSource` of a secure task. It serves rows from the group's union, and never asks the store for any."""

    def __init__(self, store: remote.WeightSource) -> None:
        self._store = store
        self._fetched: set[int] = set()
        self._plan: ModelPlan | None = None
        self._arrays: Mapping[str, np.ndarray] = {}

    def fill(self, step: SumRequest, own: ByTable) -> None:
        """Takes the union's rows from a request. Raises a `Violation` if they lack any of the member's `own`."""
        for table, read in own.items():
            if (union := step.arrays.get(union_name(table))) is not None and not np.isin(read.rows, union).all():
                raise Violation("the union lacks rows that this member needs")
        self._arrays = step.arrays

    def agree(self, program: Program) -> Collection[int]:
        self._plan = program.plan
        return self._store.agree(program)

    def whole(self, held: Mapping[int, str | None]) -> remote.Whole:
        """Fetches each weight only once, though the task uses the model twice: to find its rows, and to train."""
        wanted = {i: version for i, version in held.items() if i not in self._fetched}
        self._fetched.update(wanted)
        return self._store.whole(wanted) if wanted else {}

    def rows(self, position: int, rows: np.ndarray) -> np.ndarray:
        """Returns rows of a weight, with zeros outside the union. Only the trial of a custom metric reads those."""
        assert self._plan is not None
        weight = self._plan.weights[position]
        if not weight.sparse or weight.table is None:
            return remote.own_rows(weight.variable, rows)
        union = self._arrays[union_name(self._plan.positions(weight.table)[0])]
        values, known = self._arrays[rows_name(position)], np.isin(rows, union)
        found = np.zeros((len(rows), *values.shape[1:]), values.dtype)
        found[known] = values[np.searchsorted(union, rows[known])]
        return found

    def squared_norm(self, position: int) -> float:
        return self._store.squared_norm(position)
