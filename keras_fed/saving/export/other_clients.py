"""Keeps the ids of other clients out of one client's export."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_fed import backends, keras_internals
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.tensorflow.probes.id_reads import GraphIdReads, trace_ids
from keras_fed.backends.tensorflow.tracing.graph import Output
from keras_fed.client.state import ClientState, trained_rows
from keras_fed.errors import ModelError
from keras_fed.server import personal
from keras_fed.server.ownership import spelling
from keras_fed.server.server import Server

_SAMPLE = 200  # clients whose rows are looked at, to tell a table of users from one of items


@dataclasses.dataclass(frozen=True)
class _VocabularyUse:
    """One of the model's vocabularies, with the evidence on whether it lists clients.

    Attributes:
        numbers: The number of each word.
        trained: For each client, the words whose rows it has trained in local tables. A client that has trained no such
            row is left out.
    """

    handle: Output
    columns: list[str]
    gets_one_id: bool
    numbers: dict[Any, Any]
    spellings: set[str]
    trained: dict[Any, set[Any]]

    def has_a_word_per_client(self) -> bool:
        words = [word for each in self.trained.values() for word in each]
        return bool(self.trained) and max(map(len, self.trained.values())) <= 1 and len(set(words)) == len(words)

    def is_trained_by_name(self) -> bool:
        return any(spelling(client) in map(spelling, words) for client, words in self.trained.items())


class _OwnWords:
    """Stands in for a hash table, and holds only a few of its words."""

    def __init__(self, table: Any, numbers: Mapping[Any, Any]) -> None:
        self._numbers, self._size, self._unknown = numbers, int(table.size()), int(tf_internals.default_of(table))
        self.key_dtype, self.value_dtype = table.key_dtype, table.value_dtype

    def size(self, name: str | None = None) -> tf.Tensor:
        return tf.constant(self._size, tf.int64)

    def lookup(self, keys: Any, name: str | None = None) -> Any:
        if isinstance(keys, tf.SparseTensor | tf.RaggedTensor):
            return keys.with_values(self.lookup(keys.values))
        found = tf.fill(tf.shape(keys), tf.constant(self._unknown, self.value_dtype))
        for word, number in self._numbers.items():
            found = tf.where(tf.equal(keys, word), tf.constant(number, self.value_dtype), found)
        return found

    __getitem__ = lookup


def left_out(server: Server, client: Any) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which the model's vocabularies of users know only this client. For None it does nothing."""
    if client is None:
        return contextlib.nullcontext()
    personal.trained_state(server, client)
    traced = trace_ids(server.model, server.signature, keras_internals.weights(server.model))
    if traced is None:  # a model that cannot be traced cannot be exported either
        return contextlib.nullcontext()
    states = server.state.clients
    sample = {c: states[c] for c in (client, *itertools.islice(states, _SAMPLE))}
    lookups = [_described(server, traced, handle, sample) for handle in traced.lookups(traced.graph.outputs)]
    users = _of_users(server, lookups, has_other_inputs=len(traced.columns(traced.graph.outputs)) > 1)
    own = {spelling(client), *(spelling(word) for lookup in users for word in lookup.trained.get(client, ()))}
    kept = [{word: n for word, n in lookup.numbers.items() if spelling(word) in own} for lookup in users]
    return _replaced(server, [traced.captured[lookup.handle] for lookup in users], kept)


def _described(
    server: Server, traced: GraphIdReads, handle: Output, states: Mapping[Any, ClientState]
) -> _VocabularyUse:
    """Reads one vocabulary, and finds the words whose rows these clients have trained."""
    (words, numbers), columns = traced.vocabulary(handle), traced.columns_of(handle)
    trained: dict[Any, set[Any]] = {}
    for i, weight in personal.local_weights(server).items():
        found, initial = traced.word_rows(i, handle, words), backends.active().variables.read(weight)
        by_row, unknown = dict(zip(found.rows.tolist(), found.words.tolist(), strict=True)), set(found.unknown_rows)
        for client, state in states.items() if by_row else ():
            for row in trained_rows(state.weights[i], initial).tolist() if i in state.weights else ():
                if row in by_row or row in unknown:
                    trained.setdefault(client, set()).update([by_row[row]] if row in by_row else [])
    by_word = dict(zip(words.tolist(), numbers.tolist(), strict=True))
    return _VocabularyUse(handle, columns, traced.gets_one_id(handle), by_word, set(map(spelling, by_word)), trained)


def _of_users(server: Server, lookups: Sequence[_VocabularyUse], has_other_inputs: bool) -> list[_VocabularyUse]:
    """Returns the vocabularies that list clients, and raises if the model needs other clients' ids.

    It goes by the strongest evidence that there is, since items may be numbered just like users.
    """
    clients = set(map(spelling, server.state.clients))
    names = {client for client in clients if not client.isdigit()}
    client_column = (server.cache.adapter.state()["table"] or [None])[0]

    def lists_names(lookup: _VocabularyUse) -> bool:
        return 2 * len(names & lookup.spellings) > len(names)

    scalars = [lookup for lookup in lookups if lookup.gets_one_id]
    personal_ones = [lookup for lookup in scalars if lookup.has_a_word_per_client()]
    of_client_column = [lookup for lookup in lookups if f"input {client_column!r}" in lookup.columns]
    named = [lookup for lookup in personal_ones if lookup.is_trained_by_name()]
    users = [*of_client_column, *named]
    if not users and has_other_inputs:
        others = [lookup for lookup in scalars if lookup.has_a_word_per_client() or not lookup.trained]
        same = [lookup for lookup in others if lookup.spellings == clients]
        users = [*filter(lists_names, others)] or personal_ones or same * (len(same) == 1)
    columns = {name for lookup in users for name in lookup.columns}
    users = [lookup for lookup in lookups if columns.intersection(lookup.columns)]
    for lookup in lookups:
        is_user = any(lookup is user for user in users)
        is_shared = len(lookup.columns) > 1 and lookup.is_trained_by_name() and lists_names(lookup)
        if is_shared or (is_user and len(lookup.columns) > 1) or (users and not is_user and lists_names(lookup)):
            raise ModelError(
                f"The export would name other clients: the model looks {' and '.join(lookup.columns)} up in a "
                "vocabulary that lists them. Give the client's own id a lookup of its own, and look up other users' "
                "ids outside the model."
            )
    return users


@contextlib.contextmanager
def _replaced(server: Server, handles: Sequence[tf.Tensor], kept: Sequence[Mapping[Any, Any]]) -> Iterator[None]:
    """Replaces the hash table behind each handle, for the block, with one that has only the `kept` words."""
    held = [(layer, *item) for layer in keras_internals.layers(server.model) for item in vars(layer).items()]
    tables = [(layer, name, table) for layer, name, table in held if hasattr(type(table), "resource_handle")]
    with contextlib.ExitStack() as stack:
        for handle, numbers in zip(handles, kept, strict=True):
            holders = [(layer, name, table) for layer, name, table in tables if table.resource_handle is handle]
            if not holders:
                raise ModelError(
                    "The export would name other clients, in a hash table that is no attribute of a layer. Use a "
                    "StringLookup or an IntegerLookup for their ids."
                )
            for layer, name, table in holders:
                stack.enter_context(keras_internals.attributes(layer, **{name: _OwnWords(table, numbers)}))
        yield
