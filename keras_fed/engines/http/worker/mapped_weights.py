"""Keeps a worker's large weights in files, so that they take no memory.

Such a weight is a temporary file that is mapped into memory. Until the final weights come, the file is one hole, which
takes no room on the disk either. Nothing reads it, since a worker fetches the rows that it needs from the server.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import pathlib
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.errors import WriteError

_LARGE_BYTES = 2**22


@dataclasses.dataclass
class MappedWeights:
    """Maps the large weights of a model that was given as a function to files.

    Attributes:
        directory: Where the files go. None stands for the system's folder for temporary files.
    """

    directory: pathlib.Path | None
    _made: list[tuple[Any, Callable[[], Any]]] = dataclasses.field(default_factory=list)  # with their initializers

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Makes each large variable that is created in the block a file of zeros. Call `settle` afterwards."""
        with backends.active().variables.allocating(self._array_if_large) as made:
            try:
                yield
            finally:
                self._made += made

    def settle(self, model: keras.Model) -> None:
        """Initializes the mapped variables that are not weights of the model, since the server will not send those."""
        weights = {id(keras_internals.storage(weight)) for weight in keras_internals.weights_of(model)}
        for variable, initializer in self._made:
            if id(variable) not in weights:
                variable.assign(initializer())
        self._made.clear()

    def array(self, shape: tuple[int, ...], dtype: np.dtype, pieces: Iterable[np.ndarray] = ()) -> np.ndarray:
        """Returns a mapped array with the pieces end to end, then zeros. Its file is deleted with the array."""
        size = math.prod(shape) * dtype.itemsize
        try:
            if self.directory is not None:
                self.directory.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.directory) as stream:
                for piece in pieces:
                    stream.write(piece.tobytes())
                stream.truncate(size)
                stream.flush()
                return np.asarray(np.memmap(stream, np.uint8, "r+", shape=size)).view(dtype).reshape(shape)
        except OSError as error:
            raise WriteError(
                error.errno,
                f"Could not keep a weight of {size:,} bytes in {str(self.directory or tempfile.gettempdir())!r}: "
                f"{error.strerror or error}. Make room, or give run_worker another `directory`.",
            ) from error

    def _array_if_large(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray | None:
        return self.array(shape, dtype) if is_large(shape, dtype) else None


def is_large(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    return not dtype.hasobject and math.prod(shape) * dtype.itemsize >= _LARGE_BYTES
