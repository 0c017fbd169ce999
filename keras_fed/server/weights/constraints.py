"""Makes the weights' constraints hold on the server, where noise, rounding, a sum or an average can break them."""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.server.weights import table_memory


def constrained(weight: Any, value: tf.Tensor) -> tf.Tensor:
    """A value for this weight under its constraint. One that keeps to the constraint is returned as it is.

    MaxNorm and its kin add an epsilon to the norm, so they move any value a little, and as far when applied again.
    """
    if (constraint := getattr(weight, "constraint", None)) is None:
        return value
    once = tf.cast(constraint(value), value.dtype)
    given, first, second = (np.asarray(each) for each in (value, once, tf.cast(constraint(once), value.dtype)))
    rounding = 2 * np.abs(second - first) + 4 * np.spacing(np.abs(given))
    return value if (np.abs(first - given) <= rounding).all() else once


def enforce(weight: Any, rows: np.ndarray | None) -> None:
    """For a weight that has moved without an optimizer. If only some `rows` have, the others stay as they are."""
    if getattr(weight, "constraint", None) is None:
        return
    value = tf_internals.read(weight)
    if (allowed := constrained(weight, value)) is value:
        return
    if rows is None:
        keras_internals.storage(weight).assign(allowed)
    else:
        table_memory.write_rows(keras_internals.storage(weight), rows, tf_internals.view(allowed)[rows])
