"""Shows the client's step count and rate to a layer or loss that holds the user's optimizer, or a variable of it.

Clients train with a fresh copy of the optimizer, which a step finds as `model.optimizer`. A warm-up that was given
`optimizer.iterations` when it was made still reads the original, which never takes a step.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.backends.common.optimizers import rates_of_copies

Pairs = Iterable[tuple[Any, Any]]  # the user's optimizer, and a client's copy of it


@contextlib.contextmanager
def state_of_copies(pairs: Pairs) -> Iterator[None]:
    """Gives each original the step count and rate of its copy, for one step of the plain loop, eager or traced."""
    pairs = list(pairs)
    variables = [both for original, copy in pairs for both in keras_internals.count_and_rate(original, copy)]
    before = [tf.identity(held) for held, _ in variables]
    for held, client in variables:
        held.assign(tf.cast(client, held.dtype))
    try:
        with rates_of_copies(pairs):
            yield
        for original, copy in pairs:  # the step may have applied its gradients with the original
            count = keras_internals.iterations(copy)
            count.assign(tf.maximum(count, tf.cast(keras_internals.iterations(original), count.dtype)))
    finally:
        for (held, _), value in zip(variables, before, strict=True):
            held.assign(value)
