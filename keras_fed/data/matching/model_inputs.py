"""Reads from a Keras model which inputs it declares."""

import weakref
from typing import Any

import keras
import numpy as np

from keras_fed import keras_internals
from keras_fed.data import trees
from keras_fed.data.columns import STRING, ColumnSpec
from keras_fed.data.examples import Nests
from keras_fed.data.matching.inputs import AS_IN_KERAS, Input, Inputs
from keras_fed.keras_internals.version import ON_TENSORFLOW

# Models that declared no inputs when first seen. A Sequential makes up an Input for its first batch, which is ignored.
_UNDECLARED: weakref.WeakSet[Any] = weakref.WeakSet()


def inputs_of(model: keras.Model) -> Inputs:
    """Returns what is known of a model's inputs before any data has been seen."""
    own_step = any(keras_internals.overrides(model, name) for name in ("train_step", "test_step", "compute_loss"))
    tensors = None if model in _UNDECLARED else keras_internals.declared_inputs(model)
    if tensors is None:
        single = isinstance(model, keras.Sequential)
        _UNDECLARED.add(model)
        return Inputs(None, single, Nests() if single else AS_IN_KERAS, own_step, ON_TENSORFLOW)
    declared = trees.map_leaves(_input_of, tensors)
    several = len(trees.flatten(declared)) > 1
    return Inputs(declared, not several, Nests(several, len(model.outputs) > 1), own_step, ON_TENSORFLOW)


def _input_of(tensor: Any) -> Input:
    name = getattr(tensor.dtype, "name", tensor.dtype)  # Keras 3 gives a string, and Keras 2 a `tf.DType`
    dtype = STRING if name == "string" else np.dtype(name)
    spec = ColumnSpec(keras_internals.input_kind(tensor), dtype, tuple(tensor.shape[1:]))
    return Input(tensor.name, spec, keras_internals.is_optional(tensor))
