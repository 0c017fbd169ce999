"""What a worker puts into the secure sums of a task, from its model and data."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from keras_fed.client import rows_read
from keras_fed.client.results import ClientResults, Failure
from keras_fed.client.rows_read import ByTable, RowsRead
from keras_fed.client.trainer import TablesByPosition
from keras_fed.engines.contract import Job
from keras_fed.engines.http.worker.secure_worker import UnionSource, Work
from keras_fed.engines.remote import RemoteExecutor
from keras_fed.engines.secure import contributions
from keras_fed.engines.secure.members import SumRequest
from keras_fed.engines.secure.protocol.layout import Values


class _OnBatches(Work):
    """Makes the batches once, so that the rows which are counted are the rows which are used."""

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


class Running(_OnBatches):
    """Training, evaluation or reconstruction.

    Args:
        run: Runs the job as a plain task would. It gives the results, and the version of the state that it has kept.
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
        (values,) = contributions.of_results(results, step, TablesByPosition(self._plan, self._executor)).values()
        if isinstance(values, Exception):
            raise values
        return values


class ReadingWork(_OnBatches):
    """A count of readers, or the scores of `RowSelection`. Both go by the real examples alone."""

    def rows(self) -> ByTable | None:
        if (rows := super().rows()) is None:
            return None
        self._rows = {table: RowsRead(read.real, read.real) for table, read in rows.items()}
        return self._rows

    def values(self, step: SumRequest) -> Values:
        return contributions.of_reading(self._rows, step)


class Surveying(Work):
    """The moments of `fed.adapt`. `summarize` gives the number of examples, and their statistics."""

    def __init__(self, summarize: Callable[[], tuple[int, Values]]) -> None:
        self._summarize = summarize

    def rows(self) -> ByTable | None:
        examples, self._arrays = self._summarize()
        return {} if examples else None

    def values(self, step: SumRequest) -> Values:
        return self._arrays
