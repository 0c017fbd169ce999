"""Extends `EarlyStopping(restore_best_weights=True)` to the clients' local weights."""

import dataclasses
from typing import Any

import keras

from keras_fed.errors import ArgumentError
from keras_fed.saving.checkpoint import client_states
from keras_fed.server.server import Server


def add(server: Server, callbacks: list[Any]) -> None:
    """Inserts a `BestLocalWeights` after each `EarlyStopping` that restores weights, if the run has local weights."""
    for at, callback in reversed(list(enumerate(callbacks))) if server.config.local else ():
        if not (isinstance(callback, keras.callbacks.EarlyStopping) and callback.restore_best_weights):
            continue
        if server.runner.has_workers:
            raise ArgumentError(
                "`restore_best_weights` would take the global weights back, but not the local weights on the workers, "
                "which would then not fit them. Leave it out."
            )
        callbacks.insert(at + 1, BestLocalWeights(server, callback))


class BestLocalWeights(keras.callbacks.Callback):
    """Notes the local weights of the best round, and brings them back along with the global ones.

    They are kept on the `EarlyStopping`, as its `best_local`, so that a checkpoint stores them with its memory. A
    client that first trained after the best round keeps what it has.
    """

    def __init__(self, server: Server, stopper: Any) -> None:
        super().__init__()
        self._server, self._stopper = server, stopper

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._best_before = self._stopper.best_weights

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._stopper.best_weights is not self._best_before:
            packed = client_states.pack_weights(self._server.state.clients)
            self._stopper.best_local = {"local": packed, "listed": self._server.list_ids.state()}

    def on_train_end(self, logs: Any = None) -> None:
        server, best, kept = self._server, self._stopper.best_weights, getattr(self._stopper, "best_local", None)
        if best is None or kept is None or not server.weights.equal(best):
            return  # Keras 2 goes back only if it has stopped the run
        states, stored = server.state.clients, client_states.unpack_weights(kept["local"])
        ids = server.list_ids.renumbered(kept["listed"])
        stored = {ids.get(client, client): weights for client, weights in stored.items()}
        rewound = {client: dataclasses.replace(states[client], weights=weights) for client, weights in stored.items()}
        server.state = dataclasses.replace(server.state, clients=states.updated(rewound))
