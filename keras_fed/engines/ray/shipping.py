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

from keras_fed import backends, keras_internals
from keras_fed.backends.common import optimizers
from keras_fed.engines.ray import cluster
from keras_fed.errors import ModelError, gist


def dumps(model: keras.Model) -> bytes:
    """Pickles a model, leaving out the values of its weights and of its optimizers' slots."""
    held = [
        optimizer
        for optimizer in (model.optimizer, *keras_internals.other_optimizers(model).values())
        if optimizer is not None
    ]
    slots = [v for optimizer in held for v in keras_internals.optimizer_variables(optimizer) if v.shape]
    emptied = {id(keras_internals.raw_value(variable)) for variable in (*keras_internals.weights(model), *slots)}
    waiting: collections.deque[Any] = collections.deque()
    processes = backends.active().processes

    class Pickler(cluster.library().cloudpickle.CloudPickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if keras_internals.is_graph_part(value):  # filled in later, so that a deep model needs no deep recursion
                waiting.append(value)
                return keras_internals.blank, (type(value), keras_internals.is_functional(value))
            special = keras_internals.reduced(value) or _reduced_weak(value) or processes.reduce(value, emptied)
            return special or super().reducer_override(value)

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
    """Returns the model that `dumps` pickled, with zeros for its weights."""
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
    """Returns each optimizer that has weight decay, with the weights that it exempts from it."""
    weights = keras_internals.weights(model)
    decaying = [optimizer for optimizer in optimizers.all_stepping(model.optimizer, weights) if optimizer.weight_decay]
    return [
        (optimizer, [weight for weight in weights if not keras_internals.decays(optimizer, weight)])
        for optimizer in decaying
    ]


def _reduced_weak(value: Any) -> Any:
    """Returns how to pickle a weak reference or a weak dict, and None for any other value."""
    if isinstance(value, weakref.WeakKeyDictionary | weakref.WeakValueDictionary):
        return type(value), (dict(value),)
    if isinstance(value, weakref.ref) and value() is not None:
        return weakref.ref, (value(),)
    return None
