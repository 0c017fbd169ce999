"""Gives the clients of a list their ids. They have no names, so they are recognised by their data."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_fed.client.state import ClientState
from keras_fed.data import digest
from keras_fed.data.clients import Clients
from keras_fed.errors import ArgumentError, CheckpointError

_FIX = (
    "Pass dicts by client id. If the clients are the same ones in the same order, that is dict(enumerate(clients)). "
    "New clients need new ids."
)


@dataclasses.dataclass(eq=False)
class _Member:
    """One client's data, or only its digest if it is known from a checkpoint."""

    data: Any = None
    stored: str | None = None

    @property
    def arrays(self) -> tuple[int, ...] | None:
        """The identities of its arrays, in whatever tuples they are."""
        return None if self.data is None else tuple(map(id, tf.nest.flatten(self.data)))

    @functools.cached_property
    def digest(self) -> str | None:
        return self.stored or digest.of(self.data)


class ListIds:
    """Remembers the data of the clients that a run has trained, so that each keeps its id in a later list."""

    def __init__(self) -> None:
        self._known: dict[int, _Member] = {}
        self._held_out: dict[int, _Member] = {}  # the last list of validation data, by id
        self._named: Clients | None = None  # the last clients that trained, if they came with ids

    def identified(
        self, argument: str, clients: Clients, states: Collection[Any], trains: bool, beside: Sequence[int] = ()
    ) -> Clients:
        """Returns the clients under the ids that they had before. A new one has its position, if that is free.

        Args:
            states: The ids of the clients that keep something.
            trains: Whether the call gives these clients something to keep.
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
        given = dict(enumerate(map(_Member, clients._listed)))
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
                self._known[i] = _Member(named[i])

    def state(self) -> list[list[Any]]:
        """For a checkpoint: pairs of an id and the digest of that client's data."""
        self._note_named(only_known=True)
        return [[client, member.digest] for client, member in self._known.items() if member.digest]

    def renumbered(self, stored: Collection[Any]) -> dict[Any, int]:
        """Returns the present id of each client in an earlier `state`. A resumed script may list them otherwise."""
        return dict(_matched({client: _Member(stored=digest) for client, digest in stored}, self._known))

    def resumed(self, stored: Collection[Any], states: dict[Any, ClientState]) -> dict[Any, ClientState]:
        """Takes in a checkpoint's `state`, and returns its clients' states under the ids of the script's list."""
        theirs = {client: _Member(stored=digest) for client, digest in stored}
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


def _matched(given: Mapping[int, _Member], known: Mapping[int, _Member]) -> dict[int, int]:
    """Pairs members that hold the very same arrays, and then those with equal values. Twins keep their order."""
    found: dict[int, int] = {}
    key: Callable[[_Member], Any]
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
    """Adds an id for each member without a match: its own if that is free, or else one that nobody has."""
    taken = set(found.values())
    unused = (i for i in itertools.count() if i not in taken and i not in others and (i in found or i not in given))
    return {i: found[i] if i in found else next(unused) if i in taken else i for i in given}
