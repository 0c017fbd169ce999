"""The driver's side of a round on Ray: splits the cohort, answers the actors' questions, and merges their sums."""

from __future__ import annotations

import dataclasses
import heapq
import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from keras_fed import keras_internals
from keras_fed.adaptation import layers
from keras_fed.adaptation.request import Statistics
from keras_fed.aggregation import Aggregator
from keras_fed.backends.config import Config
from keras_fed.backends.contract import Program
from keras_fed.client.results import Failure
from keras_fed.client.trainer import Reading
from keras_fed.client.trainer_cache import TrainerCache
from keras_fed.core.task import Task
from keras_fed.data import datasets, examples
from keras_fed.data.batches.signature import Signature
from keras_fed.data.clients import Clients
from keras_fed.engines import remote
from keras_fed.engines.contract import AdaptPass, AdaptResult, Job, PlanChanged, layout
from keras_fed.engines.ray import cluster, shipping
from keras_fed.engines.ray.actor import Abandoned, Question, Share, ShareResult, Shipment
from keras_fed.engines.ray.pool import Pool, PooledActor
from keras_fed.engines.round_result import RoundResult
from keras_fed.errors import DataError, EngineError, gist

_ATTEMPTS = 3  # at one share of a round, if actors die
_STARTS = 5  # of one job, which starts again whenever the driver learns something new about the model or the data
_NUMBERS = itertools.count()


