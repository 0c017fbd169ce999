"""Large weights that take no memory, for a worker that needs only some rows of them.

Such a weight is a temporary file that is mapped into memory. Until the final weights come, that file is one hole, which
takes no room on the disk either, and which nothing reads: a worker fetches the rows that it needs from the server.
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
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.errors import WriteError

_LARGE_BYTES = 2**22


@dataclasses.dataclass
class Unallocated:
    """The large weights of a model that was given as a function.

    Attributes:
        directory: Where their files go. None stands for the system's folder for temporary files.
    """

    directory: pathlib.Path | None
    _made: list[tuple[tf.Variable, Callable[[], Any]]] = dataclasses.field(default_factory=list)

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Large variables that are made in here are zeros, and their initializers are not called. Then `settle`."""
        with tf.variable_creator_scope(self._create):
            yield

    def settle(self, model: keras.Model) -> None:
        """Calls the initializers of those that turn out to be no weights, and so will not come from the server."""
        weights = {id(keras_internals.storage(weight)) for weight in keras_internals.weights_of(model)}
        for variable, initializer in self._made:
            if id(variable) not in weights:
                variable.assign(initializer())
        self._made.clear()

    def array(self, shape: tuple[int, ...], dtype: np.dtype, pieces: Iterable[np.ndarray] = ()) -> np.ndarray:
        """The pieces end to end, and zeros after them. The file has no name, and goes when the array does."""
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

    def _create(self, next_creator: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        initializer, shape = arguments["initial_value"], arguments.get("shape")
        if not (callable(initializer) and arguments.get("dtype")):
            return next_creator(**arguments)
        if shape is None:  # early releases of Keras 3 leave it to the initializer, and a trace of that runs nothing
            shape = tf.function(lambda: initializer(), autograph=False).get_concrete_function().output_shapes
        shape, dtype = tf.TensorShape(shape), np.dtype(tf.as_dtype(arguments["dtype"]).as_numpy_dtype)
        if not (shape.is_fully_defined() and is_large(tuple(shape), dtype)):
            return next_creator(**arguments)
        with tf.init_scope():  # a model without declared inputs makes its weights while it is traced
            tf.constant(0)  # starts TensorFlow, which `_backend.tensor` takes for granted
            zeros = tf_internals.tensor(self.array(tuple(shape), dtype))
            variable = next_creator(**{**arguments, "initial_value": zeros})
        self._made.append((variable, initializer))
        return variable


def is_large(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    return not dtype.hasobject and math.prod(shape) * dtype.itemsize >= _LARGE_BYTES
