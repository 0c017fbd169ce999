"""The record of the secure sums that were unmasked, which keeps a later sum from revealing a member by subtraction."""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import json
import pathlib
import shutil
import threading
import weakref
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed import keras_internals
from keras_fed.client.trainer import ReadWeight
from keras_fed.errors import CheckpointError, gist
from keras_fed.plumbing import atomic

OF_DATA = "data"  # replaces the checksum in a question whose answer does not depend on the weights
_QUESTIONS = 100  # how many are remembered, besides those about the data alone or about saved weights
_KEPT_BYTES = 2**28
_SAVES = 4
_LARGE_BYTES = 2**22  # the size from which a table's checksum is kept up to date row by row
_SAMPLED = 1024  # how many rows are compared to notice that a whole table has been overwritten


@dataclasses.dataclass
class UnmaskedSum:
    """One sum over one group that has been unmasked, or is about to be.

    Attributes:
        question: What each member added, as "<kind>-<checksum of the weights>". Only sums of one question can be
            subtracted.
        marks: The marks of the members that are in the sum.
        form: Distinguishes sums of one question whose arrays mean different things.
        arrays: The result, for as long as it is kept.
    """

    question: str
    marks: frozenset[str]
    form: str
    arrays: Mapping[str, np.ndarray] | None = None

    @property
    def key(self) -> str:
        return digest(self.form, *sorted(self.marks))

    def plain(self) -> list[Any]:
        return [self.question, sorted(self.marks), self.form]


_BY_SCOPE: weakref.WeakKeyDictionary[Any, dict[str, dict[str, UnmaskedSum]]] = weakref.WeakKeyDictionary()
_LOCK = threading.RLock()


