"""Checks that clients are not run on initial values in place of the local weights or state that they should have."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from keras_fed.algorithms import payloads
from keras_fed.backends.config import Config
from keras_fed.client.state import NO_STATE, ClientState
from keras_fed.data.clients import Clients, plain_id
from keras_fed.errors import ArgumentError
from keras_fed.updates.transform import as_transform

States = Mapping[Any, ClientState]

WITH_INITIAL_VALUES = "To use the initial values on purpose, wrap the model without them: from_keras(fed.model)."


def keeps_state(config: Config, training: bool) -> bool:
    """Whether a client's result depends on what it has kept from earlier rounds."""
    transforms = (as_transform(transform).keeps_state for transform in config.update_transforms)
    return bool(config.local or (training and (payloads.by_name(config.algorithm, ["client"], {}) or any(transforms))))


def has_weights(state: ClientState) -> bool:
    """Whether a client of a run with local weights has its own, here or on its worker."""
    return bool(state.weights or state.version)


def untrained(states: States, ids: Iterable[Any]) -> list[bool]:
    """For each of these clients, whether it still has the initial values of the local weights."""
    return [not has_weights(states.get(client, NO_STATE)) for client in ids]


def spelling(client: Any) -> str:
    """An id as text, which is the same for 7, 7.0, "7", "007" and b"7"."""
    client = plain_id(client)
    if isinstance(client, tuple):
        return repr([*map(spelling, client)])
    if isinstance(client, float) and client.is_integer():
        client = int(client)
    text = client.decode(errors="replace") if isinstance(client, bytes) else str(client)
    return text.lstrip("0") or "0" if text.isdigit() else text


def check_fit(clients: Clients, states: States, config: Config, has_workers: bool) -> None:
    """Raises if training would start again for a client that has something to go on from."""
    if keeps_state(config, training=True):
        check_types("clients", clients, states)
    if config.local:
        check_within_reach(clients, states, has_workers)


def check_types(argument: str, clients: Collection[Any], known: Collection[Any]) -> None:
    """Raises if a client is new only by the type of its id, as when ids come from a CSV file and a DataFrame."""
    types = _types(clients) | _types(known) if known else ()
    if len(types) < 2 and tuple not in types:
        return
    absent = {spelling(client): client for client in known if client not in clients}
    for client in clients if absent else ():
        twin = absent.get(spelling(client), client)
        if client not in known and (type(twin) is not type(client) or isinstance(client, tuple)) and twin != client:
            raise ArgumentError(
                f"`{argument}` has the client {client!r}, but the run knows it as {twin!r}, so it would not get its "
                f"local weights or state. Give the ids the same type throughout, here {type(twin).__name__}."
            )


def _types(ids: Collection[Any]) -> set[type]:
    return {int} if isinstance(ids, Clients) and isinstance(ids._ids, range) else set(map(type, ids))


def check_within_reach(clients: Collection[Any], states: States, has_workers: bool) -> None:
    """Raises if local weights were trained on workers and the clients now run elsewhere, or the other way round."""
    ids = (c for c in clients if c in states) if len(clients) < len(states) else (c for c in states if c in clients)
    for client in ids:
        state = states[client]
        if has_weights(state) and bool(state.version) != has_workers:
            where = "on its worker" if state.version else "from a simulation, and never travel to a worker"
            raise ArgumentError(
                f"The local weights of client {client!r} are {where}. Load the run with the engine that it had, or fit "
                "them anew with fed.reconstruct(clients)."
            )


def check_trained(argument: str, clients: Iterable[Any], states: States, training: Collection[Any]) -> None:
    """Raises if none of these clients has local weights, or is among those that are `training` to get them."""
    if any(client in training or has_weights(states.get(client, NO_STATE)) for client in clients):
        return
    raise ArgumentError(
        f"No client of `{argument}`, such as {next(iter(clients))!r}, has local weights, so the metrics would be those "
        "of untrained layers. Use the ids of clients that train, or call fed.reconstruct on some of the new clients' "
        f"data first. {WITH_INITIAL_VALUES}"
    )
