"""The loop of `fit` and the course of an evaluation, as callbacks see them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import keras

from keras_fed import _backend
from keras_fed.callbacks._history import History
from keras_fed.callbacks._listeners import Listeners
from keras_fed.callbacks._progress import Progress
from keras_fed.compiler import option_checks
from keras_fed.core.task import Batching
from keras_fed.data.clients import Clients
from keras_fed.data.lazy import Lazy, ReadAhead
from keras_fed.engines.local import WINDOW
from keras_fed.server.sampling import Cohorts
from keras_fed.server.server import Server

Source = Callable[[int], tuple[Clients, Sequence[Any]]]  # for a round: where to get clients' data, and its cohort


@dataclasses.dataclass(frozen=True)
class Fit:
    server: Server
    listeners: Listeners
    clients: Clients
    cohorts: Cohorts
    batching: Batching
    min_clients: int
    validation: Clients | None
    validation_freq: int | Collection[int]

    def run(self, fed: Any, rounds: int, verbose: int) -> keras.callbacks.History:
        checkpoint = self.listeners.checkpoint
        if checkpoint is None:
            return self._run(fed, rounds, verbose)
        batching, loss = self.batching, _backend.compile_arguments(self.server.model).get("loss")
        settings: dict[str, Any] = {
            "batch_size": batching.batch_size,
            "local_epochs": batching.epochs,
            "shuffle": batching.shuffle,
        }
        settings |= {"loss": loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)}
        settings |= {} if self.clients._is_elsewhere else {"clients": len(self.clients)}
        with checkpoint._resuming(self.server, rounds, settings, self.listeners.all, verbose) as left:
            return self._run(fed, left, verbose)

    def _run(self, fed: Any, rounds: int, verbose: int) -> keras.callbacks.History:
        server, listeners = self.server, self.listeners
        option_checks.check_client_optimizer(server.model)
        server.optimizer.begin_fit()
        server.start_fit(self.clients, self.batching)
        history = next((c for c in listeners.all if isinstance(c, keras.callbacks.History)), None)
        if history is None:
            history = History()
            listeners.all.append(history)
        if verbose:
            listeners.all.append(Progress())
        if (
            rounds and not server.model.built and self.cohorts.known_ahead
        ):  # callbacks may look at the weights from the start
            server.build(self.clients, self.batching, self.cohorts(server.round))
        listeners.attach(fed, verbose=verbose, epochs=server.round + rounds, steps=1, rounds=rounds)
        server.model.stop_training = False
        logs: dict[str, Any] = {}
        listeners.tell("on_train_begin", {})
        with self._source(server.round, server.round + rounds) as source:
            for _ in range(rounds):
                logs = self._round(server.round, source)
                if server.model.stop_training:
                    break
        server.optimizer.end_fit()
        listeners.tell("on_train_end", logs)
        return history

    @contextlib.contextmanager
    def _source(self, first: int, end: int) -> Iterator[Source]:
        if not (self.clients._prefetches and self.server.runner.loads_here and self.cohorts.known_ahead):
            yield self._as_it_comes
            return
        with contextlib.closing(ReadAhead(self.clients)) as loader:
            loaded = self.clients._like(Lazy(self.clients._ids, loader.load))

            def source(index: int) -> tuple[Clients, Sequence[Any]]:
                cohort = self.cohorts(index)
                if len(cohort) <= WINDOW:  # a larger one is loaded in parts, to keep memory flat
                    for coming in range(index if index == first else index + 1, min(index + 2, end)):
                        loader.expect(ahead if len(ahead := self.cohorts(coming)) <= WINDOW else [])
                return loaded, cohort

            yield source

    def _as_it_comes(self, index: int) -> tuple[Clients, Sequence[Any]]:
        clients = self.cohorts.population()
        self.server.count_heat(clients, self.batching)
        return clients, self.cohorts(index)

    def _round(self, index: int, source: Source) -> dict[str, Any]:
        listeners = self.listeners
        listeners.round = index
        listeners.tell("on_epoch_begin", index, {})
        listeners.tell("on_train_batch_begin", 0, {})
        frequency = self.validation_freq
        due = (index + 1) % frequency == 0 if isinstance(frequency, int) else index + 1 in frequency
        validation = self.validation if due else None
        guard = listeners.transforming or validation is not None
        with self.server.training_round(
            *source(index), self.batching, self.min_clients, listeners.need_clients, guard
        ) as report:
            logs = listeners.transform(report, index, "train")
            listeners.tell("on_train_batch_end", 0, dict(logs))
            if validation is not None:
                results = evaluate(self.server, listeners, validation, self.batching.batch_size, index, "val")
                logs |= {f"val_{name}": value for name, value in results.items()}
        listeners.tell("on_epoch_end", index, logs)
        return logs


def evaluate(
    server: Server, listeners: Listeners, clients: Clients, batch_size: int, index: int, phase: str
) -> dict[str, Any]:
    listeners.round = index
    listeners.tell("on_test_begin", {})
    listeners.tell("on_test_batch_begin", 0, {})
    logs = listeners.transform(server.evaluate(clients, batch_size, listeners.need_clients), index, phase)
    listeners.tell("on_test_batch_end", 0, dict(logs))
    listeners.tell("on_test_end", dict(logs))
    return logs
