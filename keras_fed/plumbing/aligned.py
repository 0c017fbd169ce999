"""Arrays that are aligned in memory, so that a framework can use them without a copy."""

import contextlib
import math
import queue
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

Allocate = Callable[[tuple[int, ...], np.dtype], np.ndarray]


def shareable(shape: tuple[int, ...], dtype: np.dtype, make: Any = np.empty) -> np.ndarray:
    """Returns a new array that is aligned to 64 bytes. `make` is like `np.empty` or `np.zeros`."""
    size = math.prod(shape) * dtype.itemsize
    memory = make(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Returns `np.concatenate(arrays)`, aligned to 64 bytes."""
    shape, dtype = (sum(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype
    return np.concatenate(arrays, out=None if dtype.hasobject else shareable(shape, dtype))


class Scratch:
    """Blocks of memory that are used again and again, since new memory takes longer to map than to fill."""

    def __init__(self, block_bytes: int) -> None:
        self._block_bytes, self._free = block_bytes, queue.SimpleQueue[np.ndarray]()

    @contextlib.contextmanager
    def lent(self) -> Iterator[Allocate]:
        """Yields a function like `shareable`, whose arrays may be overwritten once the context has ended well."""
        try:
            block = self._free.get_nowait()
        except queue.Empty:
            block = shareable((self._block_bytes,), np.dtype(np.uint8))
        used = 0

        def cut(size: int, dtype: Any) -> np.ndarray:
            nonlocal used
            if used + size > len(block):
                return np.empty(size, dtype)
            used += size
            return block[used - size : used]

        yield lambda shape, dtype: shareable(shape, dtype, cut)
        self._free.put(block)
