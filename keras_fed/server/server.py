"""Wires together the parts of a `FederatedModel`: its state, weights, aggregation and engine."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import pathlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import keras
import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.aggregation import Aggregator, Heat
from keras_fed.aggregation.aggregator import AggregationContext
from keras_fed.algorithms import payloads
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.config import Config
from keras_fed.backends.contract import Program
from keras_fed.client.data_adapter import DataAdapter
from keras_fed.client.results import Failure
from keras_fed.client.state import ClientState
from keras_fed.client.trainer import Reading, TablesByPosition
from keras_fed.client.trainer_cache import TrainerCache
from keras_fed.core.task import Batching, Task
from keras_fed.data.batches import sample_batches
from keras_fed.data.batches.signature import Signature
from keras_fed.data.clients import Clients
from keras_fed.engines.contract import Engine, Job, PlanChanged
from keras_fed.engines.round_result import Details, RoundResult
from keras_fed.engines.secure import checks as secure_checks
from keras_fed.engines.secure.groups import Groups
from keras_fed.engines.secure.runner import SecureRunner, is_central, transport_of
from keras_fed.errors import DataError, ModelError, RoundError
from keras_fed.server import ownership, reports, selected_rows
from keras_fed.server.ownership import ListIds
from keras_fed.server.records import Records
from keras_fed.server.selected_rows import SelectedRows
from keras_fed.server.setup import privacy
from keras_fed.server.setup.local_work import LocalWork
from keras_fed.server.setup.rule_choice import RuleChoice
from keras_fed.server.state import RunState, new_positions
from keras_fed.server.weights.optimizer import ServerOptimizer
from keras_fed.server.weights.store import WeightStore

T = TypeVar("T")


class Server:
    """Holds a run's state and its parts, and gives tasks to the engine. `round.py` says what a round does with them.

    Attributes:
        signature: The form of the data that was last trained on.
        saved_states: The clients' states as the last few checkpoints have them, which workers must still hold.
        saved_by_file: The same for each file that this process has saved, for as long as the file exists.
        groups: The clients' groups for secure aggregation, if the run has it.
        front: The runner that gets the jobs: the engine's `runner`, or the `SecureRunner` that wraps it.
        turn: A lock that each public method holds, so that calls from several threads take turns.
    """

    def __init__(self, model: keras.Model, config: Config, engine: Engine, adapter: DataAdapter | None = None) -> None:
        self.model, self.state, self.records = model, RunState(), Records(model, config)
        self.weights = WeightStore(model, config.server_optimizer)
        self.choice = RuleChoice(model, config.aggregation)
        self.selected = SelectedRows(config.privacy, self.records.ledger)
        self.groups = None if config.secure is None else Groups(config.secure, config.seed)
        self.aggregation = privacy.aggregator(config, self.choice, self.records.ledger, self.selected, self.groups)
        if self.groups is not None:
            secure_checks.check(config, [(asked.name, asked.rule) for asked in self.choice.asked()])
            self.aggregation = secure_checks.InGroups(self.aggregation, self.groups, config.privacy is not None)
        needs_tables = self.choice.by_readers() or self.optimizer.is_lazy() or self.selected.is_asked_for
        needs_tables |= bool(config.update_transforms or payloads.declared(config.algorithm))
        needs_tables |= config.secure is not None and config.secure.min_readers != 1
        self.config = dataclasses.replace(config, dense=self.choice.dense_positions, needs_tables=needs_tables)
        self.cache = TrainerCache(model, self.config, adapter)
        self.cache.read = self.weights.read
        self._followed = self.cache.key  # describes the model at the last check of its weights' positions
        self.runner = self.front = engine._start(self.cache)
        if self.groups is not None:
            transport = transport_of(engine, self.runner)
            self.front = SecureRunner(self.cache, self.runner, transport, self.groups, config.privacy)
            self.records.sums = self.front.record
        self.signature: Signature | None = None
        self.saved_states: collections.deque[Mapping[Any, ClientState]] = collections.deque(maxlen=4)
        self.saved_by_file: dict[pathlib.Path, Mapping[Any, ClientState]] = {}
        self.turn, self.list_ids = threading.RLock(), ListIds()
        self._planned: tuple[ModelPlan, Aggregator] | None = None  # the last plan for training
        self._heat: Mapping[str, Heat] = {}
        self._heat_counted_for: tuple[Any, Any] = None, None  # the population's data, and the cache's key
        self._keyed_by = keras_internals.weights(model)  # the weights that the positions in `state` refer to
        self._derived: dict[Any, tuple[Any, Signature | None, Any]] = {}

    @property
    def round(self) -> int:
        return self.state.round

    @property
    def optimizer(self) -> ServerOptimizer:
        return self.weights.optimizer

    def start_call(self) -> None:
        """Takes note of what the user has changed since their last call."""
        self.cache.start_call()
        self._follow_weights()

    def look_at_model(self) -> None:
        """Takes note of changes to the model in the middle of a call, such as a callback makes."""
        if self.cache.may_be_stale():
            self.cache.drop_stale()
        if self._followed is not self.cache.key:
            self._follow_weights()

    def derived(self, compute: Callable[[keras.Model, Signature | None], T]) -> T:
        """Returns `compute(model, signature)`, which is cached until the model or the signature changes."""
        if self.cache.may_be_stale():
            self.cache.drop_stale()
        key, signature, value = self._derived.get(compute, (None, None, None))
        if key is not self.cache.key or signature != self.signature:
            value = compute(self.model, self.signature)
            self._derived[compute] = self.cache.key, self.signature, value
        return value

    def start_fit(self, clients: Clients, work: LocalWork, min_clients: int) -> None:
        """Checks the clients against the run's state, and prepares all that the first round needs."""
        self.start_call()
        ownership.check_fit(clients, self.state.clients, self.config, self.runner.has_workers)
        self.records.start_fit()
        self.count_heat(clients, work.batching)
        if not min_clients:  # a round needs the plan even if it has no clients
            self.build(clients, work.batching)

    def check_groups(self, clients: Clients) -> None:
        """Raises, before any task, if these clients give no groups for secure aggregation."""
        if self.groups is not None and not is_central(clients):
            self.groups.check(clients._ids)

    def restore(self, state: RunState) -> None:
        """Sets the run's state. Its positions must refer to the model's weights in their present order."""
        self.state, self._keyed_by = state, keras_internals.weights(self.model)

    def _follow_weights(self) -> None:
        """Updates the positions in the state. Enabling LoRA reorders weights, and so can freezing under Keras 2."""
        self._followed = self.cache.key
        positions = new_positions(self._keyed_by, keras_internals.weights(self.model))
        self.restore(self.state if all(old == new for old, new in positions.items()) else self.state.rekeyed(positions))

    # Tasks.

    def task(self, batching: Batching, training: bool) -> Task:
        return Task(training, self.round, self.config.seed, batching, version=self.weights.version)

    def training_task(self, state: RunState, batching: Batching) -> Task:
        down = payloads.sent_down(self.config.algorithm, state.payloads)
        return dataclasses.replace(self.task(batching, True), payloads=down, transforms=self.config.update_transforms)

    def run(self, task: Task, clients: Clients, cohort: Sequence[Any], details: Details) -> RoundResult:
        """Has the engine run a task on the cohort, and returns the merged result."""
        job = dataclasses.replace(self._job(task, clients, cohort), details=details)
        with backends.active().devices.apart(self.model), self.cache.running():
            while True:  # it restarts only for a more general form of data, and there are few of those
                try:
                    result = self.front.run(job)
                    break
                except PlanChanged:
                    continue
        if result.program is not None:
            self._keyed_by = [weight.variable for weight in result.program.plan.weights]
        return result

    def readings(self, clients: Clients, batch_size: int, failures: list[Failure]) -> Iterator[Reading]:
        """Yields which rows the clients read, without training them."""
        with self._reading(clients, batch_size) as job:
            yield from self.front.readings(job, failures)

    @contextlib.contextmanager
    def _reading(self, clients: Clients, batch_size: int) -> Iterator[Job]:
        """Gives the job in which all clients find the rows that they read."""
        task = self.task(Batching(batch_size), training=True)
        try:
            with backends.active().devices.apart(self.model):
                yield Job(task, clients, clients._sorted_ids, self.weights.reader())
        finally:
            self.weights.release()

    def _job(self, task: Task, clients: Clients, cohort: Sequence[Any]) -> Job:
        self.saved_by_file = {path: held for path, held in self.saved_by_file.items() if held and path.exists()}
        saved = [*self.saved_states, *self.saved_by_file.values()]
        job = Job(task, clients, cohort, self.weights.reader(), states=self.state.clients, saved_states=saved)
        return dataclasses.replace(job, aggregator=self.aggregator) if task.returns_update else job

    # Aggregation.

    def aggregator(self, plan: ModelPlan) -> Aggregator:
        """Returns the aggregator for this plan and the present round."""
        if self._planned is None or self._planned[0] is not plan:
            self._planned, self.signature = (plan, self.aggregation.for_plan(plan)), plan.signature
        return self._planned[1].for_round(self.state.aggregator)

    def aggregation_context(self, plan: ModelPlan, result: RoundResult) -> AggregationContext:
        tables = TablesByPosition(plan, self.weights.reader())
        return AggregationContext(
            self.round, plan.weights, tables, len(result.examples), result.num_examples, self._heat
        )

    def count_heat(self, clients: Clients, batching: Batching) -> None:
        """Counts each row's readers if a rule needs that, and again whenever the clients or the model change."""
        weightings, (data, key) = self.aggregation.needs_heat(), self._heat_counted_for
        if not weightings or (data is clients._data and key == self.cache.key):
            return
        failures: list[Failure] = []
        self._heat = heat_of(self.readings(clients, batching.batch_size, failures), weightings)
        self._heat_counted_for = clients._data, self.cache.key
        if self.runner.has_workers:  # elsewhere such a client fails again, and is named in each of its rounds
            reports.warn("The count of heat", failures)

    def select_rows(self, clients: Clients, batching: Batching) -> None:
        """Chooses the rows that a private run with `select_rows` trains, among those not yet considered."""
        if not self.selected.is_asked_for:
            return
        plan = self.plan()
        selected_rows.check(plan, self.optimizer)
        if candidates := self.selected.candidates(plan):
            self.selected.check_population(len(clients))
            failures: list[Failure] = []
            scores = self._scores(clients, batching.batch_size, candidates, failures)
            if scores is None:
                why = f" Failed: {reports.describe(failures)}." if failures else ""
                raise RoundError(f"No client has said which rows it reads, so none have been selected.{why}")
            reports.warn("The selection of rows", failures)
            self.selected.choose(plan, candidates, scores, self.round)

    def _scores(
        self, clients: Clients, batch_size: int, candidates: Mapping[int, range], failures: list[Failure]
    ) -> Mapping[int, Any] | None:
        if not isinstance(self.front, SecureRunner):
            return selected_rows.scores(self.readings(clients, batch_size, failures), candidates)
        with self._reading(clients, batch_size) as job:
            return self.front.scores(job, candidates, failures)

    # Plans.

    def plan(self) -> ModelPlan:
        """Returns the plan for training the model as it is now, on data of the form that was last seen."""
        if self._planned is not None and self.cache.program_of(self._planned[0]) is not None:
            return self._planned[0]
        signatures = [self.signature] if self.signature else sample_batches.signatures(self.model)
        with backends.active().devices.apart(self.model):
            plan = backends.active().compiler.plan_without_data(self.model, self.config, signatures)
        if plan is None:
            raise ModelError("The plan depends on the form of the data. Call fed.build(clients) or fed.fit first.")
        self.aggregator(plan)
        return plan

    def program(self) -> Program:
        """Returns the training program, for a round in which no client has run and so no result has it."""
        assert self.signature is not None
        return self.cache.program_for(self.signature, self.task(Batching(), training=True))

    def build(self, clients: Clients, batching: Batching, first: Sequence[Any] = ()) -> None:
        """Builds and analyses the model on the first client with examples, trying the ids in `first` before others."""
        failures: list[Failure] = []
        ids = list(itertools.chain(first, clients._sorted_ids)) if first else clients._sorted_ids
        try:
            with backends.active().devices.apart(self.model):
                program = self.runner.prepare(self._job(self.task(batching, training=True), clients, ids), failures)
        finally:
            self.weights.release()
        if program is not None:
            self.aggregator(program.plan)
        elif failures:
            raise RoundError(f"No client could be read: {reports.describe(failures)}.") from failures[0].error
        else:
            raise DataError(f"None of the {len(clients)} clients has any examples, so the model cannot be built.")


def heat_of(population: Iterable[Reading], weightings: Iterable[str]) -> dict[str, Heat]:
    """Counts who reads each row, from the clients' ids alone, once for each weighting of the clients."""
    heats = {weighting: Heat() for weighting in weightings}
    for examples, tables, _ in population:
        for weighting, heat in heats.items():
            weights = examples.astype(np.float64) if weighting == "examples" else np.ones(len(examples))
            heat.everyone += weights.sum()
            for table in tables:
                first, *others = table.positions
                readers = heat.rows.setdefault(first, np.zeros(table.size))
                np.add.at(readers, table.rows, weights[table.readers])
                heat.rows.update(dict.fromkeys(others, readers))
    return heats
