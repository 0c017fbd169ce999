"""The vectors that members add up: what the server requests, where each array lies, and how numbers are encoded.

Real numbers become 64-bit integers that add up without overflow, at a scale that the group finds for itself. An
array's *level* is the order of magnitude of its largest entry, in powers of 16. A first sum shows the highest level
among the members and nothing else. The values are then rounded to 62 bits, less what the size of the group needs for
the sum. In a group of 100, that is within 2^-51 of the largest entry that any member has in that array.
"""

from __future__ import annotations

import dataclasses
import math
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_fed.core.rows import Rows
from keras_fed.core.update import Change, values_of

Values = Mapping[str, Change]  # by the name of a part. A missing part counts as zeros

_STEP = 4  # bits from one level to the next
_LOWEST = -256  # at level 0, all entries are below 2 to this power
BEYOND = 129  # the level of an array with an entry that is not finite, or at least 2^256


def levels_of(magnitudes: np.ndarray) -> np.ndarray:
    """Returns the level of each magnitude."""
    found = np.clip(-((_LOWEST - np.frexp(magnitudes)[1]) // _STEP), 0, BEYOND) * (magnitudes != 0)
    return np.where(np.isfinite(magnitudes), found, BEYOND).astype(np.int32)


def votes(own_levels: np.ndarray) -> np.ndarray:
    """Returns `BEYOND` words for each level: random up to that level, and zero above it.

    A sum of words of which any is random is itself random, so it does not show how many members have reached a level.
    """
    reached = (np.arange(BEYOND) < own_levels[:, None]).reshape(-1)
    return random_words(len(reached)) * reached


def highest(summed_votes: np.ndarray) -> np.ndarray:
    """Returns, for each array, the highest level that any member has voted for."""
    reached = summed_votes.reshape(-1, BEYOND) != 0
    return (reached * np.arange(1, BEYOND + 1)).max(axis=1).astype(np.int32)


def random_words(count: int) -> np.ndarray:
    return np.frombuffer(secrets.token_bytes(8 * count), np.uint64)


def encode(values: np.ndarray, level: np.ndarray, members: int) -> np.ndarray:
    """Returns values as fixed-point words. It rounds towards zero, so that it never raises a norm.

    Args:
        level: The group's level, for all values or for each.
    """
    if (level == BEYOND).any():
        values = np.where(level == BEYOND, 0, values)
    return np.asarray(np.multiply(values, _scale(level, members), dtype=np.float64)).astype(np.int64).view(np.uint64)


def decode(words: np.ndarray, level: np.ndarray, members: int) -> np.ndarray:
    """Returns the real numbers that summed words stand for, with NaN where the level is `BEYOND`."""
    return np.asarray(words.view(np.int64) / np.where(level == BEYOND, np.nan, _scale(level, members)))


def _scale(level: np.ndarray, members: int) -> np.ndarray:
    """Returns the factor from real numbers to words. It is a power of two, so that whole numbers stay exact."""
    return np.ldexp(1.0, 62 - (members - 1).bit_length() - (_LOWEST + _STEP * level))


class VectorPart(NamedTuple):
    """One named array in a sum's vector.

    Attributes:
        rows: For a table, the only rows that have a place in the vector. With None, all do.
        scale_each: Whether each entry has a scale of its own. Otherwise the array has one.
    """

    name: str
    shape: tuple[int, ...]
    rows: np.ndarray | None = None
    scale_each: bool = False

    @property
    def laid_out(self) -> tuple[int, ...]:
        return self.shape if self.rows is None else (len(self.rows), *self.shape[1:])

    @property
    def scales(self) -> tuple[int, ...]:
        return self.shape if self.scale_each else ()


class VectorLayout:
    """Says where each part lies in a vector, which has the same size for all `members` of a group."""

    def __init__(self, parts: Sequence[VectorPart], members: int) -> None:
        self.parts, self.members = parts, members
        self.size = sum(math.prod(part.laid_out) for part in parts)
        self.scales = sum(math.prod(part.scales) for part in parts)

    def levels(self, values: Values) -> np.ndarray:
        """Returns the level of each scale, for one member's values."""
        largest = []
        for part in self.parts:
            magnitudes = np.abs(values_of(values.get(part.name, np.zeros(part.scales))))
            largest.append(np.ravel(magnitudes if part.scale_each else magnitudes.max(initial=0)))
        return levels_of(np.concatenate(largest, dtype=np.float64))

    def plus(self, values: Values, names: Collection[str], make: Callable[[tuple[int, ...]], np.ndarray]) -> Values:
        """Returns the values, with `make(shape)` added to all places of each of the named parts."""
        result = dict(values)
        for part in (part for part in self.parts if part.name in names):
            total = make(part.laid_out).astype(np.float64)
            if (value := values.get(part.name)) is not None:
                total[_places_of(value, part)] += values_of(value)
            result[part.name] = total if part.rows is None else Rows(part.rows, total)
        return result

    def add(
        self, vector: np.ndarray, values: Values, levels: np.ndarray, withheld: Mapping[str, np.ndarray] | None = None
    ) -> None:
        """Adds one member's values, whose rows must have places. `levels` are the group's.

        Args:
            withheld: By part, the places of rows that are to stay zero.
        """
        for part, level, place in self._places(vector, levels):
            if (value := values.get(part.name)) is None:
                continue
            place[_places_of(value, part)] += encode(values_of(value), level, self.members)
            if withheld and part.name in withheld:
                place[withheld[part.name]] = 0

    def read(self, total: np.ndarray, levels: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the sum of each part, in float64."""
        places = self._places(total, levels)
        return {part.name: decode(place, level, self.members) for part, level, place in places}

    def _places(self, vector: np.ndarray, levels: np.ndarray) -> Iterator[tuple[VectorPart, np.ndarray, np.ndarray]]:
        for part in self.parts:
            size, scales = math.prod(part.laid_out), math.prod(part.scales)
            yield part, levels[:scales].reshape(part.scales), vector[:size].reshape(part.laid_out)
            vector, levels = vector[size:], levels[scales:]


def _places_of(value: Change, part: VectorPart) -> Any:
    if not isinstance(value, Rows):
        return ...
    return value.rows if part.rows is None else np.searchsorted(part.rows, value.rows)


@dataclasses.dataclass(frozen=True)
class SumRequest:
    """The server's request for one secure sum. Every member gets the same.

    Attributes:
        name: Says what each member is to add: "changed", "count", "levels" or "values".
        size: The length of its vector.
        word_bytes: The bytes of each entry.
        fields: Further instructions, as plain JSON. Those that are arrays go in `arrays`.
    """

    name: str
    size: int
    word_bytes: int
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    arrays: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def zeros(self) -> np.ndarray:
        return np.zeros(self.size, f"u{self.word_bytes}")


def layout_of(step: SumRequest) -> VectorLayout:
    """Returns the layout that a request for "levels" describes."""
    parts = [
        VectorPart(name, tuple(shape), rows and step.arrays[rows], each)
        for name, shape, rows, each in step.fields["parts"]
    ]
    return VectorLayout(parts, step.fields["members"])


def union_name(table: int) -> str:
    """Returns the name of a request's array that holds a table's union."""
    return f"union.{table}"


def withheld_name(part: str) -> str:
    """Returns the name of a request's array that lists the rows of a part which must stay zero."""
    return f"withheld.{part}"


def rows_name(position: int) -> str:
    """Returns the name of a request's array that holds a weight's values for the rows in the union."""
    return f"weights.{position}"
