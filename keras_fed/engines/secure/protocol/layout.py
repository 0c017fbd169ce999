"""Named arrays and rows of tables as one vector of fixed-point numbers, which is the same size for every member."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_fed.core.rows import Rows
from keras_fed.core.update import Change, values_of
from keras_fed.engines.secure.protocol import fixed_point

Values = Mapping[str, Change]  # by the name of a part. One that is absent is zeros


class VectorPart(NamedTuple):
    """One array of a sum. Of a table, only the `rows` have a place, if they are given.

    It has one scale, or with `scale_each` one for each entry.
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
    """The places of some parts in a vector, for a group of so many members."""

    def __init__(self, parts: Sequence[VectorPart], members: int) -> None:
        self.parts, self.members = parts, members
        self.size = sum(math.prod(part.laid_out) for part in parts)
        self.scales = sum(math.prod(part.scales) for part in parts)

    def levels(self, values: Values) -> np.ndarray:
        largest = []
        for part in self.parts:
            magnitudes = np.abs(values_of(values.get(part.name, np.zeros(part.scales))))
            largest.append(np.ravel(magnitudes if part.scale_each else magnitudes.max(initial=0)))
        return fixed_point.levels(np.concatenate(largest, dtype=np.float64))

    def plus(self, values: Values, names: Collection[str], make: Callable[[tuple[int, ...]], np.ndarray]) -> Values:
        """Adds an array that `make` gives to all places of each of these parts."""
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
            place[_places_of(value, part)] += fixed_point.encode(values_of(value), level, self.members)
            if withheld and part.name in withheld:
                place[withheld[part.name]] = 0

    def read(self, total: np.ndarray, levels: np.ndarray) -> dict[str, np.ndarray]:
        """The sum of each part, in float64."""
        places = self._places(total, levels)
        return {part.name: fixed_point.decode(place, level, self.members) for part, level, place in places}

    def _places(self, vector: np.ndarray, levels: np.ndarray) -> Iterator[tuple[VectorPart, np.ndarray, np.ndarray]]:
        for part in self.parts:
            size, scales = math.prod(part.laid_out), math.prod(part.scales)
            yield part, levels[:scales].reshape(part.scales), vector[:size].reshape(part.laid_out)
            vector, levels = vector[size:], levels[scales:]


def _places_of(value: Change, part: VectorPart) -> Any:
    if not isinstance(value, Rows):
        return ...
    return value.rows if part.rows is None else np.searchsorted(part.rows, value.rows)
