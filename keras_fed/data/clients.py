"""`kf.Clients`: a read-only mapping from client id to data."""

from __future__ import annotations

import collections
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_fed.core import seeds
from keras_fed.data import datasets, examples, grouping, jax_torch_values, pooled, splitting, survey, tf_readers
from keras_fed.data.batches.collation import Collation
from keras_fed.data.grouping import Roles
from keras_fed.data.lazy import Lazy, OneAtATime
from keras_fed.data.pooled import Partitioner
from keras_fed.errors import ArgumentError, ArgumentTypeError
from keras_fed.plumbing import checks

if TYPE_CHECKING:
    import pandas as pd

Label = str | Sequence[str] | None


class Clients(Mapping[Any, Any]):
    """The clients of a federation, by id.

    Args:
        data: A dict from id to one client's data, a list, whose ids are then `0..n-1`, or other `Clients`. One client's
            data is what `model.fit` takes: `(x, y)`, `(x, y, sample_weight)`, a batched `tf.data.Dataset`, a
            `PyDataset` or a torch `DataLoader`.
        collate: Makes a batch `(x, y)` from a list of single examples. With it, a client's data may also be a list of
            examples of any kind. If it has a parameter `rng` without a default, that is a `numpy.random.Generator`
            which derives from the run's seed, the round and the client.
        pad_value: What sequences of unequal length are padded with, per batch. By default, 0.
        pad_side: `"right"` or `"left"`.
    """

    def __init__(
        self,
        data: Mapping[Any, Any] | Sequence[Any],
        *,
        collate: Callable[..., Any] | None = None,
        pad_value: Any = None,
        pad_side: str = "right",
    ) -> None:
        self._collation = Collation(collate, pad_value, pad_side)
        self._data: Mapping[Any, Any]
        # Clients from a list have only positions as ids, so a run recognises them by the data in this list.
        self._listed: Sequence[Any] | None = data._listed if isinstance(data, Clients) else None
        if isinstance(data, Clients | Lazy):
            self._data = data._data if isinstance(data, Clients) else data
        elif isinstance(data, Mapping):
            self._data = {plain_id(key): value for key, value in data.items()}
        elif isinstance(data, list | tuple) and not is_one_client(data):
            self._data, self._listed = dict(enumerate(data)), tuple(data)
        else:
            hint = "Clients.from_dataframe(frame, client=..., label=...)" if examples.is_frame(data) else "[(x, y)]"
            hint = "Clients.from_tff(client_data)" if hasattr(data, "create_tf_dataset_for_client") else hint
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

    @classmethod
    def from_dataframe(
        cls, frame: Any, *, client: str, label: Label = None, sample_weight: str | None = None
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
        return cls(grouping.group_frame(frame, Roles(client, label, sample_weight)))

    @classmethod
    def from_csv(
        cls,
        path: str | os.PathLike[str],
        *,
        client: str | None = None,
        label: Label = None,
        sample_weight: str | None = None,
        columns: Sequence[str] | None = None,
        dtypes: Mapping[str, Any] | None = None,
        delimiter: str | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        names: Sequence[str] | None = None,
        na_values: Any = None,
    ) -> Clients:
        """Reads clients from delimited text files, with columns as in `from_dataframe`. Client ids are strings.

        Args:
            path: A file, a glob or a folder. Files may be gzipped.
            client: The column of client ids. Without it, each file is a client, named as the file.
            columns: The columns of `x`, in order. By default, all.
            dtypes: Types by column, such as `{"zip": str, "age": "int32"}`. Others are found from their values.
            delimiter: What stands between the values, such as `";"` or `"::"`. It is found from the contents by
                default, as `decimal` is.
            encoding: For files that are not UTF-8, such as `"cp1252"` or `"utf-16"`.
            names: For files without a header, the name of each column. A header that repeats them is skipped.
            na_values: What marks a gap besides an empty cell and `NA`: a list such as `["?", -999]`, or a dict of
                such lists by column.
        """
        from keras_fed.data.files import options, readers, sheets

        request = sheets.ColumnRequest(Roles(client, label, sample_weight), columns, dtypes or {})
        return cls(readers.read_csv(path, request, options.Format(delimiter, decimal, encoding, names, na_values)))

    @classmethod
    def from_parquet(
        cls,
        path: str | os.PathLike[str],
        *,
        client: str | None = None,
        label: Label = None,
        sample_weight: str | None = None,
        columns: Sequence[str] | None = None,
        dtypes: Mapping[str, Any] | None = None,
    ) -> Clients:
        """Reads clients from Parquet files, with the arguments of `from_csv`.

        Ids from a column keep their type, and columns of lists become sequences.

        A folder may be partitioned into folders such as `site=north`, which then count as columns. UUIDs become text.
        """
        from keras_fed.data.files import readers, sheets

        return cls(
            readers.read_parquet(path, sheets.ColumnRequest(Roles(client, label, sample_weight), columns, dtypes or {}))
        )

    @classmethod
    def from_arrays(
        cls,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        client: Any = None,
        partitioner: Partitioner | None = None,
    ) -> Clients:
        """Divides arrays that hold all examples among clients.

        Args:
            client: Each example's client id, or the name of the column of `x` that holds it.
            partitioner: In place of `client`: one from `kf.partition`, or any `(x, y) -> {client id: indices}`.
        """
        data = (x, y, sample_weight) if sample_weight is not None else (x,) if y is None else (x, y)
        return cls(pooled.deal(data, client, partitioner))

    @classmethod
    def from_dataset(
        cls,
        dataset: Any,
        *,
        client: str | None = None,
        partitioner: Partitioner | None = None,
        label: str | None = None,
        columns: Sequence[str] | None = None,
        batched: bool | None = None,
    ) -> Clients:
        """Reads a dataset into memory, and divides it among clients as `from_arrays` does.

        Args:
            dataset: A `tf.data.Dataset`, a `PyDataset`, or a torch `Dataset` or `DataLoader`. Its elements are
                `(x, y)`, `(x, y, sample_weight)` or dicts of features.
            label: For dicts, the feature that is `y`.
            columns: For dicts, the features of `x`. By default, all.
            batched: Whether the elements are batches. It is asked for where their shapes leave that open.
        """
        pooled.require_one_way(client, partitioner)
        key = client or getattr(partitioner, "column", None)
        return cls(pooled.deal(tf_readers.read(dataset, key, label, columns, batched), client, partitioner))

    @classmethod
    def from_tfds(
        cls,
        name: str,
        *,
        split: str = "train",
        client: str | None = None,
        partitioner: Partitioner | None = None,
        label: str | None = None,
        columns: Sequence[str] | None = None,
        **options: Any,
    ) -> Clients:
        """Loads `tfds.load(name, split=split, **options)`, and divides it among clients as `from_dataset` does.

        Without `label` and `columns`, they are the dataset's supervised keys, if it has any.
        """
        pooled.require_one_way(client, partitioner)
        dataset, label, columns = tf_readers.load_tfds(name, split, label, columns, options)
        batched = options.get("batch_size") is not None
        return cls.from_dataset(
            dataset, client=client, partitioner=partitioner, label=label, columns=columns, batched=batched
        )

    @classmethod
    def from_function(cls, ids: Iterable[Any], load: Callable[[Any], Any], *, prefetch: bool = True) -> Clients:
        """Makes clients that need not fit in memory: `load(client_id)` is called whenever one's data is needed.

        Args:
            prefetch: Whether `fit` loads the next cohort on another thread while this one trains. `load` is never
                called twice at once. Turn this off if it must stay on one thread, as an SQLite connection must.
        """
        checks.function("load", load, "client_id -> data")
        if isinstance(ids, str) or not isinstance(ids, Iterable):
            raise ArgumentTypeError(f"`ids` must be a list or range of client ids. Received: {ids!r}.")
        listed = ids if isinstance(ids, range) else tuple(map(plain_id, ids))
        if not isinstance(listed, range) and len(set(listed)) < len(listed):
            raise ArgumentError(
                f"`ids` has {collections.Counter(listed).most_common(1)[0][0]!r} twice. List each id once."
            )
        return cls(Lazy(listed, OneAtATime(load), prefetch))

    @classmethod
    def from_tff(
        cls,
        client_data: Any,
        *,
        label: str | None = None,
        columns: Sequence[str] | None = None,
        batched: bool | None = None,
    ) -> Clients:
        """Wraps a `tff.simulation.datasets.ClientData`. Each client is read only when it is needed.

        Args:
            client_data: Its elements are `(x, y)`, dicts with just the keys `x` and `y`, or dicts of features.
            label: For dicts of features, the one that is `y`.
            columns: For dicts of features, those of `x`. By default, all.
            batched: Whether the elements are batches, which are then kept. By default they are taken for batches after
                a `.batch(size)`, or if every first dimension is unknown.
        """
        reader = tf_readers.ClientDataReader(client_data, label, columns, batched)
        return cls.from_function(client_data.client_ids, reader)

    def map(self, fn: Callable[[Any, Any], Any]) -> Clients:
        """Returns clients whose data is `fn(client_id, data)`.

        For clients in memory, `fn` runs once for each, now. For clients that are loaded on demand, it runs at each
        load, so what it draws at random differs from round to round. To draw anew in every round, use `collate`.
        """
        checks.function("fn", fn, "(client_id, data) -> data", arguments=2)
        if self._is_lazy:
            return self._like(Lazy(self._ids, lambda client: fn(client, self[client]), self._prefetches))
        return self._derived({client: fn(client, data) for client, data in self.items()})

    def filter(self, keep: Callable[[Any, Any], bool]) -> Clients:
        """Returns the clients for which `keep(client_id, data)` is true. This loads each client once."""
        checks.function("keep", keep, "(client_id, data) -> bool", arguments=2)
        return self._only([client for client in self if keep(client, self[client])])

    def split_clients(self, fraction: float, *, seed: int = 0) -> tuple[Clients, Clients]:
        """Holds whole clients out at random, and returns (the rest, the fraction held out). Neither is empty."""
        count = round(checks.number("fraction", fraction, 0, 1) * len(self))
        if len(self) < 2:
            raise ArgumentError(f"It takes two clients to hold one out, but there are {len(self)}. Use split_examples.")
        chosen = seeds.generator(seed, "held out").choice(len(self), min(max(count, 1), len(self) - 1), replace=False)
        held = {self._sorted_ids[i] for i in chosen.tolist()}
        return self._only([c for c in self if c not in held]), self._only([c for c in self if c in held])

    def split_examples(self, fraction: float, *, seed: int = 0, last: bool = False) -> tuple[Clients, Clients]:
        """Splits every client's examples, and returns (the rest, the fraction held out).

        Both have all the ids. The count held out is rounded, and leaves each client at least one example.

        Args:
            last: Hold out each client's last examples, not random ones.
        """
        fraction = checks.number("fraction", fraction, 0, 1)
        nests = examples.Nests()
        if self._collation.collate is None and not self._is_lazy:
            nests = examples.settled(examples.lists_are_nests(self.items()))

        def split(client: Any, data: Any) -> tuple[Any, Any]:
            if self._is_lazy and datasets.is_dataset(data):
                raise ArgumentError(
                    f"Client {client!r} is a dataset that is loaded anew for each side of the split, so the "
                    "sides could overlap. Load it as arrays, or make the split inside the function that loads it."
                )
            return splitting.split(client, data, self._collation, nests, fraction, None if last else seed)

        pairs = self.map(split)
        return pairs.map(lambda _, pair: pair[0]), pairs.map(lambda _, pair: pair[1])

    def describe(self) -> pd.Series:
        """Returns the numbers of clients, examples and classes, and how they are spread. Reads each client once."""
        return survey.describe(self._surveys())

    def _current(self) -> Clients:
        """Returns the current population. With a task store it can grow between rounds."""
        return self

    def _surveys(self) -> Iterator[survey.ClientSurvey]:
        return (survey.ClientSurvey.of(client, self[client], self._collation) for client in self)

    @property
    def _is_lazy(self) -> bool:
        return isinstance(self._data, Lazy)

    @property
    def _is_elsewhere(self) -> bool:
        """Whether the clients keep their data on their workers."""
        return not self._is_lazy and isinstance(next(iter(self.values()), None), examples.Elsewhere)

    @property
    def _prefetches(self) -> bool:
        return isinstance(self._data, Lazy) and self._data.prefetch

    @functools.cached_property
    def _ids(self) -> Sequence[Any]:
        return self._data.ids if isinstance(self._data, Lazy) else tuple(self)

    @functools.cached_property
    def _sorted_ids(self) -> Sequence[Any]:
        """The ids in an order that does not depend on how the clients were listed."""
        return in_order(self._ids)

    def _like(self, data: Mapping[Any, Any]) -> Clients:
        """Returns clients with this data and the same `collate` and padding."""
        return Clients(data, **vars(self._collation))

    def _derived(self, data: Mapping[Any, Any]) -> Clients:
        """Returns some or all of the same clients with this data, so that a run still recognises them."""
        clients = self._like(data)
        clients._listed = self._listed
        return clients

    def _only(self, ids: list[Any]) -> Clients:
        return self._derived(
            Lazy(tuple(ids), self.__getitem__, self._prefetches)
            if self._is_lazy
            else {client: self[client] for client in ids}
        )


def as_clients(clients: Any) -> Clients:
    return clients if isinstance(clients, Clients) else Clients(clients)


def plain_id(client: Any) -> Any:
    """Returns an id that is a NumPy scalar as a Python value, and any other as it is."""
    return client.item() if isinstance(client, np.generic) else client


def in_order(ids: Sequence[Any]) -> Sequence[Any]:
    """Sorts client ids, by their `repr` if their types cannot be compared."""
    if isinstance(ids, range):
        return ids if ids.step > 0 else ids[::-1]
    try:
        return sorted(ids)
    except TypeError:
        return sorted(ids, key=repr)


def is_one_client(data: Sequence[Any]) -> bool:
    """Returns whether this is one client's `(x, y)`, and not a sequence of clients."""
    return isinstance(data, tuple) and not all(
        isinstance(item, tuple | list) or datasets.is_dataset(item) or jax_torch_values.is_dataset(item)
        for item in data
    )
