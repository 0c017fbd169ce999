"""What runs inside an actor. It has no way to call the driver, so each of its calls returns a question or a result."""

from __future__ import annotations

import dataclasses
import queue
import threading
import traceback
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_fed import _backend
from keras_fed.aggregation.choice import Rules
from keras_fed.client.data_adapter import DataAdapter
from keras_fed.client.own import Own
from keras_fed.client.trainer import ClientTrainer
from keras_fed.client.trainer_cache import Options, Sites
from keras_fed.core.task import Task
from keras_fed.data.clients import Clients
from keras_fed.engines import remote
from keras_fed.engines.contract import Federation
from keras_fed.engines.outcome import Failure
from keras_fed.engines.ray import cluster, shipping
from keras_fed.errors import Error, RoundError, gist


@dataclasses.dataclass(frozen=True)
class Job:
    kind: str  # "run", "prepare" or "readings"
    task: Task
    ids: Sequence[Any]
    own: Mapping[Any, Own]  # here weights go by their position
    records: bool
    rates: Sequence[float]
    adapter: Mapping[str, Any] | None  # what other actors have settled from their data
    call: int  # goes up with each call of the user's
    foreseen: Sequence[tuple[Question, Any]] = ()  # answers to what the actor asked last time, to save it the wait


class Question(NamedTuple):
    """A call of a method of the driver's `Answers`."""

    method: str
    arguments: tuple[Any, ...]


class Result(NamedTuple):
    value: Any
    failures: list[Failure]
    error: BaseException | None = None


class Actor:
    def __init__(self, threads: int) -> None:
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        self._threads = threads
        self._asking = threading.Lock()  # lanes take turns
        self._outgoing: queue.SimpleQueue[Question | Result] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._populations: dict[int, Clients] = {}

    def ready(self) -> None:
        """Returns once the actor has its place."""

    def start(self, job: Job, clients: Clients | int, model: tuple[bytes, Options] | None) -> Question | Result:
        """`clients` is the cohort's data, or the number of a lazy source, which is asked for once."""
        threading.Thread(target=self._work, args=(job, clients, model), daemon=True).start()
        return self._outgoing.get()

    def answer(self, value: Any) -> Question | Result:
        self._answers.put(value)
        return self._outgoing.get()

    def _ask(self, method: str, *arguments: Any) -> Any:
        for question, answer in self._foreseen:
            if question.method == method and question.arguments == arguments:
                return answer
        with self._asking:
            self._outgoing.put(Question(method, arguments))
            answer = self._answers.get()
        if isinstance(answer, Abandoned):
            raise answer
        return answer

    def _work(self, job: Job, clients: Clients | int, model: tuple[bytes, Options] | None) -> None:
        failures: list[Failure] = []
        self._foreseen = job.foreseen
        try:
            if model is not None:
                self._install(*model)
            value = self._do(job, self._population(clients) if isinstance(clients, int) else clients, failures)
            self._outgoing.put(Result(value, [Failure(client, _portable(error)) for client, error in failures]))
        except BaseException as error:
            self._outgoing.put(Result(None, [], _portable(error)))

    def _install(self, content: bytes, options: Options) -> None:
        model = shipping.loads(content)
        self._own: dict[Any, Own] = {}
        self._rules, self._call = Rules(), -1
        recipe = dataclasses.replace(
            options.recipe,
            wants_dense=lambda weight: self._choices(weight)[0],
            is_local=lambda weight: self._choices(weight)[1],
        )
        self._chosen: dict[int, tuple[bool, bool]] = {}
        self._sites = Sites(model, dataclasses.replace(options, recipe=recipe), DataAdapter(model))
        self._outpost = remote.RemoteExecutor(Federation(self._sites, lambda _: self._rules, self._own), self._threads)
        self._outpost.line, self._rates = self, remote.Rates(model)

    def _choices(self, weight: Any) -> tuple[bool, bool]:
        """Whether it was asked to be dense, and whether it is local. Only the driver knows, once its model is built."""
        if id(weight) not in self._chosen:
            signature = self._sites.of(self._task).signature(self._task)
            self._chosen = dict(
                zip(map(id, _backend.weights(self._sites.model)), self._ask("choices", signature), strict=False)
            )
        return self._chosen.get(id(weight), (False, False))

    def _population(self, number: int) -> Clients:
        if number not in self._populations:
            recent = dict(list(self._populations.items())[-3:])
            self._populations = recent | {number: cluster.library().cloudpickle.loads(self._ask("population"))}
        return self._populations[number]

    def _do(self, job: Job, clients: Clients, failures: list[Failure]) -> Any:
        if job.call != self._call:
            self._sites.refresh()
        if job.adapter is not None:
            self._sites.adapter.restore(job.adapter)
        self._call, self._task, self._held = job.call, job.task, job.own
        self._rates.set(job.rates)
        if job.kind == "prepare":
            return self._outpost.prepare(job.task, clients, job.ids, self._outpost, failures) is not None
        if job.kind == "readings":
            return list(self._outpost.readings(job.task, clients._only(list(job.ids)), self._outpost, failures))
        outcome = self._outpost.run(job.task, clients, job.ids, self._outpost, job.records)
        failures += outcome.failures
        if outcome.totals is not None:
            outcome.totals.merge()
        if outcome.worker is not None:
            positions = {id(weight.variable): i for i, weight in enumerate(outcome.worker.plan.weights)}
            outcome.own = {c: {positions[key]: value for key, value in own.items()} for c, own in outcome.own.items()}
        return dataclasses.replace(outcome, worker=None, failures=[])

    # The outpost's line.

    def agree(self, worker: ClientTrainer) -> None:
        self._rules = self._ask("agree", worker.plan.signature, remote.layout(worker), self._sites.adapter.state())
        weights = worker.plan.weights
        self._own.clear()
        self._own |= {c: {id(weights[i].variable): value for i, value in own.items()} for c, own in self._held.items()}

    def whole(self, held: Mapping[int, str | None]) -> remote.Whole:
        return self._ask("whole", held)

    def rows(self, position: int, rows: np.ndarray) -> np.ndarray:
        wanted, at = np.unique(rows, return_inverse=True)  # clients share rows
        return self._ask("rows", position, wanted)[at]

    def squared_norm(self, position: int) -> float:
        return self._ask("squared_norm", position)


class Abandoned(Error):
    """The answer to every question of a job that the driver has given up."""


def _portable(error: BaseException) -> BaseException:
    pickling = cluster.library().cloudpickle
    if not isinstance(error, Error) and error.__traceback__:
        error.add_note(f"On a Ray actor:\n{''.join(traceback.format_tb(error.__traceback__)[-5:])}")
    try:
        return pickling.loads(pickling.dumps(error))
    except Exception:
        return RoundError(gist(error))
