"""Names the model's weights by a checksum, without reading all rows of a large table for every task."""

from __future__ import annotations

import dataclasses
import hashlib
import threading
from typing import Any

import keras
import numpy as np

from keras_fed import backends, keras_internals

_LARGE_BYTES = 2**22
_SAMPLED = 1024  # rows, which show whether a table has been written as a whole


@dataclasses.dataclass
class _TableChecksum:
    """The rows of a table that groups have read, which are those that rounds move, and the sum of all others."""

    read: np.ndarray
    rest: int | None = None
    sample: bytes = b""

    def total(self, words: np.ndarray) -> int:
        of_read, sample = _sum(words[self.read]), self._sample(words)
        if self.rest is None or sample != self.sample:
            self.rest, self.sample = _sum(words) - of_read, sample
        return (self.rest + of_read) % 2**32

    def add(self, rows: np.ndarray, words: np.ndarray) -> None:
        if len(new := np.setdiff1d(rows, self.read, assume_unique=True)):
            self.read = np.union1d(self.read, new)
            self.rest, self.sample = None if self.rest is None else self.rest - _sum(words[new]), self._sample(words)

    def _sample(self, words: np.ndarray) -> bytes:
        rows = np.arange(0, len(words), max(len(words) // _SAMPLED, 1))
        return bytes(words[np.setdiff1d(rows, self.read, assume_unique=True)].tobytes())


class Checksum:
    """The checksum of one run's weights. It depends on their values alone, so it is the same after a resume."""

    def __init__(self) -> None:
        self._tables: dict[
            int, _TableChecksum | None
        ] = {}  # by `id` of the variable. None once many rows have been read
        self._lock = threading.Lock()

    def of(self, model: keras.Model, afresh: bool = False) -> str:
        """With `afresh` all rows are read, so that it also sees an edit to a few that no group has read."""
        digest = hashlib.sha256()
        with self._lock:
            for weight in keras_internals.stored_weights(model):
                words, table = _words(weight), self._tables.get(id(keras_internals.storage(weight)))
                if table is not None and afresh:
                    table.rest = None
                total = _sum(words) if table is None else table.total(words)
                digest.update(repr(total).encode() + words.ravel()[:64].tobytes() + words.ravel()[-2:].tobytes())
        return digest.hexdigest()[:16]

    def note_read(self, weight: Any, rows: np.ndarray) -> None:
        """To be called after `of`, and before a round moves these rows."""
        if (words := _words(weight)).nbytes < _LARGE_BYTES:
            return
        with self._lock:
            key = id(keras_internals.storage(weight))
            if (table := self._tables.setdefault(key, _TableChecksum(np.zeros(0, np.int64)))) is None:
                return
            if 64 * max(len(rows), len(table.read)) > len(words):  # one pass is then quicker than picking rows
                self._tables[key] = None
            else:
                table.add(rows, words)


def _words(weight: Any) -> np.ndarray:
    """The weight's bits as whole numbers, with its rows as the first axis."""
    values = np.ascontiguousarray(backends.active().variables.read(weight))
    return values.view(f"u{min(values.itemsize, 4)}")


def _sum(words: np.ndarray) -> int:
    return int(words.sum(dtype=np.uint32))
