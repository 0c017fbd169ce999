"""Weighted values by row, and their sums."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_fed.core import sorting

_BUFFER_FROM = 1.0  # entries per row of the table; `benchmarks/scaling.py --only merging` shows the crossover


class Rows(NamedTuple):
    """`values[i]` belongs to row `rows[i]`, and carries `weight[i]`. A dense weight counts as a table of one row."""

    rows: np.ndarray
    values: np.ndarray
    weight: np.ndarray

    @classmethod
    def join(cls, parts: Sequence[Rows]) -> Rows:
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*parts, strict=True)))


class Piece(NamedTuple):
    """Part of a table's change: `rows`, each once and in order, move by `values` times `factors`."""

    rows: np.ndarray
    values: np.ndarray
    factors: np.ndarray | float = 1.0  # one for all rows, or one each

    def scaled(self, at: slice = slice(None)) -> np.ndarray:
        if isinstance(self.factors, float):
            return self.values[at] * self.factors
        return self.values[at] * self.factors[at].astype(self.values.dtype).reshape(-1, *(1,) * (self.values.ndim - 1))


def prefers_buffer(entries: int, table_rows: int) -> bool:
    return table_rows > 1 and entries >= _BUFFER_FROM * table_rows


def sum_by_row(part: Rows, factors: np.ndarray | None = None, table_rows: int = 0) -> Rows:
    """Each row once, in order, with the sum of its weights and the sum of its values times their factors.

    Both ways to get there add the same numbers in the same order.
    """
    if prefers_buffer(len(part.rows), table_rows):
        return sum_in_buffer(part, factors, table_rows)
    return sum_by_sorting(part, factors)


def sum_in_buffer(part: Rows, factors: np.ndarray | None, table_rows: int) -> Rows:
    import scipy.sparse

    count, shape = len(part.rows), part.values.shape[1:]
    entries = np.ones(count, part.values.dtype) if factors is None else factors.astype(part.values.dtype)
    index = np.int32 if max(count, table_rows) < 2**31 else np.int64
    adder = scipy.sparse.csc_array(
        (entries, part.rows.astype(index), np.arange(count + 1, dtype=index)), (table_rows, count)
    )
    sums = (adder @ part.values.reshape(count, math.prod(shape))).reshape(table_rows, *shape)
    rows = np.flatnonzero(np.bincount(part.rows, minlength=table_rows))
    return Rows(rows, sums.take(rows, axis=0), np.bincount(part.rows, part.weight, table_rows)[rows])


def sum_by_sorting(part: Rows, factors: np.ndarray | None) -> Rows:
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
    return Rows(rows[starts], sums.reshape(len(starts), *shape), np.add.reduceat(part.weight[order], starts))


def sum_of_pieces(pieces: Sequence[Piece]) -> Piece:
    summed = sum_by_row(Rows.join([Rows(piece.rows, piece.scaled(), np.zeros(len(piece.rows))) for piece in pieces]))
    return Piece(summed.rows, summed.values)
