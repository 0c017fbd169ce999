"""`kf.Clients`: a read-only mapping from client id to data."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_fed import _arguments, _seeds
from keras_fed.data import examples, tables
from keras_fed.errors import ArgumentTypeError


class Clients(Mapping[Any, Any]):
    """The clients of a federation, by id.

    Args:
        data: A dict from id to one client's data, or a list, whose ids are then `0..n-1`. One client's data is what
            `model.fit` takes: `(x, y)`, `(x, y, sample_weight)` or a batched `tf.data.Dataset`.
    """

    def __init__(self, data: Mapping[Any, Any] | Sequence[Any]) -> None:
        if isinstance(data, Mapping):
            self._data = {key.item() if isinstance(key, np.generic) else key: value for key, value in data.items()}
        elif isinstance(data, list | tuple) and not _is_one_client(data):
            self._data = dict(enumerate(data))
        else:
            hint = "Clients.from_dataframe(frame, client=..., label=...)" if examples.is_frame(data) else "[(x, y)]"
            raise ArgumentTypeError(
                "Clients must be a list, a dict or a kf.Clients, with one entry per client. "
                f"Received the data itself, as a {type(data).__name__}. Pass {hint}."
            )

    def __getitem__(self, client: Any) -> Any:
        return self._data[client]

    def __contains__(self, client: Any) -> bool:
        return client in self._data

    def __iter__(self) -> Iterator[Any]:
        return iter(self._data)

    def __len__(self) -> int:
        return len(self._data)

    def __repr__(self) -> str:
        shown = ", ".join(map(repr, self._ids[:3]))
        return f"<Clients: {len(self):,} with ids {shown}{', ...' if len(self) > 3 else ''}>"

    @functools.cached_property
    def _ids(self) -> Sequence[Any]:
        return tuple(self)

    @functools.cached_property
    def _sorted_ids(self) -> Sequence[Any]:
        """The ids in an order that does not depend on how the clients were listed."""
        return in_order(self._ids)

    @classmethod
    def from_dataframe(
        cls, frame: Any, *, client: str, label: str | Sequence[str] | None = None, sample_weight: str | None = None
    ) -> Clients:
        """Makes a client of each value of one column of a pandas DataFrame.

        Args:
            frame: The table, with one row per example.
            client: The column of client ids. The ids keep their type.
            label: The column that is `y`, or a list of columns, which become a matrix.
            sample_weight: The column of sample weights, if there is one.

        `x` is a dict of the other columns, that of the client included. A model with named inputs takes the columns
        of those names. A model with a single input gets a matrix of the columns, without the client's.
        """
        return cls(tables.group(frame, client, label, sample_weight))

    def split_examples(self, fraction: float, *, seed: int = 0) -> tuple[Clients, Clients]:
        """Splits every client's examples at random, and returns (the rest, the fraction held out).

        Both have all the ids. The count held out is rounded, and leaves each client at least one example.
        """
        fraction = _arguments.number("fraction", fraction, 0, 1)
        nests = examples.lists_are_nests(self.items()) is not False

        def split(client: Any, data: Any) -> tuple[Any, Any]:
            batches = list(data) if isinstance(data, tf.data.Dataset) else [data]
            counts = [examples.count_examples(client, batch, nests) for batch in batches]
            total = sum(counts)
            held = np.zeros(total, bool)
            order = _seeds.generator(seed, "split", client).permutation(total)
            held[order[: min(int(total * fraction + 0.5), total - 1)]] = True
            masks = np.split(held, np.cumsum(counts)[:-1])

            def side(wanted: bool) -> Any:
                chosen = [np.flatnonzero(mask == wanted) for mask in masks]
                taken = [examples.take(client, batch, at, nests) for batch, at in zip(batches, chosen, strict=False)]
                return _dataset_of(taken, data) if isinstance(data, tf.data.Dataset) else taken[0]

            return side(False), side(True)

        pairs = self._derive(split)
        return pairs._derive(lambda _, pair: pair[0]), pairs._derive(lambda _, pair: pair[1])

    def _derive(self, function: Callable[[Any, Any], Any]) -> Clients:
        return Clients({client: function(client, data) for client, data in self.items()})


def as_clients(clients: Any) -> Clients:
    return clients if isinstance(clients, Clients) else Clients(clients)


def in_order(ids: Sequence[Any]) -> list[Any]:
    try:
        return sorted(ids)
    except TypeError:
        return sorted(ids, key=repr)


def _is_one_client(data: Sequence[Any]) -> bool:
    """Whether this is `(x, y)` and not several clients."""
    return isinstance(data, tuple) and any(not isinstance(item, tuple | list | tf.data.Dataset) for item in data)


def _dataset_of(batches: list[Any], like: tf.data.Dataset) -> tf.data.Dataset:
    spec = tf.nest.map_structure(lambda item: item._unbatch()._batch(None), like.element_spec)
    return tf.data.Dataset.from_generator(lambda: iter(batches), output_signature=spec)
