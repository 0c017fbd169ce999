"""Weighted values by row, and their sums."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Rows(NamedTuple):
    """`values[i]` belongs to row `rows[i]`, and carries `weight[i]`. A dense weight counts as a table of one row."""

    rows: np.ndarray
    values: np.ndarray
    weight: np.ndarray

    @classmethod
    def join(cls, parts: Sequence[Rows]) -> Rows:
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*parts, strict=True)))


def scaled(values: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Each entry of `values` times its factor."""
    return values * factors.astype(values.dtype).reshape(-1, *(1,) * (values.ndim - 1))


def sum_by_row(part: Rows, factors: np.ndarray | None = None) -> Rows:
    """Each row once, in order, with the sum of its weights and the sum of its values times their factors."""
    import scipy.sparse

    count = len(part.rows)
    if not count:
        return part
    order = np.argsort(part.rows, kind="stable")
    rows = part.rows[order]
    starts = np.flatnonzero(np.concatenate([[True], rows[1:] != rows[:-1], [True]]))
    entries = np.ones(count, part.values.dtype) if factors is None else factors[order].astype(part.values.dtype)
    adder = scipy.sparse.csr_matrix((entries, order, starts), (len(starts) - 1, count))
    sums = adder @ part.values.reshape(count, math.prod(part.values.shape[1:]))
    weight = np.add.reduceat(part.weight[order], starts[:-1])
    return Rows(rows[starts[:-1]], sums.reshape(len(weight), *part.values.shape[1:]), weight)
