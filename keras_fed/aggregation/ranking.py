"""The mean of the middle values of each coordinate, which the median and the trimmed mean both are."""

from collections.abc import Callable

import numpy as np

from keras_fed.core.rows import as_matrix

_BLOCK_VALUES = 2**20  # that are sorted at a time, so that a round's changes are not copied again


def middle_mean(rows: np.ndarray, values: np.ndarray, cut: Callable[[int], int]) -> tuple[np.ndarray, np.ndarray]:
    """As `Rule.aggregate`. For a row with so many readers, `cut(readers)` values are dropped at each end."""
    moved, first, readers = np.unique(rows, return_index=True, return_counts=True)
    flat = as_matrix(values)
    changes = np.empty((len(moved), flat.shape[1]), values.dtype)
    for count in np.unique(readers).tolist():
        alike, middle = np.flatnonzero(readers == count), slice(cut(count), count - cut(count))
        width = max(1, min(flat.shape[1], _BLOCK_VALUES // count))
        height = max(1, _BLOCK_VALUES // (count * width))
        for at in (alike[top : top + height] for top in range(0, len(alike), height)):
            for columns in (slice(left, left + width) for left in range(0, flat.shape[1], width)):
                block = flat[first[at, None] + np.arange(count), columns]
                block.sort(axis=1)
                changes[at, columns] = block[:, middle].mean(axis=1, dtype=np.float64)
    return moved, changes.reshape(len(moved), *values.shape[1:])
