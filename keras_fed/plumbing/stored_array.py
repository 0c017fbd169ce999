"""A large array that stays in its file, and is read a block at a time."""

from __future__ import annotations

import dataclasses
import math
import os
import weakref
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

_BLOCK_BYTES = 2**23


class OpenFile:
    """Keeps a stream's file readable for as long as this object lives, even if the file is replaced or removed."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._descriptor = os.dup(stream.fileno())
        self.size = os.fstat(self._descriptor).st_size
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, offset: int, count: int) -> bytes:
        """Returns `count` bytes from `offset` on. It restores the file's position, which the original stream shares."""
        position = os.lseek(self._descriptor, 0, os.SEEK_CUR)
        with open(self._descriptor, "rb", closefd=False) as stream:
            stream.seek(offset)
            content = stream.read(count)
        os.lseek(self._descriptor, position, os.SEEK_SET)
        return content


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """An array whose values lie in a file, in C order from `offset` on."""

    file: OpenFile
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, dtype: Any) -> StoredArray:
        return dataclasses.replace(self, dtype=np.dtype(dtype))

    def rows(self, start: int, end: int) -> np.ndarray:
        """Reads the rows from `start` up to `end`."""
        row_bytes = self.nbytes // self.shape[0]
        content = self.file.read(self.offset + start * row_bytes, (end - start) * row_bytes)
        return np.frombuffer(content, self.dtype).reshape(-1, *self.shape[1:])


def blocks(array: np.ndarray | StoredArray) -> Iterator[tuple[int, np.ndarray]]:
    """Yields the array in blocks of about 8 MB, each with the number of its first row."""
    count = array.shape[0]
    step = max(1, _BLOCK_BYTES * count // max(array.nbytes, 1))
    for start in range(0, count, step):
        end = min(start + step, count)
        yield start, array.rows(start, end) if isinstance(array, StoredArray) else array[start:end]
