"""Sets TensorFlow up in another process that runs clients, and pickles its objects for the way there."""

import secrets
from collections.abc import Container
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.plumbing import aligned


def environment(has_gpu: bool) -> dict[str, str]:
    # By default TensorFlow takes all the memory of each GPU that it sees, which leaves none for other processes.
    return {"TF_FORCE_GPU_ALLOW_GROWTH": "true"} if has_gpu else {"CUDA_VISIBLE_DEVICES": "-1"}


def limit_threads(count: int) -> None:
    tf.config.threading.set_intra_op_parallelism_threads(count)


def reseed(model: keras.Model) -> None:
    if tf.compat.v1.random.get_seed(None)[0] is not None:
        keras.utils.set_random_seed(secrets.randbits(32))  # Keras takes no larger seed
        tf.random.set_seed(secrets.randbits(62))
    for held in (held for layer in keras_internals.layers(model) for held in vars(layer).values()):
        if isinstance(held, tf.random.Generator):
            held.reset_from_seed(secrets.randbits(128))


def reduce(value: Any, without_values: Container[int]) -> Any:
    if isinstance(value, tf.Graph) or tf.is_symbolic_tensor(value):  # left over from a trace, and copied as None
        return type(None), ()
    if isinstance(value, tf.distribute.Strategy):
        return tf.distribute.get_strategy, ()
    if isinstance(value, tf.lookup.StaticHashTable):
        return _static_table, (*value.export(), tf_internals.default_of(value))
    if isinstance(value, tf.lookup.experimental.MutableHashTable):
        return _mutable_table, (*value.export(), tf_internals.default_of(value))
    if not isinstance(value, tf.Variable):
        return None
    source = keras_internals.storage(value)
    settings = {name: getattr(source, name) for name in ("trainable", "synchronization", "aggregation", "constraint")}
    initial = None if id(source) in without_values else source.numpy()
    return _variable, (initial, source.shape, source.dtype, source.name.removesuffix(":0"), settings)


def _variable(value: Any, shape: tf.TensorShape, dtype: tf.DType, name: str, settings: dict[str, Any]) -> tf.Variable:
    """Makes a variable again. Without a value it is zeros, which take no memory until they are written."""
    if value is None:
        tf.constant(0)  # starts TensorFlow, which `tf_internals.tensor` takes for granted
        value = tf_internals.tensor(aligned.shareable(tuple(shape), np.dtype(dtype.as_numpy_dtype), np.zeros))
    return tf.Variable(value, dtype=dtype, name=name, **settings)


def _static_table(keys: tf.Tensor, values: tf.Tensor, default: tf.Tensor) -> Any:
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)


def _mutable_table(keys: tf.Tensor, values: tf.Tensor, default: tf.Tensor) -> Any:
    table = tf.lookup.experimental.MutableHashTable(keys.dtype, values.dtype, default)
    table.insert(keys, values)
    return table
