"""The state of a federation, and its rounds."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed import _backend
from keras_fed.aggregation.choice import Choice, Rules
from keras_fed.aggregation.sums import HeatCorrected, Mean
from keras_fed.aggregation.totals import Totals
from keras_fed.algorithms import Algorithm
from keras_fed.client.data_adapter import DataAdapter
from keras_fed.client.own import Own
from keras_fed.client.trainer import Reading
from keras_fed.client.trainer_cache import Options, Sites
from keras_fed.compiler import devices, guess
from keras_fed.compiler.analysis import Plan, owner
from keras_fed.compiler.config import Recipe
from keras_fed.core import interrupts
from keras_fed.core.task import Batching, Task
from keras_fed.data.clients import Clients
from keras_fed.data.signature import Signature
from keras_fed.engines.contract import Engine, Federation
from keras_fed.engines.outcome import Failure
from keras_fed.errors import ArgumentError, DataError, ModelError, RoundError
from keras_fed.privacy import GaussianDP
from keras_fed.server import heat, reports
from keras_fed.server.locals import LocalChoice
from keras_fed.server.noise import Noise
from keras_fed.server.optimizer import ServerOptimizer
from keras_fed.server.reports import Report
from keras_fed.server.traffic import Traffic
from keras_fed.server.undo import Undo
from keras_fed.server.weight_store import GlobalRows


@dataclasses.dataclass(frozen=True)
class Setup:
    """The arguments of `from_keras`."""

    optimizer: Any
    aggregation: Any
    algorithm: Algorithm
    local_weights: Any
    privacy: GaussianDP | None
    jit_compile: bool | str
    seed: int


class Server:
    def __init__(self, model: keras.Model, setup: Setup, engine: Engine, adapter: DataAdapter | None = None) -> None:
        self.model, self.setup, self.seed = model, setup, setup.seed
        self.round = 0
        self.optimizer = ServerOptimizer(setup.optimizer)
        self.traffic = Traffic()
        self.last_round: tuple[Plan, int, Mapping[int, np.ndarray]] | None = None  # its clients, and `Totals.usage`
        self._choice, self.is_local = Choice(model, setup.aggregation), LocalChoice(model, setup.local_weights)
        self.noise = None
        if setup.privacy is not None:
            self.noise = Noise(setup.privacy, self._choice.asked(), bool(self.is_local))
            self._choice.clip_uniformly(setup.privacy.clip_norm)
        needs_tables = any(asked.rule._by_readers for asked in self._choice.asked()) or self.optimizer.is_lazy()
        recipe = Recipe(setup.algorithm, self._choice.wants_dense, self.is_local, bool(self.is_local))
        self.sites = Sites(model, Options(recipe, needs_tables, setup.jit_compile), adapter or DataAdapter(model))
        self.site = self.sites.main
        self.own: dict[Any, Own] = {}  # by client; the engine's clients hold these, and nothing here reads them
        self.saved: collections.deque[Mapping[Any, Own]] = collections.deque(maxlen=4)  # `Federation.saved`
        self.signature: Signature | None = None  # of the data that was last trained on
        self._plan: Plan | None = None
        self._rules = Rules()
        self._heat: tuple[Any, dict[str, heat.Heat]] = None, {}  # with the population that it was counted in
        self.runner = engine._start(Federation(self.sites, self._rules_with_heat, self.own, self.saved))

    def rules(self, plan: Plan) -> Rules:
        if not plan.training:
            return Rules()
        if plan is not self._plan:
            if self.noise is not None:
                self.noise.check(plan)
            self._plan, self._rules, self.signature = plan, self._choice.rules(plan), plan.signature
        return self._rules

    def _rules_with_heat(self, plan: Plan) -> Rules:
        rules = self.rules(plan)
        heats = {i: (r, self._heat[1].get(r.weighting)) for i, r in rules.of.items() if isinstance(r, HeatCorrected)}
        bound = {  # there is none yet while it is being counted, or if no client could be read
            i: rule._with_heat(own.rows[i], own.everyone) if own and i in own.rows else Mean(rule.weighting)
            for i, (rule, own) in heats.items()
        }
        return dataclasses.replace(rules, of={**rules.of, **bound})

    def start_fit(self, clients: Clients, batching: Batching) -> None:
        self.sites.refresh()
        if batching.epochs > 1 and self.site.options.recipe.plain_sgd:
            raise ArgumentError(
                "FedSGD takes one step on all of a client's data. Leave out `local_epochs`, or use FedAvg."
            )
        self.count_heat(clients, batching)
        if self.noise is not None:  # a private round needs the plan even if it has no clients
            self.build(clients, batching)

    def count_heat(self, clients: Clients, batching: Batching) -> None:
        weightings = {asked.rule.weighting for asked in self._choice.asked() if isinstance(asked.rule, HeatCorrected)}
        if weightings and self._heat[0] is not clients._data:
            failures: list[Failure] = []
            self._heat = clients._data, heat.count(self._readings(clients, batching.batch_size, failures), weightings)
            if self.runner.may_drop:  # elsewhere such a client fails again, and is named in each of its rounds
                reports.warn("The count of heat", failures)

    def _readings(self, clients: Clients, batch_size: int, failures: list[Failure]) -> Iterator[Reading]:
        task = Task(True, self.round, self.seed, Batching(batch_size))
        with devices.apart(self.model):
            yield from self.runner.readings(task, clients, GlobalRows(), failures)

    def plan(self) -> Plan:
        """The plan for training the model as it is now, on data like the last that was seen."""
        if self._plan is None or self.site.worker_of(self._plan) is None:
            signatures = [self.signature] if self.signature else guess.signatures(self.model)
            with devices.apart(self.model):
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
        ids = itertools.chain(first, clients._sorted_ids)
        with devices.apart(self.model):
            worker = self.runner.prepare(task, clients, ids, GlobalRows(), failures)
        if worker is not None:
            self.rules(worker.plan)
            return
        if failures:
            raise RoundError(f"No client could be read: {reports.describe(failures)}.") from failures[0].error
        raise DataError(f"None of the {len(clients)} clients has any examples, so the model cannot be built.")

    @contextlib.contextmanager
    def training_round(
        self, clients: Clients, cohort: Sequence[Any], batching: Batching, min_clients: int, records: bool, guard: bool
    ) -> Iterator[Report]:
        """Trains and applies one round. With `guard`, an error in the body takes the round back."""
        with devices.apart(self.model):
            outcome = self.runner.run(
                Task(True, self.round, self.seed, batching), clients, cohort, GlobalRows(), records
            )
        if self.noise is None and len(outcome.finished) < min_clients:
            raise self._too_few(len(cohort), len(outcome.finished), outcome.failures, min_clients)
        worker = outcome.worker = outcome.worker or self.site.worker_of(self.plan())
        assert worker is not None
        reports.warn(f"Round {self.round}", outcome.failures)
        totals = outcome.totals or Totals({})
        changes, traffic = totals.changes(), self.traffic.after(worker, outcome.finished, totals)
        counts: dict[str, float] = {
            "num_clients": totals.clients,
            "num_failed": len(outcome.failures),
            "num_examples": totals.examples,
            "download_bytes": traffic.download_bytes - self.traffic.download_bytes,
            "upload_bytes": totals.upload_bytes,
        }
        if self.noise is not None:
            changes = self.noise.release(worker.plan, changes, totals.clients)
            counts["epsilon"] = self.noise.epsilon()
        report, undo = Report.of(outcome, **counts), Undo() if guard else None
        before = {client: self.own.get(client, {}) for client in outcome.own}
        applied = False
        try:
            with interrupts.deferred(), devices.apart(self.model):
                self.optimizer.apply(worker.plan, changes, undo)
                self.own |= outcome.own
                self.round, applied = self.round + 1, True
            yield report
        except BaseException:
            if applied and undo is not None and undo.possible:
                with interrupts.deferred():
                    undo()
                    devices.mirror(_backend.weights(self.model))
                    self.own |= before
                    self.round, applied = self.round - 1, False
            raise
        finally:
            if applied:
                self.traffic, self.last_round = traffic, (worker.plan, totals.clients, totals.usage)
                traffic.note_served(worker, outcome.finished)

    def reconstruct(self, clients: Clients, batching: Batching) -> Report:
        if not self.is_local:
            raise ModelError("There are no weights to reconstruct. Name them with from_keras(local_weights=...).")
        self.sites.refresh()
        task = Task(True, self.round, self.seed, batching, reconstructing=True)
        report = self._of_everyone(task, clients, "A reconstruction", records=False)
        self.own |= report.outcome.own
        return report

    def readers(self, clients: Clients) -> list[tuple[str, int, np.ndarray]]:
        """For each table: its layer, its number of rows, and the number of readers of each row that has any."""
        self.sites.refresh()
        failures: list[Failure] = []
        counts = heat.count(self._readings(clients, 32, failures), ["uniform"])["uniform"].rows
        if failures:
            raise RoundError(f"Reading failed for {reports.describe(failures)}.") from failures[0].error
        weights = _backend.weights(self.model)
        owners = {i: owner(self.model, weights[i]) for i in counts}
        return list({id(own): (owners[i], len(own), own[own > 0]) for i, own in counts.items()}.values())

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
        return self._of_everyone(task, clients._current(), "An evaluation", records)

    def _of_everyone(self, task: Task, clients: Clients, what: str, records: bool) -> Report:
        """Runs a task that drops nobody who can be reached."""
        with devices.apart(self.model):
            outcome = self.runner.run(task, clients, clients._sorted_ids, GlobalRows(), records)
        if self.runner.may_drop and outcome.totals is not None:
            reports.warn(what, outcome.failures)
            return Report.of(outcome, num_examples=outcome.totals.examples, num_failed=len(outcome.failures))
        if outcome.failures:
            raise RoundError(
                f"{what} covers every client, but it failed for {reports.describe(outcome.failures)}. Mend or remove "
                "them."
            ) from outcome.failures[0].error
        if outcome.totals is None:
            raise DataError(f"{what} needs examples, but none of the {len(clients)} clients has any.")
        return Report.of(outcome, num_examples=outcome.totals.examples)


class NoExamplesError(RoundError, DataError):
    """Too few of a round's clients had examples."""
