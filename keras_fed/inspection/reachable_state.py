"""Finds the Python state that a callback or a function of the user's can read."""

import inspect
import types
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_fed.inspection import user_code

_MAX_DEPTH, _MAX_ITEMS = 6, 64


def snapshot(value: Any) -> list[Any]:
    """Returns a list that differs from an earlier one if something that `value` can read has been changed since."""
    return list(_parts(value, set(), 0))


def _parts(value: Any, seen: set[int], depth: int) -> Iterator[Any]:
    """Yields the plain values that can be reached from `value`, down to a limited depth and number."""
    if isinstance(value, int | float | str | np.generic | None):
        yield repr(value)
    elif isinstance(value, np.ndarray):
        yield value.flat[-_MAX_ITEMS:].tobytes(), value.flat[:_MAX_ITEMS].tobytes()
    elif id(value) not in seen and depth < _MAX_DEPTH:
        seen.add(id(value))
        yield len(held := _held(value))
        for each in held[-_MAX_ITEMS:]:
            yield from _parts(each, seen, depth + 1)


def _held(value: Any) -> list[Any]:
    """Returns the values that a container, a function or an object of the user's leads to directly."""
    if isinstance(value, dict | list | tuple | set):
        return list(dict.values(value) if isinstance(value, dict) else value)
    if parts := user_code.bound_parts(value):
        return list(parts)
    if user_code.is_own(value):
        try:
            read = inspect.getclosurevars(value)
        except ValueError:  # a variable that it closes over is not assigned yet
            return []
        return [*read.nonlocals.values(), *read.globals.values(), *(value.__defaults__ or ())]
    methods = user_code.own_methods_of(type(value))
    is_open = methods or isinstance(value, keras.callbacks.Callback | types.SimpleNamespace)
    if not is_open or isinstance(value, keras.layers.Layer):
        return []
    return [*methods, *getattr(value, "__dict__", {}).values()]
