"""Some rows of an embedding table, and sums of such rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_fed.plumbing import sorting

_BUFFER_FROM = 1.0  # entries per row of the table; `benchmarks/scaling.py --only merging` shows the crossover


class Rows:
    """Values for some rows of an embedding table. All other rows count as zero.

    Rows can be added to and subtracted from other `Rows`, and multiplied or divided by a number.

    Attributes:
        rows: The row numbers, rising, each once.
        values: One entry for each, so of shape `(len(rows), *table.shape[1:])`.
    """

    __array_ufunc__ = None  # so that `np.float32(2) * rows` comes here

    def __init__(self, rows: Any, values: Any) -> None:
        self._pieces = [Piece(np.asarray(rows), np.asarray(values))]

    @classmethod
    def sum_of(cls, pieces: Sequence[Piece]) -> Rows:
        """Returns the sum of the pieces. It is computed when `rows` or `values` is read, which a plain step avoids."""
        total = cls.__new__(cls)
        total._pieces = list(pieces)
        return total

    @property
    def pieces(self) -> list[Piece]:
        return self._pieces

    @functools.cached_property
    def _whole(self) -> Piece:
        first, *others = self._pieces
        plain = not others and isinstance(first.factors, float) and first.factors == 1
        self._pieces = [first if plain else sum_of_pieces(self._pieces)]
        return self._pieces[0]

    @property
    def rows(self) -> np.ndarray:
        return self._whole.rows

    @property
    def values(self) -> np.ndarray:
        return self._whole.values

    def to_dense(self, num_rows: int) -> np.ndarray:
        """Returns the whole table, with zeros in all other rows."""
        dense = np.zeros((num_rows, *self.values.shape[1:]), self.values.dtype)
        dense[self.rows] = self.values
        return dense

    def __add__(self, other: Rows) -> Rows:
        return Rows.sum_of([*self._pieces, *other._pieces]) if isinstance(other, Rows) else NotImplemented

    def __sub__(self, other: Rows) -> Rows:
        return self + -other

    def __mul__(self, factor: float) -> Rows:
        return Rows.sum_of([piece._replace(factors=piece.factors * float(factor)) for piece in self._pieces])

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> Rows:
        return self * (1 / float(divisor))

    def __neg__(self) -> Rows:
        return self * -1

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (self.rows, self.values)

    def __repr__(self) -> str:
        return f"Rows(rows={self.rows!r}, values={self.values!r})"


class Piece(NamedTuple):
    """One term of a sum of rows. It adds `values` times `factors` to `rows`, which are distinct and sorted."""

    rows: np.ndarray
    values: np.ndarray
    factors: np.ndarray | float = 1.0  # one for all rows, or one each

    def scaled(self, at: slice = slice(None)) -> np.ndarray:
        if isinstance(self.factors, float):
            return self.values[at] * self.factors
        return times(self.values[at], self.factors[at])


class Entries(NamedTuple):
    """Rows from several clients, in any order: `values[i]` belongs to row `rows[i]`, and carries `weight[i]`."""

    rows: np.ndarray
    values: np.ndarray
    weight: np.ndarray

    @classmethod
    def join(cls, parts: Sequence[Entries]) -> Entries:
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*parts, strict=True)))


def times(values: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Returns the values with each entry along the first axis multiplied by its own factor."""
    return values * factors.astype(values.dtype).reshape(-1, *(1,) * (values.ndim - 1))


def as_matrix(values: np.ndarray) -> np.ndarray:
    """Returns the values with all axes but the first flattened into one."""
    return values.reshape(len(values), math.prod(values.shape[1:]))


def prefers_buffer(entries: int, table_rows: int) -> bool:
    """Returns whether so many entries are summed faster in a buffer of the table's size than by sorting."""
    return table_rows > 1 and entries >= _BUFFER_FROM * table_rows


def sum_by_row(part: Entries, factors: np.ndarray | None = None, table_rows: int = 0) -> Entries:
    """Returns each row once, in order, with the sum of its weights and the sum of its values times their factors.

    Both methods add the same numbers in the same order, so the choice does not change the result.
    """
    if prefers_buffer(len(part.rows), table_rows):
        return sum_in_buffer(part, factors, table_rows)
    return sum_by_sorting(part, factors)


def sum_in_buffer(part: Entries, factors: np.ndarray | None, table_rows: int) -> Entries:
    """Does `sum_by_row` in a buffer of the table's size."""
    import scipy.sparse

    count, shape = len(part.rows), part.values.shape[1:]
    entries = np.ones(count, part.values.dtype) if factors is None else factors.astype(part.values.dtype)
    index = np.int32 if max(count, table_rows) < 2**31 else np.int64
    adder = scipy.sparse.csc_array(
        (entries, part.rows.astype(index), np.arange(count + 1, dtype=index)), (table_rows, count)
    )
    sums = (adder @ part.values.reshape(count, math.prod(shape))).reshape(table_rows, *shape)
    rows = np.flatnonzero(np.bincount(part.rows, minlength=table_rows))
    return Entries(rows, sums.take(rows, axis=0), np.bincount(part.rows, part.weight, table_rows)[rows])


def sum_by_sorting(part: Entries, factors: np.ndarray | None) -> Entries:
    """Does `sum_by_row` by sorting the entries, at a cost that does not depend on the table's size."""
    import scipy.sparse

    count, shape = len(part.rows), part.values.shape[1:]
    if not count:
        return part
    rows, order = sorting.sort_with_order(part.rows)
    entries = np.ones(count, part.values.dtype) if factors is None else factors[order].astype(part.values.dtype)
    values = part.values.reshape(count, math.prod(shape))
    starts = np.flatnonzero(sorting.is_first(rows))
    if len(starts) == 1:  # a dense weight
        sums = np.einsum("i,ij->j", entries, values)
    else:
        index = np.int32 if count < 2**31 else np.int64
        layout = order.astype(index), np.append(starts, count).astype(index)
        sums = scipy.sparse.csr_array((entries, *layout), (len(starts), count)) @ values
    return Entries(rows[starts], sums.reshape(len(starts), *shape), np.add.reduceat(part.weight[order], starts))


def sum_of_pieces(pieces: Sequence[Piece]) -> Piece:
    """Returns the sum of the pieces as one piece."""
    summed = sum_by_row(
        Entries.join([Entries(piece.rows, piece.scaled(), np.zeros(len(piece.rows))) for piece in pieces])
    )
    return Piece(summed.rows, summed.values)
