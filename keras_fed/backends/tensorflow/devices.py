"""Supports models that were built under a `MirroredStrategy`. `variables_contract.Devices` describes the functions.

Clients are independent, so the strategy's synchronous steps are of no use. It only says which devices there are.
The first replica of each weight is the global one, and the others are brought into line with it. Without a
strategy, clients are spread over all GPUs.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.backends.tensorflow import accelerators, tf_internals
from keras_fed.errors import ModelError


def strategy_of(model: keras.Model) -> tf.distribute.Strategy | None:
    """Returns the strategy that the model was built under, if any. Raises for one that spans several machines."""
    strategy = tf_internals.strategy(model)
    if strategy is None:
        return None
    if not isinstance(strategy, tf.distribute.MirroredStrategy | tf.distribute.OneDeviceStrategy):
        raise ModelError(
            f"The model was built under a {type(strategy).__name__}. Use a MirroredStrategy for the devices of one "
            'machine, and engine="ray" for several machines.'
        )
    return strategy


def of(model: keras.Model) -> tuple[str, ...]:
    strategy, used = strategy_of(model), accelerators.used_by(model)
    return () if strategy is None and len(used) == 1 else used


def scope(model: keras.Model) -> contextlib.AbstractContextManager[Any]:
    strategy = strategy_of(model)
    return contextlib.nullcontext() if strategy is None else strategy.scope()


def apart(model: keras.Model) -> contextlib.AbstractContextManager[Any]:
    is_plain = strategy_of(model) is None and not tf.distribute.has_strategy()
    return contextlib.nullcontext() if is_plain else first_copies()


@contextlib.contextmanager
def first_copies() -> Iterator[None]:
    with tf_internals.outside_strategy(), tf_internals.on_first_replicas():
        yield


def has_accelerator() -> bool:
    return bool(accelerators.names())


def is_distributed(optimizer: Any) -> bool:
    return bool(tf_internals.strategy(optimizer))


def mirror(variables: Iterable[Any], rows: Mapping[int, np.ndarray] | None = None) -> None:
    for variable in variables:
        first, *others = keras_internals.mirrored_copies(variable)
        moved = (rows or {}).get(id(variable))
        for other in others:
            if moved is None:
                other.assign(first * 1 if first.dtype.is_floating else first)  # a copy, or the next step would make one
            else:
                other.scatter_update(tf.IndexedSlices(first.sparse_read(moved), tf.constant(moved)))
