"""Arrays that are aligned in memory, so that a framework can use them without a copy."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np


def shareable(shape: tuple[int, ...], dtype: np.dtype, make: Any = np.empty) -> np.ndarray:
    """Returns a new array that is aligned to 64 bytes. `make` is `np.empty` or `np.zeros`."""
    size = math.prod(shape) * dtype.itemsize
    memory = make(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Returns `np.concatenate(arrays)`, aligned to 64 bytes."""
    shape, dtype = (sum(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype
    return np.concatenate(arrays, out=None if dtype.hasobject else shareable(shape, dtype))