class RayRunner:
    """The `Runner` of the Ray engine."""

    loads_here, has_workers = False, False

    def __init__(self, cache: TrainerCache, pool: Pool) -> None:
        self._cache, self._pool = cache, pool
        self._versions = remote.Versions(cache.read)
        self._shipment: Shipment | None = None
        self._key: Any = None  # the cache's key when the shipment was made
        self._call, self._has_seen_data, self._widened = -1, False, False
        self._usual: dict[tuple[int, bool, bool], dict[str, Question]] = {}  # by actor and kind of task
        self._populations: list[tuple[Clients, int, dict[Any, int]]] = []  # lazy, each with its number and known sizes

    def run(self, job: Job) -> RoundResult:
        result = RoundResult()
        program, parts = self._work("run", job, result.failures)
        if program is not None:
            for part in parts:
                result.add(part, job.aggregator(program.plan), job.details)
        result.program = program
        if job.clients._is_lazy:
            self._known(job.clients)[1].update(result.examples)
        return result

    def prepare(self, job: Job, failures: list[Failure]) -> Program | None:
        for client in job.cohort:
            if (program := self._work("prepare", dataclasses.replace(job, cohort=[client]), failures)[0]) is not None:
                return program
        return None

    def readings(self, job: Job, failures: list[Failure]) -> Iterator[Reading]:
        step = 1024 * len(self._pool.members())
        for start in range(0, len(job.cohort), step):
            part = dataclasses.replace(job, cohort=job.cohort[start : start + step])
            yield from itertools.chain(*self._work("readings", part, failures)[1])

    def gather(self, job: Job, survey: AdaptPass, failures: list[Failure]) -> AdaptResult:
        if not survey.request.positions:
            return self._form(job, survey, failures)
        total, count = Statistics(layers.adaptable(self._cache.model), survey.request), 0
        for result in self._attempt("gather", job, failures, survey)[1]:
            clients, _, arrays, _ = result.value
            failures += result.failures
            count += clients
            if clients:
                total.merge(arrays)
        return AdaptResult(count, None, total)

    def _form(self, job: Job, survey: AdaptPass, failures: list[Failure]) -> AdaptResult:
        """Finds the form of the data from the first client with examples, which fixes the order of columns too."""
        for client in job.cohort:
            (result,) = self._attempt("gather", dataclasses.replace(job, cohort=[client]), failures, survey)[1]
            clients, signature, _, adapter = result.value
            failures += result.failures
            if clients:
                self._cache.adapter.restore(adapter)
                return AdaptResult(clients, signature)
        return AdaptResult()

    def describe(self, program: Program) -> str:
        return "Clients run on Ray's actors."

    def _work(self, kind: str, job: Job, failures: list[Failure]) -> tuple[Program | None, list[Any]]:
        """Runs a job on the actors, and starts it again while the plan changes.

        Returns the driver's own program for the data that the actors have seen, and their results in the order of their
        shares.
        """
        if kind != "prepare" and not self._has_seen_data:  # the first client fixes the order of columns for all actors
            self.prepare(job, [])
        for _ in range(_STARTS):
            try:
                answers, results = self._attempt(kind, job, refused := list[Failure]())
            except PlanChanged as change:
                cause, self._widened, self._usual = change, True, {}
                continue
            failures += [*refused, *(failure for result in results for failure in result.failures)]
            self._has_seen_data |= answers.program is not None
            return answers.program, [result.value for result in results]
        raise DataError(f"Ray's actors cannot agree on one plan: {cause}. Give every client's data the same form.")

    def _attempt(
        self, kind: str, job: Job, failures: list[Failure], survey: AdaptPass | None = None
    ) -> tuple[Answers, list[ShareResult]]:
        """Splits a job into a share for each actor, and runs them once."""
        cache, task, members = self._cache, job.task, self._pool.members()
        shipment = self._look_at_model()
        signature = cache.seen(task) if self._widened else None
        share = Share(
            kind, task, job.details, self._rates.of_round(task.round), cache.adapter.state(), signature, self._call
        )
        answers, calls = Answers(cache, shipment.config, job, self._versions), []
        for member, ids in zip(members, self._shares(job.clients, job.cohort, len(members)), strict=False):
            data = self._known(job.clients)[0] if job.clients._is_lazy else _in_memory(job.clients, ids, failures)
            ids = ids if isinstance(data, int) else [client for client in ids if client in data]
            states = {client: job.states[client] for client in ids if client in job.states}
            foreseen = [(question, answers.to(question)) for question in self._usual_of(member, task).values()]
            calls.append(
                (member, (dataclasses.replace(share, ids=ids, states=states, foreseen=foreseen, survey=survey), data))
            )
        results = self._converse(calls, answers)
        if cache.adapter.names != answers.names:
            self._usual = {}
        return answers, results

    def _look_at_model(self) -> Shipment:
        """Returns the model's shipment, which is made again if the model has changed.

        Lazy populations get new numbers with each of the user's calls, since the function that loads a client may have
        changed too.
        """
        cache = self._cache
        if self._call != cache.calls:
            self._call, self._widened, self._usual = cache.calls, False, {}
            self._populations = [(clients, next(_NUMBERS), sizes) for clients, _, sizes in self._populations]
        if self._shipment is None or self._key != cache.key:
            self._shipment = Shipment(shipping.dumps(cache.model), cache.config.for_clients(cache.model))
            self._key, self._rates, self._usual = cache.key, remote.Rates(cache.model), {}
        return self._shipment

    def _usual_of(self, member: PooledActor, task: Task) -> dict[str, Question]:
        """Returns, by method, the questions that this actor asks at the start of every task of this kind."""
        return self._usual.setdefault((id(member), task.training, task.reconstructing), {})

    def _note(self, member: PooledActor, share: Share, question: Question, answer: Any) -> None:
        """Remembers a question that the actor will ask again, so that its next share can carry the answer.

        Once an actor has the weights that do not change, it begins every round with the same two questions.
        """
        if question.method == "agree" or (question.method == "whole" and not any(v for _, v in answer.values())):
            self._usual_of(member, share.task)[question.method] = question

    def _converse(self, calls: list[tuple[PooledActor, tuple[Share, Any]]], answers: Answers) -> list[ShareResult]:
        """Starts the shares, and answers their questions until all have ended. An actor that dies is replaced."""
        ray = cluster.library()
        results: dict[int, ShareResult] = {}
        waiting: dict[Any, int] = {}
        attempts, error = [0] * len(calls), None

        def start(number: int) -> None:
            member, (share, data) = calls[number]
            attempts[number] += 1
            model = None if member.model is self._shipment else self._shipment
            try:
                waiting[member.handle.start.remote(share, data, model)] = number
            except TypeError as cause:
                raise _not_portable(cause) from cause
            member.model = self._shipment

        try:
            for number in range(len(calls)):
                start(number)
            while waiting:
                (reference,), _ = ray.wait(list(waiting))
                member = calls[number := waiting[reference]][0]
                try:
                    message = ray.get(reference)
                except (
                    ray.exceptions.RayActorError,
                    ray.exceptions.OutOfMemoryError,
                    ray.exceptions.ObjectLostError,
                ) as death:
                    if attempts[number] == _ATTEMPTS:
                        raise EngineError(
                            f"{_ATTEMPTS} actors died in turn on the clients {calls[number][1][0].ids!r:.200}. Look "
                            f"for one that takes too much memory or crashes its process. Ray said: {death}"
                        ) from death
                    self._pool.replace(member)
                    start(number)
                else:
                    if isinstance(message, Question):
                        try:
                            answer = Abandoned() if error else answers.to(message)
                            if not error:
                                self._note(member, calls[number][1][0], message, answer)
                        except Exception as cause:
                            answer, error = Abandoned(), cause
                        waiting[member.handle.answer.remote(answer)] = number
                    else:
                        results[number], error = message, error or message.error
                del waiting[reference]
        except BaseException:  # such as Ctrl-C, which leaves actors in the middle of a job
            self._pool.close()
            raise
        if error is not None:
            self._shipment = None  # the actors start afresh
            raise error
        return [results[number] for number in range(len(calls))]

    def _known(self, clients: Clients) -> tuple[int, dict[Any, int]]:
        """Returns the number of a lazy population, and the sizes of its clients that have run. Four are kept."""
        known = next((each for each in self._populations if each[0] is clients), None) or (clients, next(_NUMBERS), {})
        self._populations = [*[each for each in self._populations if each is not known][-3:], known]
        return known[1:]

    def _shares(self, clients: Clients, ids: Sequence[Any], count: int) -> list[list[Any]]:
        """Splits the clients into at most `count` lists with about the same number of examples.

        A lazy client's size is known only once it has run. Until then it counts as average.
        """
        known = self._known(clients)[1] if clients._is_lazy else {client: _size(clients[client]) for client in ids}
        typical = statistics.fmean(list(filter(None, map(known.get, ids))) or [1])
        sizes = [known.get(client) or typical for client in ids]
        shares: list[tuple[float, int, list[int]]] = [(0, i, []) for i in range(min(count, len(ids)))]
        for at in sorted(range(len(ids)), key=lambda at: -sizes[at]):
            total, i, members = shares[0]
            members.append(at)
            heapq.heapreplace(shares, (total + sizes[at], i, members))
        return [[ids[at] for at in sorted(members)] for _, _, members in sorted(shares, key=lambda share: share[1])]


