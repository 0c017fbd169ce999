"""Lets the user read and set one client's local weights, and predict with them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.backends.common.plan import num_bytes
from keras_fed.client.state import NO_STATE, ClientState, LocalRows, as_whole
from keras_fed.core.rows import as_matrix
from keras_fed.data.clients import Clients, plain_id
from keras_fed.errors import ArgumentError, ArgumentTypeError, ModelError, suggestion
from keras_fed.server import ownership
from keras_fed.server.server import Server
from keras_fed.server.weights.store import Overlay

_SMALL_BYTES = 2**22  # of a table that is quicker to write whole than to find the rows that a prediction reads


def get(server: Server, client: Any) -> list[np.ndarray]:
    """Returns copies of the client's local weights."""
    held = trained_state(server, client).weights
    return [np.array(as_whole(held.get(i), server.weights.read(weight))) for i, weight in local_weights(server).items()]


def put(server: Server, client: Any, given: Sequence[Any]) -> None:
    """Checks these values, and stores them as the client's local weights."""
    client, local = _checked_id(server, client), local_weights(server)
    if not all(layer.built for layer in keras_internals.layers(server.model)) and not local:
        raise ModelError("The model has no weights yet. Call fed.build(clients) or fed.fit first.")
    shapes = [tuple(weight.shape) for weight in local.values()]
    received = [np.shape(value) for value in given] if isinstance(given, list | tuple) else type(given).__name__
    if received != shapes:
        raise ArgumentError(
            f"Expected a list of arrays with the shapes {shapes}, for the local weights "
            f"{[keras_internals.path(weight) for weight in local.values()]}. Received: {received}."
        )
    weights = {i: _as_kept(server, value, weight) for (i, weight), value in zip(local.items(), given, strict=True)}
    state = dataclasses.replace(server.state.clients.get(client, NO_STATE), weights=weights, version=None)
    server.state = dataclasses.replace(server.state, clients=server.state.clients.updated({client: state}))


@contextlib.contextmanager
def in_model(server: Server, client: Any, inputs: Any = None) -> Iterator[None]:
    """Gives the model this client's local weights until the block ends.

    Args:
        client: May be None only if no client has local weights of its own.
        inputs: If given, the model will only predict on these, so rows that they do not read need not be written.
    """
    if client is None:
        _check_needs_no_client(server)
        yield
        return
    held, local = trained_state(server, client).weights, local_weights(server)
    overlays = [Overlay(local[i], value, _differing_rows(server, local[i], value, inputs)) for i, value in held.items()]
    with server.weights.overlaid(overlays):
        yield


def _check_needs_no_client(server: Server) -> None:
    if not server.config.local or not (server.state.clients or (server.round and _are_trainable(server))):
        return
    how = "Only the model that kf.run_worker returns has a client's own"
    if not server.runner.has_workers:
        how = "Say whose to use with `client=id`"
    raise ArgumentError(
        "The model has local weights, and holds only their initial values, which no client has trained. "
        f"{how}. {ownership.WITH_INITIAL_VALUES}"
    )


def check_evaluable(server: Server, argument: str, clients: Clients, training: Clients | None = None) -> None:
    """Raises if an evaluation would miss the clients' local weights. `training` are the clients of its `fit`."""
    if not server.config.local:
        return
    states = server.state.clients
    ownership.check_types(argument, clients, states)
    ownership.check_within_reach(clients, states, server.runner.has_workers)
    if training is not None:
        ownership.check_types(argument, clients, training)
    may_join = training is not None and clients._is_elsewhere
    if (states or training) and _are_trainable(server) and not may_join:
        ownership.check_trained(argument, clients, states, training or ())


def _are_trainable(server: Server) -> bool:
    """Returns whether training changes any local weight. For an unbuilt model, it is assumed to."""
    return not server.model.built or any(weight.trainable for weight in local_weights(server).values())


def _differing_rows(server: Server, weight: Any, value: np.ndarray | LocalRows, inputs: Any) -> np.ndarray | None:
    """Returns the rows of the client's table that must be written into the model, or None for all of them."""
    if not isinstance(value, LocalRows):
        return None
    if value.scale == 1 and not value.spans:
        return value.rows
    if inputs is None or num_bytes(weight) <= _SMALL_BYTES:
        return None
    return backends.active().probes.rows_for_prediction(
        server.model, inputs, weight, list(local_weights(server).values())
    )


def _as_kept(server: Server, given: Any, weight: Any) -> np.ndarray | LocalRows:
    """Returns a value as a client's state holds it. If most rows are the model's, only the others are kept."""
    initial = server.weights.read(weight)
    try:
        value = np.array(given, initial.dtype)
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"The values for {keras_internals.path(weight)!r} must be numbers.") from None
    if (np.isfinite(initial) & ~np.isfinite(value)).any():
        raise ArgumentError(
            f"The values for {keras_internals.path(weight)!r} hold NaN or infinity. Pass finite numbers."
        )
    if value.ndim < 2:
        return value
    rows = np.flatnonzero(as_matrix(value != initial).any(axis=1))
    return LocalRows(rows, value[rows]) if 2 * len(rows) < len(value) else value


def local_weights(server: Server) -> dict[int, Any]:
    """Returns the model's local weights, by position."""
    weights = keras_internals.weights(server.model)
    return {i: weights[i] for i in server.config.local(server.model)}


def _checked_id(server: Server, client: Any) -> Any:
    """Returns the id in its plain form. Raises if this server cannot have a client's local weights."""
    server.look_at_model()
    if not server.config.local:
        raise ArgumentError(
            "The run has no `local_weights`, so all clients have the same model, and none needs to be named. For "
            "weights that stay with each client, use from_keras(local_weights=...)."
        )
    if server.runner.has_workers:
        raise ArgumentError(
            f"The local weights of client {client!r} are on its worker, where kf.run_worker returns the model that "
            "has them. The server has only their initial values."
        )
    try:
        hash(plain_id(client))
    except TypeError:
        raise ArgumentTypeError(f"Expected the id of one client. Received: {client!r:.80}.") from None
    return plain_id(client)


def trained_state(server: Server, client: Any) -> ClientState:
    """Returns what the client keeps. An unknown id is an error, or a misspelt one would get the initial values."""
    state = server.state.clients.get(_checked_id(server, client), NO_STATE)
    ownership.check_within_reach([plain_id(client)], server.state.clients, has_workers=False)
    if not state.weights:
        raise ArgumentError(
            f"Client {client!r} has no local weights here.{suggestion(client, server.state.clients)} Name one that "
            "took part in fit, or give it some with fed.reconstruct or fed.set_local_weights."
        )
    return state
