"""The functions of `keras.ops` that keras_fed uses, for Keras 2, which runs on TensorFlow alone.

Names and the order of arguments are those of Keras 3. Unlike there, types are not promoted: the tensors that one call
gets must have the same type, which a Python number takes on.
"""

import importlib
from collections.abc import Callable
from typing import Any

import keras

tf = importlib.import_module("tensorflow")

sign, sqrt, square = tf.sign, tf.sqrt, tf.square
cast, cond, convert_to_tensor, reshape, stack = tf.cast, tf.cond, tf.convert_to_tensor, tf.reshape, tf.stack
ones_like, zeros_like = tf.ones_like, tf.zeros_like


def _binary(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Wraps a TensorFlow function so that a Python number on either side takes the type of the other side."""

    def call(x1: Any, x2: Any) -> Any:
        if isinstance(x1, int | float):
            x2 = tf.convert_to_tensor(x2)
            return function(tf.constant(x1, x2.dtype), x2)
        x1 = tf.convert_to_tensor(x1)
        return function(x1, tf.convert_to_tensor(x2, x1.dtype))

    return call


divide_no_nan, maximum, equal, not_equal = map(_binary, (tf.math.divide_no_nan, tf.maximum, tf.equal, tf.not_equal))
any, mean, sum = tf.reduce_any, tf.reduce_mean, tf.reduce_sum


def zeros(shape: Any, dtype: Any = None) -> Any:
    return tf.zeros(shape, dtype or keras.backend.floatx())


def shape(x: Any) -> tuple[Any, ...]:
    """Returns a tuple of sizes, with a tensor for each that is not known while tracing."""
    return tuple(tf.shape(x)[axis] if known is None else known for axis, known in enumerate(x.shape))


def concatenate(xs: Any, axis: int = 0) -> Any:
    return tf.concat(xs, axis)


def where(condition: Any, x1: Any = None, x2: Any = None) -> Any:
    """Chooses between `x1` and `x2`. Without them, returns the indices of true elements, as one vector per axis."""
    if x1 is None and x2 is None:
        return tuple(tf.unstack(tf.where(condition), axis=1))
    return _binary(lambda a, b: tf.where(condition, a, b))(x1, x2)


def take(x: Any, indices: Any, axis: int | None = None) -> Any:
    return tf.gather(tf.reshape(x, [-1]), indices) if axis is None else tf.gather(x, indices, axis=axis)
