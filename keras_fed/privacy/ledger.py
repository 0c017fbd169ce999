"""The count of private rounds that have been released. Unlike the rest of a run's state, it never goes back."""

from __future__ import annotations

import collections
import json
import pathlib
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from keras_fed.errors import CheckpointError
from keras_fed.plumbing import atomic

_VERSION = 1
_OF_THIS_PROCESS: dict[str, Ledger] = {}  # the ledgers that have counted something, by name


class Ledger:
    """Counts rounds by sampling rate and noise multiplier. A selection of rows counts as a round at the rate 1.

    Each ledger counts under a name of its own. So two can be merged, as often as it happens and in any order, and every
    round is counted once.

    Attributes:
        runs: The ids of the runs from which the counted weights descend.
        files: The files to which each round is written before it is released.
        draws: With a `key`: for each noise that has been drawn, a masked digest of the values it was added to.
        branch: With a `key`: which of the key's sequences of random numbers the run now uses.
    """

    def __init__(self) -> None:
        self._name = secrets.token_hex(8)
        self._counts: collections.Counter[tuple[str, float, float]] = collections.Counter()
        self.runs: set[str] = set()
        self.files: set[pathlib.Path] = set()
        self.draws: dict[str, int] = {}
        self.branch = 0

    def record(self, rate: float, multiplier: float) -> None:
        """Counts one round, and writes it to the ledger's files. Call it before anyone can see the round's weights."""
        self._counts[self._name, float(rate), float(multiplier)] += 1
        _OF_THIS_PROCESS[self._name] = self
        self.files = {path for path in self.files if path.parent.is_dir()}  # the saves in a removed folder are gone
        for path in self.files:
            self.write(path)

    def rounds(self) -> dict[tuple[float, float], int]:
        """Returns the number of rounds at each (sampling rate, noise multiplier)."""
        totals: collections.Counter[tuple[float, float]] = collections.Counter()
        for (_, rate, multiplier), count in self._counts.items():
            totals[rate, multiplier] += count
        return totals

    def entries(self) -> list[list[Any]]:
        """Returns the counts in their stored form: [ledger's name, rate, multiplier, rounds]."""
        return [[*key, count] for key, count in self._counts.items()]

    def merge(self, entries: Iterable[Sequence[Any]], draws: Mapping[str, int] | None = None) -> None:
        self._counts |= collections.Counter({(name, float(q), float(z)): int(n) for name, q, z, n in entries})
        self.draws |= {name: int(digest) for name, digest in dict(draws or {}).items()}

    def relatives(self) -> list[Ledger]:
        """Returns the other ledgers of this process that have counted rounds of one of this ledger's runs."""
        return [other for other in list(_OF_THIS_PROCESS.values()) if other is not self and other.runs & self.runs]

    def take_over(self, other: Ledger) -> None:
        """Continues from all that another ledger has counted, and writes to that one's files too."""
        self.merge(other.entries(), other.draws)
        if not other.runs <= self.runs:  # round numbers start again, and a key must not repeat its numbers with them
            self.branch = sum(self._counts.values())
        self.runs |= other.runs
        self.files |= other.files

    def read(self, path: pathlib.Path) -> None:
        """Merges the rounds that a file counts, if the file exists."""
        if not path.exists():
            return
        try:
            content = json.loads(path.read_bytes())
            if content["version"] != _VERSION:
                raise ValueError(f"it has version {content['version']!r}, which needs a newer keras_fed")
            self.merge(content["released"], content.get("draws"))
        except (ValueError, LookupError, TypeError) as error:
            raise CheckpointError(
                f"{str(path)!r}, which counts the private rounds that were released, cannot be read ({error}). Restore "
                "it. If you remove it, epsilon leaves out the rounds after the last checkpoint."
            ) from error

    def write(self, path: pathlib.Path) -> None:
        """Merges this ledger into a file, to which another continuation of the run may have added rounds."""
        both = Ledger()
        both.read(path)
        both.merge(self.entries(), self.draws)
        with atomic.file(path) as stream:
            stream.write(json.dumps({"version": _VERSION, "released": both.entries(), "draws": both.draws}).encode())
