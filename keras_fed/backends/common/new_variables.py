"""Decides where new variables live, on backends whose variables Keras itself creates."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.backends.variables_contract import Allocator


@contextlib.contextmanager
def allocating(allocator: Allocator) -> Iterator[list[tuple[Any, Callable]]]:
    """See `Variables.allocating`."""
    made: list[tuple[Any, Callable]] = []

    def replace(variable: Any, shape: tuple[int, ...], dtype: np.dtype, initializer: Callable) -> Callable:
        if (array := allocator(shape, dtype)) is None:
            return initializer
        made.append((variable, functools.partial(initializer, shape, dtype=dtype.name)))
        return lambda shape, dtype: backends.active().variables.tensor(array)

    with keras_internals.replacing_initializers(replace):
        yield made


def measuring(measure: Callable[[tuple[int, ...]], bool]) -> contextlib.AbstractContextManager[Any]:
    """See `Variables.measuring`."""
    return keras_internals.replacing_initializers(
        lambda variable, shape, dtype, initializer: keras.initializers.Zeros() if measure(shape) else initializer
    )