class SumRecord:
    """Remembers who was in each sum, and keeps recent results to answer a question that cannot be asked again.

    Args:
        scope: A task store, or in a simulation the model. All runs with the same scope share one record.
        private: Whether the run has differential privacy. The results have no noise, so they are then kept out of
            files.
    """

    def __init__(self, scope: Any, private: bool, read: ReadWeight) -> None:
        self._sums = _BY_SCOPE.setdefault(scope, {})  # by question, the least recent first, and then by key
        self._private, self.checksum = private, Checksum(read)
        self._folders: set[pathlib.Path] = set()
        self._saved: collections.deque[str] = collections.deque(maxlen=_SAVES)  # the checksums at the last saves

    def of(self, question: str) -> list[UnmaskedSum]:
        """Returns the sums of one question, oldest first."""
        with _LOCK:
            return list(self._sums.get(question, {}).values())

    def allows(self, question: str, marks: frozenset[str]) -> bool:
        """Returns whether a sum over these members can be unmasked without revealing one of them."""
        return not singles_out({each.marks for each in self.of(question)}, marks)

    def reserve(self, new: UnmaskedSum, always: bool = False) -> bool:
        """Records a sum that is about to be unmasked, or returns False if it is not allowed. It is thread-safe."""
        with _LOCK:
            if not (always or self.allows(new.question, new.marks)):
                return False
            self._sums.setdefault(new.question, {}).setdefault(new.key, new)
            return True

    def cancel(self, reserved: UnmaskedSum) -> None:
        """Forgets a reserved sum that was never unmasked."""
        with _LOCK:
            if self._sums.get(reserved.question, {}).get(reserved.key) is reserved:
                del self._sums[reserved.question][reserved.key]

    def keep(self, new: UnmaskedSum) -> None:
        """Records a sum that has been unmasked. Its result replaces older ones of mostly the same members."""
        with _LOCK:
            self._sums[new.question] = sums = self._sums.pop(new.question, {})
            sums.pop(new.key, None)
            self._drop_results(
                old for old in sums.values() if old.form == new.form and 2 * len(old.marks & new.marks) > len(old.marks)
            )
            sums[new.key] = new
            self._write(new, self._folders)
            self._trim()

    def state(self, model: keras.Model) -> list[Any]:
        """Returns, for a checkpoint, who was in each sum that a run from these weights could repeat."""
        with _LOCK:
            self._saved.append(weights := self.checksum.of(model, afresh=True))
            self._drop_results(each for question in self._passing() for each in self._sums[question].values())
            return [each.plain() for each in self._all() if each.question.endswith((OF_DATA, weights))]

    def restore(self, state: Iterable[Sequence[Any]], model: keras.Model) -> None:
        self._saved.append(self.checksum.of(model, afresh=True))
        for question, marks, form in state:
            self._take(question, marks, form, None)

    def keep_in(self, folder: pathlib.Path) -> None:
        """Reads the sums in a folder, and from now on writes each new one there before it is used."""
        with _LOCK:
            if folder in self._folders:
                return
            with atomic.file(folder / "README.txt") as stream:
                stream.write(b"The secure sums of a keras_fed run. Keep this folder with the run's checkpoints.\n")
            for each in self._all():
                if each.arrays and each.question.endswith((OF_DATA, *self._saved)):
                    self._write(each, [folder], replace=False)
            for path in sorted(folder.glob("*/*.npz"), key=lambda path: path.stat().st_mtime_ns):
                self._read(path)
            self._folders.add(folder)

    def _all(self) -> list[UnmaskedSum]:
        return [each for sums in self._sums.values() for each in sums.values()]

    def _passing(self) -> list[str]:
        """Returns the questions about weights that no recent checkpoint has."""
        return [question for question in self._sums if not question.endswith((OF_DATA, *self._saved))]

    def _trim(self) -> None:
        """Forgets the oldest of those questions, and drops the results that exceed the memory limit."""
        passing = self._passing()
        for question in passing[:-_QUESTIONS]:
            del self._sums[question]
            for folder in self._folders:
                shutil.rmtree(folder / question, ignore_errors=True)
        room = _KEPT_BYTES
        for each in reversed([each for question in passing[-_QUESTIONS:] for each in self._sums[question].values()]):
            if each.arrays and (room := room - sum(array.nbytes for array in each.arrays.values())) < 0:
                self._drop_results([each])

    def _drop_results(self, sums: Iterable[UnmaskedSum]) -> None:
        for each in sums:
            if each.arrays is not None:
                each.arrays = None
                self._write(each, self._folders)

    def _write(self, each: UnmaskedSum, folders: Iterable[pathlib.Path], replace: bool = True) -> None:
        arrays: dict[str, Any] = {} if self._private else dict(each.arrays or {})
        for path in (folder / each.question / f"{each.key}.npz" for folder in folders if folder.parent.is_dir()):
            if replace or not path.exists():
                with atomic.file(path, secret=True) as stream:
                    np.savez(stream, _sum=np.array(json.dumps(each.plain())), **arrays)

    def _read(self, path: pathlib.Path) -> None:
        try:
            with np.load(path, allow_pickle=False) as file:
                arrays = dict(file)
            question, marks, form = json.loads(str(arrays.pop("_sum")))
            self._take(question, marks, form, arrays or None)
        except (OSError, ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise CheckpointError(
                f"{str(path)!r}, which records a secure sum, cannot be read ({gist(error)}). Restore it. If you remove "
                "it, that sum may be repeated without one member."
            ) from error

    def _take(self, question: str, marks: Iterable[str], form: str, arrays: Mapping[str, np.ndarray] | None) -> None:
        if not question.replace("-", "").isalnum():  # it names a folder
            raise ValueError(f"{question!r:.40} is no question of a secure sum")
        new = UnmaskedSum(question, frozenset(marks), form)
        with _LOCK:
            known = self._sums.setdefault(question, {}).setdefault(new.key, new)
            known.arrays = known.arrays or arrays


def singles_out(earlier: set[frozenset[str]], new: frozenset[str]) -> bool:
    """Returns whether a sum over `new`, with those over `earlier`, reveals one member or the difference of two."""
    if new in earlier:
        return False
    members, related = set(new), list[frozenset[str]]()
    while found := {each for each in earlier if not members.isdisjoint(each)}:
        earlier = earlier - found
        related += found
        members.update(*found)
    if any(len(new - each) == len(each - new) == 1 for each in related):
        return True
    matrix = np.array([[member in each for member in members] for each in (*related, new)], float)
    return bool(related) and _solvable(matrix) > _solvable(matrix[:-1])


def _solvable(matrix: np.ndarray) -> int:
    """Returns how many columns some linear combination of the rows can isolate."""
    _, sizes, basis = np.linalg.svd(matrix, full_matrices=False)
    return int(np.count_nonzero(np.square(basis[sizes > 1e-8]).sum(axis=0) > 1 - 1e-8))


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@dataclasses.dataclass
class _TableChecksum:
    """The checksum of a large table, which need not read all its rows again after a round.

    Attributes:
        read: The rows that groups have read. Rounds move only these.
        rest: The sum of all other rows, or None if it must be computed again.
        sample: Some of those other rows, to notice when the whole table has been overwritten.
    """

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
    """Identifies a run's weights. It depends on their values alone, so it is the same after a resume."""

    def __init__(self, read: ReadWeight) -> None:
        self._read = read
        # By the `id` of a variable's storage. An entry becomes None once many of its rows have been read.
        self._tables: dict[int, _TableChecksum | None] = {}
        self._lock = threading.Lock()

    def of(self, model: keras.Model, afresh: bool = False) -> str:
        """Returns the checksum. With `afresh` it reads all rows, and so notices edits to rows that no group read."""
        digest = hashlib.sha256()
        with self._lock:
            for weight in keras_internals.stored_weights(model):
                words, table = _words(self._read(weight)), self._tables.get(id(keras_internals.storage(weight)))
                if table is not None and afresh:
                    table.rest = None
                total = _sum(words) if table is None else table.total(words)
                digest.update(repr(total).encode() + words.ravel()[:64].tobytes() + words.ravel()[-2:].tobytes())
        return digest.hexdigest()[:16]

    def note_read(self, weight: Any, rows: np.ndarray) -> None:
        """Notes that a group reads these rows. Call it after `of`, and before a round moves them."""
        if (words := _words(self._read(weight))).nbytes < _LARGE_BYTES:
            return
        with self._lock:
            key = id(keras_internals.storage(weight))
            if (table := self._tables.setdefault(key, _TableChecksum(np.zeros(0, np.int64)))) is None:
                return
            if 64 * max(len(rows), len(table.read)) > len(words):  # one pass is then quicker than picking rows
                self._tables[key] = None
            else:
                table.add(rows, words)


def _words(values: np.ndarray) -> np.ndarray:
    """Returns the weight's bits as unsigned integers, with its rows as the first axis."""
    values = np.ascontiguousarray(values)
    return values.view(f"u{min(values.itemsize, 4)}")


def _sum(words: np.ndarray) -> int:
    return int(words.sum(dtype=np.uint32))
