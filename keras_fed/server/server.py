"""The state of a federation, and its rounds."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed.aggregation.choice import Choice
from keras_fed.aggregation.rules import Rule
from keras_fed.analysis import guess
from keras_fed.analysis.plan import Plan
from keras_fed.client.intake import Task
from keras_fed.client.site import Options, Site
from keras_fed.data.batching import Batching
from keras_fed.data.clients import Clients
from keras_fed.engines.local import WINDOW, LocalEngine
from keras_fed.engines.outcome import Failure
from keras_fed.errors import DataError, ModelError, RoundError
from keras_fed.server import reports
from keras_fed.server.optimizer import ServerOptimizer
from keras_fed.server.reports import Report
from keras_fed.server.tables import GlobalRows
from keras_fed.server.traffic import Traffic
from keras_fed.server.undo import Undo


class Server:
    def __init__(
        self, model: keras.Model, optimizer: Any, aggregation: Any, jit_compile: bool | str, seed: int
    ) -> None:
        self.model, self.seed = model, seed
        self.round = 0
        self.optimizer = ServerOptimizer(optimizer)
        self.traffic = Traffic()
        self._choice = Choice(model, aggregation)
        needs_tables = self._choice.needs_readers or self.optimizer.is_lazy()
        self.site = Site(model, Options(self._choice.wants_dense, needs_tables, jit_compile))
        self._engine = LocalEngine(self.site, self.rules)
        self._plan: Plan | None = None
        self._rules: Mapping[int, Rule] = {}

    def rules(self, plan: Plan) -> Mapping[int, Rule]:
        if not plan.training:
            return {}
        if plan is not self._plan:
            self._plan, self._rules = plan, self._choice.rules(plan)
        return self._rules

    def plan(self) -> Plan:
        """The plan for training the model as it is now, on data like the last that was seen."""
        if self._plan is None or self.site.worker_of(self._plan) is None:
            signatures = [self._plan.signature] if self._plan else guess.signatures(self.model)
            plan = self.site.plan_without_data(signatures)
            if plan is None:
                raise ModelError("The plan depends on the form of the data. Call fed.build(clients) or fed.fit first.")
            self.rules(plan)
        assert self._plan is not None
        return self._plan

    def build(self, clients: Clients, batching: Batching, first: Sequence[Any] = ()) -> None:
        """Builds and analyses the model on the first client with examples, looking among `first` first."""
        task = Task(True, self.round, self.seed, batching)
        failures: list[Failure] = []
        for client in itertools.chain(first, clients._sorted_ids):
            if schedules := self._engine.schedules(task, clients, [client], failures):
                self.rules(self.site.worker(schedules, task, GlobalRows()).plan)
                return
        if failures:
            raise RoundError(f"No client could be read: {reports.describe(failures)}.") from failures[0].error
        raise DataError(f"None of the {len(clients)} clients has any examples, so the model cannot be built.")

    @contextlib.contextmanager
    def training_round(
        self, clients: Clients, cohort: Sequence[Any], batching: Batching, min_clients: int, records: bool, guard: bool
    ) -> Iterator[Report]:
        """Trains and applies one round. With `guard`, an error in the body takes the round back."""
        outcome = self._engine.run(Task(True, self.round, self.seed, batching), clients, cohort, GlobalRows(), records)
        failures, totals = outcome.failures, outcome.totals
        if totals is None or totals.clients < min_clients:
            raise self._too_few(len(cohort), len(outcome.finished), failures, min_clients)
        assert outcome.worker is not None
        reports.warn(self.round, failures)
        traffic = self.traffic.after(outcome.worker, outcome.finished, totals)
        report = Report.of(
            outcome,
            num_clients=totals.clients,
            num_failed=len(failures),
            num_examples=totals.examples,
            download_bytes=traffic.download_bytes - self.traffic.download_bytes,
            upload_bytes=totals.upload_bytes,
        )
        changes, undo = totals.changes(), Undo() if guard else None
        self.optimizer.apply(outcome.worker.plan, changes, undo)
        self.round += 1
        try:
            yield report
        except BaseException:
            if undo is not None and undo.possible:
                undo()
                self.round -= 1
                traffic = self.traffic
            raise
        finally:
            if traffic is not self.traffic:
                self.traffic = traffic
                traffic.note_served(outcome.worker, outcome.finished)

    def readers(self, clients: Clients) -> list[tuple[str, int, np.ndarray]]:
        """For each table: its layer, its number of rows, and the number of readers of each row that has any."""
        self.site.refresh()
        task, counts = Task(True, self.round, self.seed, Batching()), dict[tuple[int, str], np.ndarray]()
        for start in range(0, len(clients), WINDOW):
            failures: list[Failure] = []
            schedules = self._engine.schedules(task, clients, clients._ids[start : start + WINDOW], failures)
            if failures:
                raise RoundError(f"Reading failed for {reports.describe(failures)}.") from failures[0].error
            if schedules:
                worker = self.site.worker(schedules, task, GlobalRows())
                for table, rows in worker.reads(schedules).items():
                    key = worker.plan.positions(table)[0], worker.plan.owner(table.weights[0])
                    np.add.at(counts.setdefault(key, np.zeros(table.rows, np.int32)), rows, 1)
        return [(owner, len(readers), readers[readers > 0]) for (_, owner), readers in counts.items()]

    def _too_few(self, chosen: int, finished: int, failures: Sequence[Failure], min_clients: int) -> Exception:
        empty = chosen - finished - len(failures)
        message = (
            f"Round {self.round} needs {min_clients} (`min_clients`) of its {chosen} clients, but {finished} finished."
        )
        if empty:
            message += f" {empty} had no examples: drop the empty clients, or choose more per round."
        if failures:
            message += f" Failed: {reports.describe(failures)}."
        error = (RoundError if failures else NoExamplesError)(
            f"{message} The weights are those of the last complete round."
        )
        error.__cause__ = failures[0].error if failures else None
        return error

    def evaluate(self, clients: Clients, batch_size: int, records: bool) -> Report:
        task = Task(False, self.round, self.seed, Batching(batch_size))
        outcome = self._engine.run(task, clients, clients._sorted_ids, GlobalRows(), records)
        if outcome.failures:
            raise RoundError(
                f"An evaluation covers every client, but it failed for {reports.describe(outcome.failures)}. "
                "Mend or remove them."
            ) from outcome.failures[0].error
        if outcome.totals is None:
            raise DataError(f"None of the {len(clients)} clients to evaluate has any examples.")
        return Report.of(outcome, num_examples=outcome.totals.examples)


class NoExamplesError(RoundError, DataError):
    """Too few of a round's clients had examples."""
