"""The server's side of a round with workers: posts a task, and merges results until all are in or time is up."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from keras_fed.adaptation import layers
from keras_fed.adaptation.request import Statistics
from keras_fed.aggregation.aggregator import AggregationContext
from keras_fed.backends.contract import Program
from keras_fed.client.results import Failure
from keras_fed.client.state import ClientState
from keras_fed.client.trainer import Reading, TablesByPosition, returned_by_rows
from keras_fed.client.trainer_cache import TrainerCache
from keras_fed.data import names
from keras_fed.data.batches.signature import Signature
from keras_fed.data.clients import Clients
from keras_fed.data.examples import Elsewhere
from keras_fed.engines import remote
from keras_fed.engines.contract import AdaptPass, AdaptResult, Job
from keras_fed.engines.http.protocol import joining, offers, tasks
from keras_fed.engines.http.protocol.adapted_layers import AdaptedLayers
from keras_fed.engines.http.protocol.final_model import FinalModel
from keras_fed.engines.http.protocol.joining import ExpectedWorker
from keras_fed.engines.http.protocol.wire import Refusal
from keras_fed.engines.http.store import collecting, status
from keras_fed.engines.http.store.open_survey import OpenSurvey
from keras_fed.engines.http.store.open_task import OpenTask
from keras_fed.engines.http.store.posted_task import PostedTask
from keras_fed.engines.http.store.task_queue import TaskQueue
from keras_fed.engines.round_result import RoundResult
from keras_fed.errors import ArgumentError, ClientWarning, DataError, EngineError, gist
from keras_fed.inspection import description

if TYPE_CHECKING:
    from keras_fed.engines.http.store.pages.pages import Pages


def _pages(cache: TrainerCache, task_queue: TaskQueue) -> Pages:
    from keras_fed.engines.http.store.pages.pages import Pages  # it needs TensorFlow, which other stores do not

    return Pages(cache, task_queue)


class StoreRunner:
    """The `Runner` of a `TaskStore`.

    Attributes:
        final: What sites get if this run is the one that the store publishes.
    """

    loads_here, has_workers = False, True

    def __init__(self, cache: TrainerCache, task_queue: TaskQueue) -> None:
        self._cache, self._task_queue, self._limits, self.study = cache, task_queue, task_queue.limits, task_queue.study
        self._pages = _pages(cache, task_queue) if task_queue.takes_pages else None
        self._versions, self._fork = remote.Versions(cache.read), object()
        self._described: tuple[Any, AdaptedLayers] | None = None  # with the cache's key when it was made
        as_made = description.of(cache.model) if layers.hinders_calls(cache.model) else None
        self.final = FinalModel(cache, expected=ExpectedWorker(None, as_made, joining.custom_names(cache.config)))
        self._offers, self._has_begun = offers.OfferWriter(cache.model, cache.config), False
        self._offered: offers.Offer | None = None  # for the last job that had standing sites
        if cache.model.built:
            self._describe()
        if not task_queue.final.is_used:  # another run's workers are not refused until this run has a task
            task_queue.expect(self.final.expected)

    def run(self, job: Job) -> RoundResult:
        """Runs a job on the workers.

        Results are merged as they arrive. That keeps memory flat, but the last bits of the sum depend on their order.
        """
        result = RoundResult()
        result.program = program = self.prepare(job, result.failures)
        if program is not None:
            kind = "reconstruct" if job.task.reconstructing else "train" if job.task.training else "evaluate"
            aggregator = job.aggregator(program.plan)
            context = AggregationContext(
                job.task.round, program.plan.weights, TablesByPosition(program.plan, job.source)
            )
            for results in self._results(kind, job, program, result.failures):
                result.add(RoundResult.of(results, program, aggregator, context, job.details), aggregator, job.details)
        if result.examples:
            self.note_states(job, result.states)
        return result

    def note_states(self, job: Job, kept: Mapping[Any, ClientState]) -> None:
        """Records a finished job for the final model. `kept` has the states that clients have kept from it."""
        self._hold({**job.states, **kept} if job.task.reconstructing else job.states)
        if job.task.training and self.final.first_round is None:
            self.final.first_round = job.task.round
        if job.task.training:
            self.final.trained_by.update(job.cohort)
            self.final.offer = self._offered
        self._task_queue.final.note(self.final, trained=job.task.training)

    @contextlib.contextmanager
    def fitting(
        self,
        clients: Clients,
        on_wait: Callable[[str, float], None] | None,
        progress: Callable[[], tuple[int, Mapping[Any, ClientState]]],
    ) -> Iterator[None]:
        """Returns the context in which a call of `fit` runs.

        Args:
            on_wait: Is called several times a second with the clients that a task waits for, and the seconds so far.
            progress: Returns the rounds done and the clients' states. Only the server knows if its last round counts.
        """
        self._task_queue.on_wait = on_wait
        try:
            yield
            self._task_queue.final.note(self.final, trained=True)  # even if it resumed with no rounds left
        finally:
            self._task_queue.on_wait = None
            rounds, states = progress()
            self._hold(states)
            if rounds and self._task_queue.has_sites:
                self._keep_for_sites(clients)

    def _keep_for_sites(self, clients: Clients) -> None:
        final = self.final
        final.trained_by.update(clients._ids)
        final.offer = final.offer or self.offer()
        for run in (each.cache.config.run for each in self._task_queue.final.keep_for_sites(final)):
            warnings.warn(
                f"The sites get no model of the run {run.name or run.id!r}, since another run has trained the same "
                "weights. To keep both, give each run a model of its own.",
                ClientWarning,
                stacklevel=2,
            )

    def offer(self) -> offers.Offer:
        """Returns the run as standing sites are asked to approve it now."""
        return self._offers.offer(self._cache.config)

    def _hold(self, states: Mapping[Any, ClientState]) -> None:
        """Records the clients' states that go with the model's current weights."""
        self.final.states = self._task_queue.forks[self._cache.config.run.id][self._fork] = states

    def prepare(self, job: Job, failures: list[Failure]) -> Program | None:
        """Returns the program for the form of data that most workers have, or None if none has data that fits.

        Each worker checks for itself that its own data gives the same plan.
        """
        for form, holders in self._forms(job):
            try:
                program = self._cache.program_for(form, job.task, alone=True)
            except DataError as error:
                problem = f"The server's model cannot take the worker's data ({gist(error)})."
                for client in holders:
                    self._task_queue.refuse(client, Refusal(409, "other_model", problem))
                continue
            self._describe()
            self._task_queue.expect(self.final.expected)
            self._task_queue.tell_refusals()
            return program
        self._explain_no_forms(job, failures)
        return None

    def readings(self, job: Job, failures: list[Failure]) -> Iterator[Reading]:
        if (program := self.prepare(job, failures)) is not None:
            yield from self._results("reads", job, program, failures)

    def gather(self, job: Job, survey: AdaptPass, failures: list[Failure]) -> AdaptResult:
        """Runs one pass of `adapt`. A request for only the form of the data needs no task, since `join` told it."""
        model = self._cache.model
        if self._pages is not None:
            self._pages.refuse_adapt()
        forms = self._forms(job)
        self._task_queue.tell_refusals()
        if not forms:
            self._explain_no_forms(job, failures)
            return AdaptResult()
        if not survey.request.positions:
            return AdaptResult(len(forms[0][1]), forms[0][0])
        total, count = Statistics(layers.adaptable(model), survey.request), 0
        for arrays in self._wait(self.open_survey(job, survey), job.cohort, failures):
            total.merge(arrays)
            count += 1
        return AdaptResult(count, None, total)

    def describe(self, program: Program) -> str:
        return "Clients run on their own workers."

    def _forms(self, job: Job) -> list[tuple[Signature, list[str]]]:
        """Returns each form that the job's data has among the workers, with its clients, commonest first."""
        key = self.data_of(job.clients)
        self._task_queue.final.note(self.final, trained=False)
        self._offer_to_sites(job)
        self._settle_names()
        found: dict[str, tuple[Signature, list[str]]] = {}
        forms = {client: worker.forms[key] for client, worker in self._task_queue.ready().items()}
        for client, form in (forms | (self._pages.forms(key) if self._pages else {})).items():
            if form is not None:
                found.setdefault(repr(form.plain()), (form, []))[1].append(client)
        return sorted(found.values(), key=lambda pair: -len(pair[1]))

    def _offer_to_sites(self, job: Job) -> None:
        """Offers the run to standing sites, and waits for their answers. A site that comes later holds nothing up."""
        task_queue, has_begun, self._has_begun = self._task_queue, self._has_begun, True
        if task_queue.has_sites:
            is_first, self._offered = task_queue.offered is None, self.offer()
            is_due = task_queue.offer(self._offered, job.clients._ids, self._expected())
            if (is_due and not (is_first and has_begun)) or task_queue.ready().keys().isdisjoint(job.clients._ids):
                collecting.approvals(task_queue, job.clients._ids)

    def _expected(self) -> ExpectedWorker:
        """Returns what the run expects of a worker now."""
        if self._described is not None:
            self._describe()
        self._expect(names=self._cache.adapter.names)
        return self.final.expected

    def _explain_no_forms(self, job: Job, failures: list[Failure]) -> None:
        """Records or raises the reason why no worker has data for the job."""
        failures += [Failure(client, why) for client in job.cohort if (why := self._task_queue.why_not(client))]
        if not failures and self.data_of(job.clients) == "validation_data":
            raise DataError(
                "No worker has validation data. Pass it to run_worker as `validation_data=`, or set `validation` in a "
                "site's file."
            )

    def _describe(self) -> AdaptedLayers:
        """Updates the description of the model, and returns what an unadapted worker needs to adapt its own."""
        if self._described is None or self._described[0] is not self._cache.key:
            described = description.of(self._cache.model)
            self._described = self._cache.key, AdaptedLayers.of(self._cache.model, described)
            self._expect(model=described)
        return self._described[1]

    def _expect(self, **changes: Any) -> None:
        self.final.expected = dataclasses.replace(self.final.expected, **changes)

    def _settle_names(self) -> None:
        """Fixes the run's columns, label and classes as those that most workers have, unless they are fixed."""
        self._task_queue.expect(self._expected())  # first, so that refused workers have no vote
        fixed, members = self._cache.adapter.names, sorted(self._task_queue.ready().items())
        votes = collections.Counter((at, tuple(found)) for _, worker in members for at, found in worker.names.items())
        for (place, found), _ in votes.most_common():
            with contextlib.suppress(DataError):
                fixed = names.merged(fixed, {place: found})
        self._cache.adapter.names = fixed
        self._expect(names=fixed)
        self._task_queue.expect(self.final.expected)

    def without_data(self, job: Job) -> set[str]:
        """Returns the clients whose workers have said that they have no data for this job."""
        key = self.data_of(job.clients)
        return {client for client, worker in self._task_queue.ready().items() if worker.forms[key] is None}

    def data_of(self, clients: Clients) -> str:
        """Returns "data" or "validation_data", whichever these clients stand for. They must be this store's."""
        marker = clients[clients._ids[0]]
        if not isinstance(marker, Elsewhere) or marker.store is not self._task_queue:
            raise ArgumentError(
                "With a store as the engine, the data is on the workers. Pass store.clients() as the clients, "
                "and store.clients(validation=True) as `validation_data`."
            )
        if not self._task_queue.is_open:
            raise EngineError("The store has closed. Train inside its `with`, or load the run with another engine.")
        return "validation_data" if marker.validation else "data"

    def _common_fields(self, kind: str, job: Job) -> dict[str, Any]:
        run, data = self._cache.config.run, self.data_of(job.clients)
        if kind in tasks.LEARNING and data != "data":
            raise ArgumentError(
                f"`clients` stands for the sites' validation data, from which the model must not learn ({kind}). Pass "
                "store.clients() here, and store.clients(validation=True) to `evaluate` or as `validation_data`."
            )
        return {"run": run.id, "run_name": run.name, "data": data, "names": self._cache.adapter.names}

    def _results(self, kind: str, job: Job, program: Program, failures: list[Failure]) -> Iterator[Any]:
        return self._wait(self.open_task(kind, job, program), job.cohort, failures)

    def open_task(self, kind: str, job: Job, program: Program) -> OpenTask:
        """Returns the task for a job, ready to be posted."""
        needs_rows = job.aggregator(program.plan).needs_rows()
        by_rows = sorted(returned_by_rows(program.plan, job.task, needs_rows))
        for_pages = self._pages.prepare(job.task, self.data_of(job.clients), program, by_rows) if self._pages else None
        extra = {**self._common_fields(kind, job), "by_readers": by_rows}
        message = tasks.write(kind, job.task, program, self._cache.config, extra)
        # Two loads of one checkpoint share a run id, so workers must be told to keep the states of both.
        forks = self._task_queue.forks[self._cache.config.run.id]
        others = [states for fork, states in forks.items() if fork is not self._fork and states]
        job = dataclasses.replace(job, saved_states=[*job.saved_states, *others])
        return OpenTask(message, self._describe(), job, program, needs_rows, self._versions, self._limits, for_pages)

    def open_survey(self, job: Job, survey: AdaptPass) -> OpenSurvey:
        """Returns the task for one pass of `adapt`, ready to be posted."""
        model, message = self._cache.model, tasks.write_survey(job.task, survey, self._common_fields("adapt", job))
        total = Statistics(layers.adaptable(model), survey.request)
        return OpenSurvey(message, AdaptedLayers.of(model), total, self._limits)

    def _wait(self, open_task: PostedTask, cohort: Sequence[str], failures: list[Failure]) -> Iterator[Any]:
        """Posts a task, and yields its results as they arrive."""
        with contextlib.closing(collecting.results(self._task_queue, open_task, cohort, failures)) as results:
            yield from (result for _, result in results)
        if open_task.afresh:
            warnings.warn(
                f"{tasks.label(open_task.fields)} started afresh for {status.named(sorted(open_task.afresh))}, whose "
                "local weights or other state are lost. A site keeps those with run_worker(directory=...).",
                ClientWarning,
                stacklevel=2,
            )
