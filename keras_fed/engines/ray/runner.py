"""The driver's side of a round on Ray: deals the cohort out, answers the actors' questions, and merges their sums."""

from __future__ import annotations

import dataclasses
import heapq
import itertools
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_fed import _backend
from keras_fed.client.own import Own
from keras_fed.client.trainer import ClientTrainer, Reading, RowSource
from keras_fed.compiler.config import Recipe
from keras_fed.compiler.trace_key import TraceKey
from keras_fed.core.task import Task
from keras_fed.data import examples
from keras_fed.data.clients import Clients
from keras_fed.engines import remote
from keras_fed.engines.contract import Federation
from keras_fed.engines.outcome import Failure, Outcome
from keras_fed.engines.ray import cluster, shipping
from keras_fed.engines.ray.actor import Abandoned, Job, Question, Result
from keras_fed.engines.ray.answers import Answers, not_portable
from keras_fed.engines.ray.pool import Member, Pool
from keras_fed.errors import DataError, EngineError

_ATTEMPTS = 3  # at one share of a round
_NUMBERS = itertools.count()


class RayRunner:
    loads_here, may_drop = False, False

    def __init__(self, federation: Federation, pool: Pool) -> None:
        self._federation, self._pool = federation, pool
        self._versions = remote.Versions()
        self._settings: TraceKey | None = None
        self._model, self._call = b"", -1
        self._usual: dict[tuple[int, bool], dict[str, Question]] = {}  # by actor and kind of task
        self._adapter: Mapping[str, Any] | None = None
        self._populations: list[tuple[Clients, int, dict[Any, int]]] = []  # lazy ones, with a number and known sizes

    def run(self, task: Task, clients: Clients, cohort: Sequence[Any], source: RowSource, records: bool) -> Outcome:
        outcome = Outcome()
        outcome.worker, parts = self._work("run", task, clients, cohort, source, outcome.failures, records)
        for part in parts if outcome.worker else ():
            assert outcome.worker is not None
            weights = outcome.worker.plan.weights
            part.own = {c: {id(weights[i].variable): value for i, value in own.items()} for c, own in part.own.items()}
            if part.totals is not None:
                part.totals.rules = self._federation.rules_for(task, outcome.worker.plan).of
            outcome.add(part)
        if clients._is_lazy:
            self._known(clients)[1].update(zip(outcome.finished, outcome.sizes, strict=True))
        return outcome

    def prepare(
        self, task: Task, clients: Clients, ids: Iterable[Any], source: RowSource, failures: list[Failure]
    ) -> ClientTrainer | None:
        for client in ids:
            if (worker := self._work("prepare", task, clients, [client], source, failures)[0]) is not None:
                return worker
        return None

    def readings(self, task: Task, clients: Clients, source: RowSource, failures: list[Failure]) -> Iterator[Reading]:
        ids = clients._sorted_ids
        step = 1024 * len(self._pool.members())
        for start in range(0, len(ids), step):
            yield from itertools.chain(
                *self._work("readings", task, clients, ids[start : start + step], source, failures)[1]
            )

    def describe(self, worker: ClientTrainer) -> str:
        return "Clients run on Ray's actors."

    def _work(
        self,
        kind: str,
        task: Task,
        clients: Clients,
        ids: Sequence[Any],
        source: RowSource,
        failures: list[Failure],
        records: bool = False,
    ) -> tuple[ClientTrainer | None, list[Any]]:
        """The driver's own worker for what the actors have seen, and their results in the order of their shares."""
        federation, model = self._federation, self._federation.sites.model
        members = self._pool.members()
        if first := self._call != federation.sites.calls:
            self._look_at_model()
        job = Job(kind, task, (), {}, records, self._rates.of_round(task.round), self._adapter, self._call)
        answers = Answers(federation, task, clients, source, self._versions)
        calls = []
        for member, share in zip(members, self._shares(clients, ids, len(members)), strict=False):
            data = self._known(clients)[0] if clients._is_lazy else _in_memory(clients, share, failures)
            share = share if isinstance(data, int) else [client for client in share if client in data]
            own = {c: self._by_position(mine) for c in share if (mine := federation.own_of(task, c))}
            usual = self._usual.get((id(member), task.training), {}).values()
            foreseen = [(question, answers.to(question)) for question in usual]
            calls.append((member, (dataclasses.replace(job, ids=share, own=own, foreseen=foreseen), data)))
        results = self._converse(calls, answers)
        self._adapter = answers.adapter or self._adapter
        if first:  # its trace may have built the model, as it has built the actors' copies
            self._settings = TraceKey.of(model)
        for result in results:
            failures += result.failures
        return answers.worker, [result.value for result in results]

    def _look_at_model(self) -> None:
        """Once per call of the user's, who may have changed it."""
        sites = self._federation.sites
        if self._settings != (settings := TraceKey.of(sites.model)):
            self._model, self._settings = shipping.dumps(sites.model), settings
        self._call, self._rates, self._usual = sites.calls, remote.Rates(sites.model), {}
        self._populations = [(clients, next(_NUMBERS), sizes) for clients, _, sizes in self._populations]  # sent again
        self._positions: dict[int, int] = {}

    def _by_position(self, own: Own) -> Own:
        if not self._positions.keys() >= own.keys():
            self._positions = {id(weight): i for i, weight in enumerate(_backend.weights(self._federation.sites.model))}
        return {self._positions[key]: value for key, value in own.items() if key in self._positions}

    def _note(self, member: Member, job: Job, question: Question, answer: Any) -> None:
        """Every round begins with the same two questions, once an actor has the weights that do not change."""
        if question.method == "agree" or (question.method == "whole" and not any(own for _, own in answer.values())):
            usual = self._usual.setdefault((id(member), job.task.training), {})
            usual[question.method] = question

    def _converse(self, calls: list[tuple[Member, tuple[Job, Any]]], answers: Answers) -> list[Result]:
        ray = cluster.library()
        options = self._federation.sites.main.options
        options = dataclasses.replace(options, recipe=Recipe(options.recipe.algorithm))
        results: dict[int, Result] = {}
        waiting: dict[Any, int] = {}
        attempts, error = [0] * len(calls), None

        def start(number: int) -> None:
            member, (job, data) = calls[number]
            attempts[number] += 1
            model = None if member.model is self._model else (self._model, options)
            try:
                waiting[member.handle.start.remote(job, data, model)] = number
            except TypeError as cause:
                raise not_portable(cause) from cause
            member.model = self._model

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
            self._settings, self._call = None, -1  # the actors start afresh
            raise error
        return [results[number] for number in range(len(calls))]

    def _known(self, clients: Clients) -> tuple[int, dict[Any, int]]:
        known = next((own for own in self._populations if own[0] is clients), None) or (clients, next(_NUMBERS), {})
        self._populations = [*[own for own in self._populations if own is not known][-3:], known]
        return known[1:]

    def _shares(self, clients: Clients, ids: Sequence[Any], count: int) -> list[list[Any]]:
        """Of equal size in examples. A lazy client's size is known once it has run, and taken as typical until then."""
        known = self._known(clients)[1] if clients._is_lazy else {client: _size(clients[client]) for client in ids}
        typical = statistics.fmean(list(filter(None, map(known.get, ids))) or [1])
        sizes = [known.get(client) or typical for client in ids]
        shares: list[tuple[float, int, list[int]]] = [(0, i, []) for i in range(min(count, len(ids)))]
        for at in sorted(range(len(ids)), key=lambda at: -sizes[at]):
            total, i, members = shares[0]
            members.append(at)
            heapq.heapreplace(shares, (total + sizes[at], i, members))
        return [[ids[at] for at in sorted(members)] for _, _, members in sorted(shares, key=lambda share: share[1])]


def _size(data: Any) -> int | None:
    """Roughly, since what a list means is settled only by the model."""
    part = data[min(len(data), 2) - 1] if isinstance(data, tuple) and data else data
    return examples.length(part if isinstance(part, list) else next(iter(tf.nest.flatten(part)), None))


def _in_memory(clients: Clients, ids: Sequence[Any], failures: list[Failure]) -> Clients:
    """A `tf.data.Dataset` cannot leave its process, so its batches do."""
    found = {}
    for client in ids:
        try:
            data = clients[client]
            found[client] = examples.ReadDataset.of(client, data) if isinstance(data, tf.data.Dataset) else data
        except DataError:
            raise
        except Exception as error:
            failures.append(Failure(client, error))
    return clients._like(found)
