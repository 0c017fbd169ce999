"""Copies a model into another process of the same cluster, object by object and without the values of its weights.

Keras's own pickling needs a config, which many subclassed models lack, and would carry every table. These bytes go
only from a driver to its own actors, as all of Ray's arguments do.
"""

from __future__ import annotations

import collections
import io
import pickle
import weakref
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.backends.common import optimizers
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.engines.ray import cluster
from keras_fed.errors import ModelError, gist
from keras_fed.plumbing import aligned


def dumps(model: keras.Model) -> bytes:
    held = [
        optimizer
        for optimizer in (model.optimizer, *keras_internals.other_optimizers(model).values())
        if optimizer is not None
    ]
    slots = [v for optimizer in held for v in keras_internals.optimizer_variables(optimizer) if v.shape]
    emptied = {id(keras_internals.storage(variable)) for variable in (*keras_internals.weights(model), *slots)}
    waiting: collections.deque[Any] = collections.deque()

    class Pickler(cluster.library().cloudpickle.CloudPickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if keras_internals.is_graph_part(value):  # filled in later, so that a deep model needs no deep recursion
                waiting.append(value)
                return keras_internals.blank, (type(value), keras_internals.is_functional(value))
            return keras_internals.reduced(value) or _reduced(value, emptied) or super().reducer_override(value)

    pickler = Pickler(stream := io.BytesIO())
    try:
        pickler.dump((model, keras.backend.floatx(), _exemptions(model)))
        while waiting:
            pickler.dump((value := waiting.popleft(), keras_internals.attributes_of(value), id(value)))
    except Exception as error:
        raise ModelError(
            f"The model cannot be copied to Ray's actors ({gist(error)}). Keep what cannot be pickled, such as open "
            "files, locks and loaded SavedModels, out of its attributes, or use the local engine."
        ) from error
    return stream.getvalue()


def loads(content: bytes) -> keras.Model:
    tf.constant(0)  # starts TensorFlow, which `_backend.tensor` takes for granted
    unpickler = pickle.Unpickler(stream := io.BytesIO(content))
    model, floatx, exemptions = unpickler.load()
    keras.backend.set_floatx(floatx)
    parts = {}
    while stream.tell() < len(content):
        value, state, old_id = unpickler.load()
        vars(value).update(state)
        parts[old_id] = value
    keras_internals.settle_copies(parts)
    for optimizer, variables in exemptions:
        keras_internals.reset_exemptions(optimizer, variables)
    return model


def _exemptions(model: keras.Model) -> list[tuple[Any, list[Any]]]:
    weights = keras_internals.weights(model)
    decaying = [optimizer for optimizer in optimizers.all_stepping(model.optimizer, weights) if optimizer.weight_decay]
    return [
        (optimizer, [weight for weight in weights if not keras_internals.decays(optimizer, weight)])
        for optimizer in decaying
    ]


def _reduced(value: Any, emptied: set[int]) -> Any:
    if isinstance(value, tf.Graph) or tf.is_symbolic_tensor(value):  # left over from a trace
        return type(None), ()
    if isinstance(value, weakref.WeakKeyDictionary | weakref.WeakValueDictionary):
        return type(value), (dict(value),)
    if isinstance(value, weakref.ref) and value() is not None:
        return weakref.ref, (value(),)
    if isinstance(value, tf.distribute.Strategy):
        return tf.distribute.get_strategy, ()
    if isinstance(value, tf.lookup.StaticHashTable):
        return _static_table, (*value.export(), tf_internals.default_of(value))
    if isinstance(value, tf.lookup.experimental.MutableHashTable):
        return _mutable_table, (*value.export(), tf_internals.default_of(value))
    if not isinstance(value, tf.Variable):
        return None
    source = keras_internals.storage(value)
    keep = id(source) not in emptied
    settings = {name: getattr(source, name) for name in ("trainable", "synchronization", "aggregation", "constraint")}
    name = source.name.removesuffix(":0")
    return _variable, (source.numpy() if keep else None, source.shape, source.dtype, name, settings)


def _variable(value: Any, shape: tf.TensorShape, dtype: tf.DType, name: str, settings: dict[str, Any]) -> tf.Variable:
    """Zeros that nothing touches take no memory."""
    if value is None:
        value = tf_internals.tensor(aligned.shareable(tuple(shape), np.dtype(dtype.as_numpy_dtype), np.zeros))
    return tf.Variable(value, dtype=dtype, name=name, **settings)


def _static_table(keys: tf.Tensor, values: tf.Tensor, default: tf.Tensor) -> Any:
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)


def _mutable_table(keys: tf.Tensor, values: tf.Tensor, default: tf.Tensor) -> Any:
    table = tf.lookup.experimental.MutableHashTable(keys.dtype, values.dtype, default)
    table.insert(keys, values)
    return table
