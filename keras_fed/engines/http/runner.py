"""The server's side of a round with pull workers: posts a task, and folds results in until all are in or time is up."""

from __future__ import annotations

import collections
import queue
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from keras_fed.aggregation.choice import Rules
from keras_fed.client.own import HELD
from keras_fed.client.trainer import ClientTrainer, Reading, RowSource
from keras_fed.compiler.trace_key import TraceKey
from keras_fed.core.task import Task
from keras_fed.data.clients import Clients
from keras_fed.data.examples import Elsewhere
from keras_fed.engines import remote
from keras_fed.engines.contract import Federation
from keras_fed.engines.http import description, tasks
from keras_fed.engines.http.limits import Limits
from keras_fed.engines.http.open_task import OpenTask
from keras_fed.engines.http.task_queue import TaskQueue
from keras_fed.engines.http.wire import Refusal
from keras_fed.engines.outcome import Failure, Outcome
from keras_fed.errors import ArgumentError, ClientWarning, DataError, EngineError, gist


class PullRunner:
    loads_here, may_drop = False, True

    def __init__(self, federation: Federation, task_queue: TaskQueue, limits: Limits) -> None:
        self._federation, self._task_queue, self._limits = federation, task_queue, limits
        self._versions = remote.Versions()
        self._told: dict[str, str] = {}
        self._described: TraceKey | None = None
        if federation.sites.model.built:
            self._describe()

    def run(self, task: Task, clients: Clients, cohort: Sequence[Any], source: RowSource, records: bool) -> Outcome:
        """Results are folded as they arrive, which keeps memory flat and leaves the last bits to timing."""
        outcome = Outcome()
        outcome.worker = worker = self.prepare(task, clients, cohort, source, outcome.failures)
        if worker is not None:
            kind = "reconstruct" if task.reconstructing else "train" if task.training else "evaluate"
            rules = self._federation.rules_for(task, worker.plan)
            for updates in self._results(kind, task, worker, clients, cohort, source, outcome.failures):
                outcome.add(Outcome.of(updates, worker.plan, rules, records))
        return outcome

    def prepare(
        self, task: Task, clients: Clients, ids: Iterable[Any], source: RowSource, failures: list[Failure]
    ) -> ClientTrainer | None:
        """Goes by the form of data that most workers have. Each checks that its own gives the same plan."""
        key = self._data(clients)
        self._settle_columns()
        members = self._task_queue.members()
        forms = {client: form for client, member in members.items() if (form := member.forms[key]) is not None}
        texts = {client: repr(form.plain()) for client, form in forms.items()}
        for text, _ in collections.Counter(texts.values()).most_common():
            holders = [client for client in texts if texts[client] == text]
            site = self._federation.sites.of(task)
            try:
                worker = site.worker_for(forms[holders[0]], task, alone=True)
            except DataError as error:
                refusal = Refusal(
                    409, "other_model", f"The server's model cannot take the worker's data ({gist(error)})."
                )
                for client in holders:
                    self._task_queue.refuse(client, refusal)
                    failures.append(Failure(client, refusal))
                continue
            self._describe()
            self._tell_refusals()
            failures.clear()  # the round itself reports those of its cohort
            return worker
        if members and not forms and key == "validation_data":
            raise DataError("No worker has validation data. Pass it to run_worker as `validation_data=`.")
        return None

    def readings(self, task: Task, clients: Clients, source: RowSource, failures: list[Failure]) -> Iterator[Reading]:
        if (worker := self.prepare(task, clients, (), source, failures)) is not None:
            yield from self._results("reads", task, worker, clients, clients._sorted_ids, source, failures)

    def describe(self, worker: ClientTrainer) -> str:
        return "Clients run on their own workers."

    def _describe(self) -> None:
        model = self._federation.sites.model
        if self._described != (settings := TraceKey.of(model)):
            self._task_queue.expect(description.of(model))
            self._described = settings

    def _settle_columns(self) -> None:
        """The order that most workers have at first holds for the whole run."""
        adapter = self._federation.sites.adapter
        orders = {client: own.columns for client, own in sorted(self._task_queue.members().items()) if own.columns}
        if orders and adapter.columns is None:
            adapter.columns = list(collections.Counter(map(tuple, orders.values())).most_common(1)[0][0])
        for client, order in orders.items():
            if order != adapter.columns:
                problem = f"The worker's columns are {order!r:.500}, but this run's are {adapter.columns!r:.500}."
                self._task_queue.refuse(
                    client, Refusal(409, "other_model", f"{problem} Give it the same, in that order.")
                )

    def _tell_refusals(self) -> None:
        for client, why in (refused := dict(self._task_queue.refused)).items() - self._told.items():
            warnings.warn(f"The store refused client {client!r}. {why}", ClientWarning, stacklevel=2)
        self._told = refused

    def _data(self, clients: Clients) -> str:
        marker = clients[clients._ids[0]]
        if not isinstance(marker, Elsewhere) or marker.store is not self._task_queue:
            raise ArgumentError(
                "With a store as the engine, the data is on the workers. Pass store.clients() as the clients, "
                "and store.clients(validation=True) as `validation_data`."
            )
        if not self._task_queue.is_open:
            raise EngineError("The store has closed. Train inside its `with`, or load the run with another engine.")
        return "validation_data" if marker.validation else "data"

    def _local_state(self, task: Task, client: str) -> dict[str, Any]:
        """The version to start from, and those that a server could come back to."""
        states = [self._federation.own, *self._federation.saved]
        kept = [str(state[client][HELD]) for state in states if HELD in state.get(client, {})]
        own = self._federation.own_of(task, client)
        return {"start": str(own[HELD]) if HELD in own else None, "keep": list(dict.fromkeys(kept))}

    def _results(
        self,
        kind: str,
        task: Task,
        worker: ClientTrainer,
        clients: Clients,
        cohort: Sequence[Any],
        source: RowSource,
        failures: list[Failure],
    ) -> Iterator[Any]:
        federation, limits = self._federation, self._limits
        rules = Rules() if kind == "reads" else federation.rules_for(task, worker.plan)
        fields = tasks.write(kind, task, worker, federation.sites.main.options, rules) | {"data": self._data(clients)}
        assignment = OpenTask(
            fields, lambda client: self._local_state(task, client), worker, rules, source, self._versions, limits
        )
        late = TimeoutError(f"its result did not come within {limits.deadline:g} s (`deadline`)")
        end, checked, left = time.monotonic() + limits.deadline, 0.0, len(cohort)
        self._task_queue.post(assignment, cohort)
        try:
            while left:
                if (now := time.monotonic()) - checked > 0.1:
                    self._task_queue.expire(late if now > end else None)
                    checked = now
                try:
                    client, result = assignment.results.get(timeout=0.1)
                except queue.Empty:
                    continue
                left -= 1
                if isinstance(result, BaseException):
                    failures.append(Failure(client, result))
                elif result is not None:
                    yield result
        finally:
            self._task_queue.expire(late)
            assignment.close()
