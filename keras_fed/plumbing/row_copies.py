"""Copies rows into a large array faster than NumPy's indexing does."""

import numpy as np


def put(table: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
    """Does `table[rows] = values`, for contiguous arrays of the same type."""
    if len(rows):
        _whole_rows(table).put(rows, _whole_rows(values))


def _whole_rows(array: np.ndarray) -> np.ndarray:
    """Returns a view with one element per row, so that NumPy copies a row in one go."""
    flat = array.reshape(len(array), -1)
    return flat.view(f"V{flat[0].nbytes}")[:, 0]
