"""The loop of `fit` and the course of an evaluation, as callbacks see them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any

import keras

from keras_fed.callbacks._listeners import Listeners
from keras_fed.callbacks._progress import Progress
from keras_fed.data.batching import Batching
from keras_fed.data.clients import Clients
from keras_fed.server.sampling import Cohorts
from keras_fed.server.server import Server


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
        server, listeners = self.server, self.listeners
        history = next((c for c in listeners.all if isinstance(c, keras.callbacks.History)), None)
        if history is None:
            history = keras.callbacks.History()
            listeners.all.append(history)
        if verbose:
            listeners.all.append(Progress())
        if rounds and not server.model.built and self.cohorts.size:  # callbacks may look at the weights from the start
            server.build(self.clients, self.batching, self.cohorts(server.round))
        listeners.attach(fed, verbose=verbose, epochs=server.round + rounds, steps=1, rounds=rounds)
        server.model.stop_training = False
        logs: dict[str, Any] = {}
        listeners.tell("on_train_begin", {})
        for _ in range(rounds):
            logs = self._round(server.round)
            if server.model.stop_training:
                break
        listeners.tell("on_train_end", logs)
        return history

    def _round(self, index: int) -> dict[str, Any]:
        listeners = self.listeners
        listeners.tell("on_epoch_begin", index, {})
        listeners.tell("on_train_batch_begin", 0, {})
        frequency = self.validation_freq
        due = (index + 1) % frequency == 0 if isinstance(frequency, int) else index + 1 in frequency
        validation = self.validation if due else None
        guard = listeners.transforming or validation is not None
        with self.server.training_round(
            self.clients, self.cohorts(index), self.batching, self.min_clients, listeners.transforming, guard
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
    listeners.tell("on_test_begin", {})
    listeners.tell("on_test_batch_begin", 0, {})
    logs = listeners.transform(server.evaluate(clients, batch_size, listeners.transforming), index, phase)
    listeners.tell("on_test_batch_end", 0, dict(logs))
    listeners.tell("on_test_end", dict(logs))
    return logs
