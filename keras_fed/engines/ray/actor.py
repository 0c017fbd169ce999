"""The code that runs inside a Ray actor.

An actor cannot call the driver. So it works on a thread, and each of its methods returns either a `Question`, which the
driver answers with the next call, or the final `ShareResult`.
"""

from __future__ import annotations

import dataclasses
import queue
import threading
import traceback
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_fed import backends
from keras_fed.aggregation import Aggregator
from keras_fed.backends.config import Config
from keras_fed.backends.contract import Program
from keras_fed.client.results import Failure
from keras_fed.client.state import ClientState
from keras_fed.client.trainer_cache import TrainerCache
from keras_fed.core.task import Task
from keras_fed.data.batches.signature import Signature
from keras_fed.data.clients import Clients
from keras_fed.engines import remote
from keras_fed.engines.contract import AdaptPass, Job, layout
from keras_fed.engines.ray import cluster, shipping
from keras_fed.engines.round_result import Details
from keras_fed.errors import Error, RoundError, gist


class Shipment(NamedTuple):
    """A model as `shipping.dumps` pickles it, with its config. Each actor gets it once."""

    model: bytes
    config: Config


@dataclasses.dataclass(frozen=True)
class Share:
    """The part of a job that goes to one actor."""

    kind: str  # "run", "prepare", "readings" or "gather"
    task: Task
    details: Details
    rates: Sequence[float]
    adapter: Mapping[str, Any]  # the `DataAdapter`'s state: the columns and classes that the first data fixed
    signature: Signature | None  # a form of data that the actor's program must also accept
    call: int  # counts the user's calls of `fit`, `evaluate` and the like
    ids: Sequence[Any] = ()
    states: Mapping[Any, ClientState] = dataclasses.field(default_factory=dict)
    foreseen: Sequence[tuple[Question, Any]] = ()  # answers to the actor's usual questions, to save round trips
    survey: AdaptPass | None = None


class Question(NamedTuple):
    """An actor's request to the driver, as the name and arguments of a method of `Answers`."""

    method: str
    arguments: tuple[Any, ...]


class ShareResult(NamedTuple):
    """The outcome of a share: its value and the clients that failed, or the error that ended it."""

    value: Any
    failures: list[Failure]
    error: BaseException | None = None


class Actor:
    """Runs shares on a `RemoteExecutor`, and serves as its `WeightSource` by asking the driver."""

    def __init__(self, threads: int) -> None:
        backends.active().processes.limit_threads(threads)
        self._threads = threads
        self._asking = threading.Lock()  # one question at a time, from all of the actor's threads
        self._outgoing: queue.SimpleQueue[Question | ShareResult] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._populations: dict[int, Clients] = {}

    def ready(self) -> None:
        """Does nothing. The driver calls it to learn when Ray has started the actor."""

    def start(self, share: Share, clients: Clients | int, model: Shipment | None) -> Question | ShareResult:
        """Starts work on a share, and returns its first question or its result.

        Args:
            clients: The share's data, or the number of a lazy population, which the actor fetches once.
            model: None if the actor has the current model already.
        """
        threading.Thread(target=self._work, args=(share, clients, model), daemon=True).start()
        return self._outgoing.get()

    def answer(self, value: Any) -> Question | ShareResult:
        """Takes the answer to the last question, and returns the next question or the result."""
        self._answers.put(value)
        return self._outgoing.get()

    def _ask(self, method: str, *arguments: Any) -> Any:
        """Returns the driver's answer to a question, and blocks until it has come."""
        for question, answer in self._foreseen:
            if question.method == method and question.arguments == arguments:
                return answer
        with self._asking:
            self._outgoing.put(Question(method, arguments))
            answer = self._answers.get()
        if isinstance(answer, Abandoned):
            raise answer
        return answer

    def _work(self, share: Share, clients: Clients | int, model: Shipment | None) -> None:
        failures: list[Failure] = []
        self._foreseen = share.foreseen
        try:
            if model is not None:
                self._install(model)
            value = self._do(share, self._population(clients) if isinstance(clients, int) else clients, failures)
            self._outgoing.put(ShareResult(value, [Failure(client, _portable(error)) for client, error in failures]))
        except BaseException as error:
            self._outgoing.put(ShareResult(None, [], _portable(error)))

    def _install(self, shipment: Shipment) -> None:
        model = shipping.loads(shipment.model)
        self._executor = remote.RemoteExecutor(TrainerCache(model, shipment.config), self._threads)
        self._executor.server, self._rates, self._call = self, remote.Rates(model), -1

    def _population(self, number: int) -> Clients:
        """Returns a lazy population by its number. The last four are kept."""
        if number not in self._populations:
            recent = dict(list(self._populations.items())[-3:])
            self._populations = recent | {number: cluster.library().cloudpickle.loads(self._ask("population"))}
        return self._populations[number]

    def _do(self, share: Share, clients: Clients, failures: list[Failure]) -> Any:
        executor, cache = self._executor, self._executor.cache
        if share.call != self._call:
            cache.start_call()
        self._call = share.call
        cache.adapter.restore(share.adapter)
        if share.signature is not None:
            cache.assume(share.signature, share.task)
        self._rates.set(share.rates)
        job = Job(share.task, clients, share.ids, executor, lambda _: self._aggregator, share.states, (), share.details)
        if share.kind == "prepare":
            return executor.prepare(job, failures) is not None
        if share.survey is not None:
            clients_seen, signature, statistics = executor.gather(job, share.survey, failures)
            return clients_seen, signature, statistics and statistics.arrays(), cache.adapter.state()
        if share.kind == "readings":
            return list(executor.readings(job, failures))
        result = executor.run(job)
        failures += result.failures
        return dataclasses.replace(result, program=None, failures=[])

    # The `WeightSource` protocol.

    def agree(self, program: Program) -> Collection[int]:
        adapter = self._executor.cache.adapter.state()
        self._aggregator: Aggregator = self._ask("agree", program.plan.signature, layout(program), adapter)
        return ()

    def whole(self, held: Mapping[int, str | None]) -> remote.Whole:
        return self._ask("whole", held)

    def rows(self, position: int, rows: np.ndarray) -> np.ndarray:
        wanted, at = np.unique(rows, return_inverse=True)  # clients share rows
        return self._ask("rows", position, wanted)[at]

    def squared_norm(self, position: int) -> float:
        return self._ask("squared_norm", position)


class Abandoned(Error):
    """The driver's answer to every question of a job that it has given up. The actor raises it."""


def _portable(error: BaseException) -> BaseException:
    """Returns an error that survives pickling: this one with its traceback as a note, or else a `RoundError`."""
    pickling = cluster.library().cloudpickle
    if not isinstance(error, Error) and error.__traceback__:
        error.add_note(f"On a Ray actor:\n{''.join(traceback.format_tb(error.__traceback__)[-5:])}")
    try:
        return pickling.loads(pickling.dumps(error))
    except Exception:
        return RoundError(gist(error))
