"""Makes sure that each client gets its own local weights and state, and never initial values in their place."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from keras_fed import keras_internals
from keras_fed.algorithms import payloads
from keras_fed.backends.config import Config
from keras_fed.client.state import NO_STATE, ClientState
from keras_fed.data import digest
from keras_fed.data.clients import Clients, plain_id
from keras_fed.errors import ArgumentError, CheckpointError
from keras_fed.updates.transform import as_transform

States = Mapping[Any, ClientState]

WITH_INITIAL_VALUES = "To use the initial values on purpose, wrap the model without them: from_keras(fed.model)."


def keeps_state(config: Config, training: bool) -> bool:
    """Returns whether a client's result depends on what it has kept from earlier rounds."""
    transforms = (as_transform(transform).keeps_state for transform in config.update_transforms)
    return bool(config.local or (training and (payloads.by_name(config.algorithm, ["client"], {}) or any(transforms))))


def has_weights(state: ClientState) -> bool:
    """Returns whether a client of a run with local weights has its own, here or on its worker."""
    return bool(state.weights or state.version)


def untrained(states: States, ids: Iterable[Any]) -> list[bool]:
    """Returns for each of these clients whether it still has the initial values of the local weights."""
    return [not has_weights(states.get(client, NO_STATE)) for client in ids]


def spelling(client: Any) -> str:
    """Returns an id as text, which is the same for 7, 7.0, "7", "007" and b"7"."""
    client = plain_id(client)
    if isinstance(client, tuple):
        return repr([*map(spelling, client)])
    if isinstance(client, float) and client.is_integer():
        client = int(client)
    text = client.decode(errors="replace") if isinstance(client, bytes) else str(client)
    return text.lstrip("0") or "0" if text.isdigit() else text


def check_fit(clients: Clients, states: States, config: Config, has_workers: bool) -> None:
    """Raises if a client that has local weights or state would train without them."""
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
    """Raises unless one of these clients has local weights, or is among the `training` ones and so will get them."""
    if any(client in training or has_weights(states.get(client, NO_STATE)) for client in clients):
        return
    raise ArgumentError(
        f"No client of `{argument}`, such as {next(iter(clients))!r}, has local weights, so the metrics would be those "
        "of untrained layers. Use the ids of clients that train, or call fed.reconstruct on some of the new clients' "
        f"data first. {WITH_INITIAL_VALUES}"
    )


# Clients that come in a list have no ids of their own, so they are recognised by their data.

_FIX = (
    "Pass dicts by client id. If the clients are the same ones in the same order, that is dict(enumerate(clients)). "
    "New clients need new ids."
)


@dataclasses.dataclass(eq=False)
class _ListedClient:
    """One client's data, or only its digest if it is known from a checkpoint."""

    data: Any = None
    stored: str | None = None

    @property
    def arrays(self) -> tuple[int, ...] | None:
        """The `id`s of its arrays, however they are nested."""
        return None if self.data is None else tuple(map(id, keras_internals.tree.flatten(self.data)))

    @functools.cached_property
    def digest(self) -> str | None:
        return self.stored or digest.of(self.data)


