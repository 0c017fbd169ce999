"""Scales each client's update down to a norm."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from keras_fed.client.updates import Updates


def clipped(
    updates: Updates,
    positions: Sequence[int],
    norm: float,
    rows_of: Callable[[int, np.ndarray], np.ndarray],
    squared_norm_of: Callable[[int], float],
) -> Updates:
    """The update of these weights together. That includes the shrinkage of rows that a client has not read."""
    count = len(updates.clients)
    squares = np.zeros(count)
    for i in positions:
        if i in updates.dense:
            squares += _dots(updates.dense[i], updates.dense[i])
            continue
        table = updates.tables[i]
        owners = table.per_row(np.arange(count))
        squares += np.bincount(owners, _dots(table.values, table.values), count)
        if table.shrink is not None:  # |s W + d|^2 = s^2 |W|^2 + 2 s W.d + |d|^2
            shrink = table.shrink.astype(np.float64)
            overlap = np.bincount(owners, _dots(rows_of(i, table.rows), table.values), count)
            squares += shrink**2 * squared_norm_of(i) + 2 * shrink * overlap
    factors = norm / np.maximum(np.sqrt(np.maximum(squares, 0)), norm)
    dense, tables = dict(updates.dense), dict(updates.tables)
    with np.errstate(invalid="ignore"):  # an update that is not finite stays so, and is left out later
        for i in positions:
            if i in dense:
                dense[i] = _scaled(dense[i], factors)
            else:
                table = tables[i]
                values, shrunk = _scaled(table.values, table.per_row(factors)), table.shrink
                tables[i] = dataclasses.replace(
                    table, values=values, shrink=None if shrunk is None else shrunk * factors
                )
    return dataclasses.replace(updates, dense=dense, tables=tables)


def _dots(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    shape = len(one), math.prod(one.shape[1:])
    return np.einsum("ij,ij->i", one.reshape(shape), other.reshape(shape), dtype=np.float64)


def _scaled(values: np.ndarray, factors: np.ndarray) -> np.ndarray:
    return values * factors.astype(values.dtype).reshape(-1, *(1,) * (values.ndim - 1))
