"""Finds attributes of methods and ids of clients that a checkpoint could not store, before training begins."""

import enum
import logging
import os
import threading
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed.core import serializer, settings
from keras_fed.errors import CheckpointError
from keras_fed.inspection import fingerprint
from keras_fed.plumbing import frameworks

_UNCHANGING = (enum.Enum, logging.Logger, os.PathLike, types.ModuleType, np.dtype, range, slice)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))


def check(items: Iterable[Any]) -> None:
    """Raises if one of the user's rules, algorithms or transforms holds state that a resumed run would lack."""
    for item in items:
        for name in settings.unstorable(item):
            if not _is_stateless(value := getattr(item, name)):
                owner = settings.name_of(item).removeprefix(settings.CUSTOM)
                raise CheckpointError(
                    f"A checkpoint cannot store {owner}.{name}, which is a {type(value).__name__}, so a resumed run "
                    "would differ from this one. Keep state in numbers, text, arrays, updates, NumPy generators, or a "
                    "dict, list, tuple, set or deque of those. If it never changes, hold it in a function: "
                    f"self.{name} = lambda: {name}."
                )


def check_ids(ids: Sequence[Any]) -> None:
    """Raises if clients with these ids could not be named in a checkpoint."""
    one_of_each_type = {} if isinstance(ids, range) else {type(client): client for client in ids}
    try:
        serializer.encode(list(one_of_each_type.values()), [])
    except serializer.Unsupported as error:
        raise CheckpointError(
            f"A checkpoint cannot store these clients, since the id {error}. Use numbers, strings, dates, UUIDs or "
            "tuples as ids."
        ) from None


def _is_stateless(value: Any) -> bool:
    """Returns whether a value cannot change during a run, so that a checkpoint may leave it out."""
    if isinstance(value, Mapping | list | tuple):
        parts = value.values() if isinstance(value, Mapping) else value
        return bool(parts) and all(map(_is_stateless, parts))
    if isinstance(value, keras.metrics.Metric) or fingerprint.changes_itself(value):
        return False
    if (tf := frameworks.loaded_tensorflow()) and isinstance(value, (tf.Tensor, tf.DType)):
        return True
    if keras.backend.backend() == "jax" and keras.ops.is_tensor(value):  # PyTorch's can be written to
        return True
    is_frozen = getattr(getattr(value, "__dataclass_params__", None), "frozen", False)
    return callable(value) or is_frozen or settings.is_stock(value) or isinstance(value, (*_UNCHANGING, *_LOCKS))