class ListIds:
    """Remembers the data of the clients that a run has trained, so that each keeps its id in a later list."""

    def __init__(self) -> None:
        self._known: dict[int, _ListedClient] = {}
        self._held_out: dict[int, _ListedClient] = {}  # the last list of validation data, by id
        self._named: Clients | None = None  # the last clients that trained, if they came with ids

    def identified(
        self, argument: str, clients: Clients, states: Collection[Any], trains: bool, beside: Sequence[int] = ()
    ) -> Clients:
        """Returns the clients under the ids that they had before. A new one has its position, if that is free.

        Args:
            states: The ids of the clients that have local weights or state.
            trains: Whether the call gives these clients local weights or state.
            beside: For validation data, the ids of the list that the same call trains, in its order. A list of that
                length has the same clients in the same order, unless its data shows otherwise.
        """
        if clients._listed is None:
            if trains and not clients._is_lazy:
                self._note_named(only_known=True)
                self._named = clients
            return clients
        self._note_named(only_known=False)
        known = self._known
        if all(i in known and known[i].data is data for i, data in enumerate(clients._listed)):
            return clients
        given = dict(enumerate(map(_ListedClient, clients._listed)))
        found = _matched(given, known)
        if len(beside) == len(given) and all(beside[i] == client for i, client in found.items()):
            found, self._held_out = dict(enumerate(beside)), dict(zip(beside, given.values(), strict=True))
        elif not (found or trains):
            found = _matched(given, self._held_out)
        absent = [i for i in known.keys() - found.values() if i in states or not trains]
        if absent and len(found) < len(given):
            raise ArgumentError(
                f"`{argument}` is a list that has new data at position {min(given.keys() - found)}, and lacks the data "
                f"that client {min(absent)} trained on. So there is no telling whose local weights or state belong to "
                f"whom. {_FIX}"
            )
        ids = _completed(found, given, states)
        if trains:
            known |= {ids[i]: member for i, member in given.items()}
        if all(i == client for i, client in ids.items()):
            return clients
        return clients._like({ids[i]: data for i, data in clients.items()})

    def _note_named(self, only_known: bool) -> None:
        """Notes the data of the last clients that came with ids, since those may be the positions of a list."""
        named: Mapping[Any, Any] = self._named or {}
        self._named = self._named if only_known else None
        ids = [i for i in self._known if i in named] if only_known else [i for i in named if type(i) is int]
        for i in ids:
            if i not in self._known or self._known[i].data is not named[i]:
                self._known[i] = _ListedClient(named[i])

    def state(self) -> list[list[Any]]:
        """Returns each client's id with the digest of its data, for a checkpoint."""
        self._note_named(only_known=True)
        return [[client, member.digest] for client, member in self._known.items() if member.digest]

    def renumbered(self, stored: Collection[Any]) -> dict[Any, int]:
        """Returns the present id of each client in an earlier `state`. A resumed script may list them otherwise."""
        return dict(_matched({client: _ListedClient(stored=digest) for client, digest in stored}, self._known))

    def resumed(self, stored: Collection[Any], states: dict[Any, ClientState]) -> dict[Any, ClientState]:
        """Takes in a checkpoint's `state`, and returns its clients' states under the ids of the script's list."""
        theirs = {client: _ListedClient(stored=digest) for client, digest in stored}
        found = _matched(theirs, self._known)
        new = [i for i in self._known.keys() - found.values() if self._known[i].digest]
        if new and (absent := [i for i in theirs.keys() - found if i in states]):
            raise CheckpointError(
                f"The list of clients has new data at position {min(new)}, and lacks the data that client "
                f"{min(absent)} of the checkpoint trained on. So there is no telling whose local weights or state "
                f"belong to whom. {_FIX}"
            )
        ids = _completed(found, {**theirs, **{i: None for i in states if type(i) is int}}, self._known)
        self._known = {ids[i]: member for i, member in theirs.items()} | self._known
        return {ids.get(client, client): state for client, state in states.items()}


def _matched(given: Mapping[int, _ListedClient], known: Mapping[int, _ListedClient]) -> dict[int, int]:
    """Maps given positions to known ids: by identical arrays, and then by equal values. Equal clients keep order."""
    found: dict[int, int] = {}
    key: Callable[[_ListedClient], Any]
    for key in operator.attrgetter("arrays"), operator.attrgetter("digest"):
        left = sorted(given.keys() - found)
        free: dict[Any, collections.deque[int]] = collections.defaultdict(collections.deque)
        for client in sorted(known.keys() - found.values()) if left else ():
            free[key(known[client])].append(client)
        free.pop(None, None)
        for i in left if free else ():
            if twins := free.get(key(given[i])):
                found[i] = twins.popleft()
    return found


def _completed(found: Mapping[int, int], given: Collection[int], others: Collection[Any]) -> dict[int, int]:
    """Adds an id for each client without a match: its position if that is free, or else an unused number."""
    taken = set(found.values())
    unused = (i for i in itertools.count() if i not in taken and i not in others and (i in found or i not in given))
    return {i: found[i] if i in found else next(unused) if i in taken else i for i in given}
