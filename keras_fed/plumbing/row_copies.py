"""Copies rows into and out of a large array faster than NumPy's indexing does."""

import numpy as np

from keras_fed.plumbing import aligned


def take(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Returns `table[rows]` in aligned memory, for rows that are known to exist."""
    return table.take(rows, 0, aligned.shareable((len(rows), *table.shape[1:]), table.dtype), mode="clip")


def put(table: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
    """Does `table[rows] = values`, for contiguous arrays of the same type."""
    if len(rows):
        _whole_rows(table).put(rows, _whole_rows(values))


def _whole_rows(array: np.ndarray) -> np.ndarray:
    """Returns a view with one element per row, so that NumPy copies a row in one go."""
    flat = array.reshape(len(array), -1)
    return flat.view(f"V{flat[0].nbytes}")[:, 0]