class Answers:
    """The driver's answers to what actors ask during one job.

    Args:
        config: The config that the actors were sent.

    Attributes:
        program: The driver's own program for the data that the actors have seen.
        names: The names of columns and classes that the actors were sent.
    """

    def __init__(self, cache: TrainerCache, config: Config, job: Job, versions: remote.Versions) -> None:
        self._cache, self._config, self._job, self._versions = cache, config, job, versions
        self.program: Program | None = None
        self.names = cache.adapter.names

    def to(self, question: Question) -> Any:
        return getattr(self, question.method)(*question.arguments)

    def population(self) -> bytes:
        """Returns the job's lazy clients, pickled."""
        try:
            return cluster.library().cloudpickle.dumps(self._job.clients)
        except Exception as error:
            raise _not_portable(error) from error

    def agree(self, signature: Signature, theirs: Mapping[str, Any], adapter: Mapping[str, Any]) -> Aggregator:
        """Checks an actor's plan against the driver's, and returns the aggregator that the actor is to use.

        Raises `PlanChanged`, so that the job starts again, if the actor planned without something that the driver has
        since learnt from this or another actor.
        """
        cache, job = self._cache, self._job
        names, settled = adapter["names"], cache.adapter.names
        if names != self.names and settled not in (self.names, names):
            raise PlanChanged(f"client {signature.source!r} has other columns or classes than another")
        cache.adapter.restore({**adapter, "names": settled if names == self.names else names})
        program = cache.program_for(signature, job.task)
        if cache.config.for_clients(cache.model) != self._config:
            raise PlanChanged("the model has only now been built")
        if theirs != layout(program) or theirs != layout(self.program or program):
            raise PlanChanged(f"for client {signature.source!r}, where {signature}, other weights are sparse")
        self.program = program
        return job.aggregator(program.plan).collector()

    def whole(self, held: Mapping[int, str | None]) -> remote.Whole:
        return self._versions.serve(self._variables(), held)

    def rows(self, position: int, rows: np.ndarray) -> np.ndarray:
        return self._job.source.rows(self._variables()[position], rows)

    def squared_norm(self, position: int) -> float:
        return self._job.source.squared_norm(self._variables()[position])

    def _variables(self) -> list[Any]:
        assert self.program is not None
        return self.program.plan.variables


def _not_portable(error: Exception) -> DataError:
    return DataError(
        f"The clients, or a sampler, transform, algorithm or aggregator, cannot be sent to Ray's actors "
        f"({gist(error)}). Open files, connections and datasets inside the function that needs them, not outside it."
    )


def _size(data: Any) -> int | None:
    """Estimates a client's number of examples. It cannot be exact, since only the model says what a list means."""
    part = data[min(len(data), 2) - 1] if isinstance(data, tuple) and data else data
    return examples.length(part if isinstance(part, list) else next(iter(keras_internals.tree.flatten(part)), None))


def _in_memory(clients: Clients, ids: Sequence[Any], failures: list[Failure]) -> Clients:
    """Returns these clients in a form that can be pickled, with each `tf.data.Dataset` read into its batches."""
    found = {}
    for client in ids:
        try:
            data = clients[client]
            found[client] = datasets.ReadDataset.of(client, data) if datasets.is_dataset(data) else data
        except DataError:
            raise
        except Exception as error:
            failures.append(Failure(client, error))
    return clients._like(found)
