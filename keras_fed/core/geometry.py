"""Inner products of whole updates, without making any embedding table dense."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_fed.core.rows import Rows, as_matrix
from keras_fed.core.update import SHRINK, GlobalTables, Update, above_rounding

_BLOCK_VALUES = 2**20  # of dense changes that are held in float64 at a time


def inner_products(updates: Sequence[Update], others: Sequence[Update] | None = None) -> np.ndarray:
    """Returns the matrix of inner products of `updates` with `others`, or by default with one another.

    Norms, distances and cosines all follow from it. It counts the shrinkage of rows that were not read.
    """
    left = list(updates)
    right = left if others is None else list(others)
    products = np.zeros((len(left), len(right)))
    for key in left[0] if left and right else ():
        if not isinstance(key, int) or key not in right[0]:
            continue
        ours, theirs = [update[key] for update in left], [update[key] for update in right]
        if isinstance(ours[0], Rows) or isinstance(theirs[0], Rows):
            of_weight = _of_rows(list(map(_as_rows, ours)), list(map(_as_rows, theirs)))
        else:
            of_weight = _of_arrays(ours, theirs)
        if (SHRINK, key) in left[0] or (SHRINK, key) in right[0]:
            tables = next(update.tables for update in (*left, *right) if update.tables is not None)
            (s, overlap), (t, other_overlap) = _shrinkage(left, key, tables), _shrinkage(right, key, tables)
            of_shrinkage = np.outer(s, t) * tables.squared_norm(key)
            of_weight += of_shrinkage + np.outer(s, other_overlap) + np.outer(overlap, t)
            if others is None:
                np.fill_diagonal(of_weight, above_rounding(np.diag(of_weight), np.diag(of_shrinkage)))
        products += of_weight
    return products


def _as_rows(change: Any) -> Rows:
    return change if isinstance(change, Rows) else Rows(np.arange(len(change)), change)


def _of_arrays(left: Sequence[Any], right: Sequence[Any]) -> np.ndarray:
    """Returns the inner products of one dense weight's changes."""
    products, width = np.zeros((len(left), len(right))), max(1, _BLOCK_VALUES // (len(left) + len(right)))
    for start in range(0, np.size(left[0]), width):
        a, b = (np.array([np.ravel(x)[start : start + width] for x in side], np.float64) for side in (left, right))
        products += a @ b.T
    return products


def _of_rows(left: Sequence[Rows], right: Sequence[Rows]) -> np.ndarray:
    """Returns the inner products of one embedding table's changes."""
    import scipy.sparse

    union, width = np.unique(np.concatenate([r.rows for r in (*left, *right)])), as_matrix(left[0].values).shape[1]

    def one_line_each(side: Sequence[Rows]) -> Any:
        rows = np.searchsorted(union, np.concatenate([r.rows for r in side]))
        columns = (rows[:, None] * width + np.arange(width)).ravel()
        values = np.concatenate([r.values.ravel() for r in side], dtype=np.float64)
        starts = np.cumsum([0, *(r.values.size for r in side)])
        return scipy.sparse.csr_array((values, columns, starts), (len(side), len(union) * width))

    return (one_line_each(left) @ one_line_each(right).T).toarray()


def _shrinkage(updates: Sequence[Update], position: int, tables: GlobalTables) -> tuple[np.ndarray, np.ndarray]:
    """Returns each update's shrinkage of a table, and the inner product of the table with that update's rows."""
    shrinks: list[Any] = [update.get((SHRINK, position), [0.0]) for update in updates]
    changes = [_as_rows(update[position]) for update in updates]
    overlaps = [np.sum(tables.rows(position, c.rows) * c.values, dtype=np.float64) for c in changes]
    return np.ravel(shrinks), np.array(overlaps)
