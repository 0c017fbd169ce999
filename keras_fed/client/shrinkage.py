"""Follows the rows that a client never reads, where L2 or weight decay shrinks them all by one factor.

A client's compact table gets one more row, the *proxy*, that nothing looks up. It has the joint norm of the unread
rows, so penalties and clipping come out as on the whole table, and it shrinks as they would.
"""

import numpy as np

from keras_fed.backends.common.row_finder import TableReads
from keras_fed.core.update import RowBatch

# The rows that were read, less their shrinkage, and for each client the fraction of itself by which every row changed.
RowsAndShrink = tuple[RowBatch, np.ndarray | None]

_SMALLEST = 2.0**-40  # too small to show in a norm, yet large enough to show the factor


def with_proxy_rows(values: np.ndarray, reads: TableReads, squared_norm: float | np.ndarray) -> np.ndarray:
    """Adds a proxy after each client's rows. `squared_norm` is the whole table's, or 0 if no penalty needs it."""
    flat = values.reshape(len(values), np.prod(values.shape[1:], dtype=int))
    count = len(reads.starts) - 1
    read = (
        np.bincount(reads.owners(), np.einsum("ij,ij->i", flat, flat), count)
        if np.any(squared_norm)
        else np.zeros(count)
    )
    proxies = np.zeros((count, flat.shape[1]), values.dtype)
    proxies[:, 0] = np.maximum(np.sqrt(np.maximum(squared_norm - read, 0)), _SMALLEST)
    return np.insert(flat, reads.starts[1:], proxies, axis=0).reshape(-1, *values.shape[1:])


def proxy_rows(reads: TableReads) -> np.ndarray:
    """Returns where each client's proxy row lies in the compact tables."""
    return reads.starts[1:] + np.arange(len(reads.starts) - 1)


def without_proxy_rows(before: np.ndarray, change: np.ndarray, reads: TableReads, shrinks: bool) -> RowsAndShrink:
    """Splits the change of compact tables into that of the real rows and the shrinkage that the proxies show."""
    proxies = proxy_rows(reads)
    shrink = None
    if shrinks:
        shrink = change.reshape(len(change), -1)[proxies, 0] / before.reshape(len(change), -1)[proxies, 0]
        change = change - (before.T * np.repeat(shrink, np.diff(reads.starts) + 1)).T
    rows = RowBatch(reads.rows, np.delete(change, proxies, axis=0), reads.starts, reads.real)
    return rows, None if shrink is None else shrink.astype(np.float64)[:, None]


def from_whole_table(before: np.ndarray, changes: np.ndarray, reads: TableReads, shrinks: bool) -> RowsAndShrink | None:
    """Finds the rows and the shrinkage in changes of the whole table. Returns None if unread rows moved unevenly."""
    values, factors = [], []
    for change, start, end in zip(changes, reads.starts, reads.starts[1:], strict=False):
        rows = reads.rows[start:end]
        old, moved = (np.delete(array, rows, axis=0).astype(np.float64) for array in (before, change))
        if shrinks and not old.any():
            return None
        factor = np.vdot(old, moved) / np.vdot(old, old) if shrinks else 0.0
        if np.isfinite(change).all() and not np.allclose(moved, factor * old, 0, 1e-5 * np.abs(old).max(initial=0)):
            return None
        values.append((change[rows] - factor * before[rows]).astype(change.dtype))
        factors.append(factor)
    changed = RowBatch(reads.rows, np.concatenate(values), reads.starts, reads.real)
    return changed, np.array(factors, np.float64)[:, None] if shrinks else None
