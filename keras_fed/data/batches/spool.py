"""Keeps a client's batches in a temporary file, where they cannot be made a second time.

A sampler or `collate` may draw at random or keep state, so it is called once for each pass. A client that runs in
pieces goes through its passes several times.
"""

from __future__ import annotations

import dataclasses
import io
import itertools
import math
import operator
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from keras_fed.data.columns import STRING, Column
from keras_fed.data.matching.inputs import Examples
from keras_fed.errors import DataError

Entry = tuple[Examples, np.ndarray | None, np.ndarray]  # examples, their order, and the sizes of their batches
_WHOLE = np.dtype(np.int64)


class Spool:
    """A client's epochs in a temporary file, written once and read by any thread. The file goes with the spool.

    Args:
        held: Examples that stay in memory anyway, and so are not written.

    Attributes:
        forms: The `held` examples, and then one without values for each form of those that were written.
        size: The bytes in the file.
    """

    def __init__(self, epochs: Iterable[Iterable[Entry]], held: Iterable[Examples]) -> None:
        self._file, self._lock = tempfile.TemporaryFile(prefix="keras_fed_"), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.forms = list(held)
        self._held = len(self.forms)
        self._numbers: dict[Any, int] = {id(examples): number for number, examples in enumerate(self.forms)}
        for epoch, entries in enumerate(epochs):
            for entry in entries:
                self._write(b"".join(map(_encoded, self._arrays(epoch, *entry))))
        self.size = self._file.tell()

    def epochs(self) -> Iterator[Iterator[Entry]]:
        """Yields the epochs that are not empty. Each must be read to its end before the next is taken."""
        for _, records in itertools.groupby(self._records(), operator.itemgetter(0)):
            yield (entry for _, entry in records)

    def _write(self, record: bytes) -> None:
        try:
            self._file.write(len(record).to_bytes(8, "little") + record)
            self._file.flush()
        except OSError as error:  # which would otherwise count as a failure of this one client
            raise DataError(
                f"The batches that the sampler or `collate` has made cannot be stored in {tempfile.gettempdir()} "
                f"({error}). Set TMPDIR to a folder with more room, or lower `local_epochs` or `local_steps`."
            ) from None

    def _arrays(self, epoch: int, examples: Examples, order: np.ndarray | None, sizes: np.ndarray) -> Iterator[Any]:
        """Yields the arrays of one record: a header, the order, the sizes, and any examples that are not held."""
        is_held = id(examples) in self._numbers
        form = id(examples) if is_held else (*examples.signature.specs.items(), *map(type, examples.columns.values()))
        if form not in self._numbers:
            self._numbers[form] = len(self.forms)
            empty = {name: _mapped(column, lambda array: array[:0].copy()) for name, column in examples.columns.items()}
            self.forms.append(examples._replace(columns=empty))
        yield np.array([epoch, self._numbers[form], examples.size], _WHOLE)
        yield from (np.asarray(() if whole is None else whole, _WHOLE) for whole in (order, sizes))
        for name, like in () if is_held else self.forms[self._numbers[form]].columns.items():
            for array, part in zip(_arrays_of(examples.columns[name]), _arrays_of(like), strict=True):
                yield array.astype(part.dtype, copy=False)

    def _records(self) -> Iterator[tuple[int, Entry]]:
        start = 0
        while start < self.size:
            with self._lock:
                self._file.seek(start)
                record = self._file.read(int.from_bytes(self._file.read(8), "little"))
            start += 8 + len(record)
            yield self._entry(io.BytesIO(record))

    def _entry(self, record: io.BytesIO) -> tuple[int, Entry]:
        (epoch, number, size), order, sizes = (_decoded(record, _WHOLE) for _ in range(3))
        examples = self.forms[number]
        if number >= self._held:
            columns = {
                name: _mapped(like, lambda part: _decoded(record, part.dtype))
                for name, like in examples.columns.items()
            }
            examples = examples._replace(columns=columns, size=int(size))
        return epoch, (examples, order if len(order) else None, sizes)


def _arrays_of(column: Column) -> list[np.ndarray]:
    found: list[np.ndarray] = []
    _mapped(column, found.append)
    return found


def _mapped(column: Column, function: Any) -> Column:
    """Returns the column with `function` applied to each of its arrays."""
    return type(column)(*(_applied(function, getattr(column, field.name)) for field in dataclasses.fields(column)))


def _applied(function: Any, value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(_applied(function, item) for item in value)
    return function(value) if isinstance(value, np.ndarray) else value


def _encoded(array: np.ndarray) -> bytes:
    head = np.array([array.ndim, *array.shape], _WHOLE).tobytes()
    if array.dtype != STRING:
        return head + array.tobytes()
    texts = [text.encode() if isinstance(text, str) else text for text in array.flat]
    return b"".join([head, np.array([*map(len, texts)], _WHOLE).tobytes(), *texts])


def _decoded(record: io.BytesIO, dtype: np.dtype) -> np.ndarray:
    def read(dtype: np.dtype, count: int) -> np.ndarray:
        return np.frombuffer(record.read(count * dtype.itemsize), dtype)

    shape = read(_WHOLE, read(_WHOLE, 1)[0]).tolist()
    if dtype != STRING:
        return read(dtype, math.prod(shape)).reshape(shape)
    return np.array([*map(record.read, read(_WHOLE, math.prod(shape)).tolist())], STRING).reshape(shape)
