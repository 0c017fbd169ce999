"""Keras variables, and the `tf.Variable`s inside them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_fed.keras_internals.version import KERAS3


def tf_variable(variable: Any) -> tf.Variable:
    """The `tf.Variable` that holds a Keras variable's value, without a cast. Of mirrored ones, the first."""
    held = _held(variable)
    return getattr(held, "_primary", held)


def storage(variable: Any) -> Any:
    """Returns the object that holds a variable's value. Two variables are the same if their storage is."""
    return tf_variable(variable)


def dtype_of(variable: Any) -> np.dtype:
    """Returns the type in which a variable is stored, whatever it is cast to when a layer reads it."""
    return np.dtype(tf_variable(variable).dtype.as_numpy_dtype)


def mirrored_copies(variable: Any) -> tuple[tf.Variable, ...]:
    """One per device of the strategy that it was made under."""
    held = _held(variable)
    return held.values if hasattr(held, "_primary") else (held,)


def _held(variable: Any) -> Any:
    return getattr(variable, "_value" if KERAS3 else "_variable", variable)


def is_variable(value: Any) -> bool:
    return isinstance(value, (tf.Variable, keras.Variable) if KERAS3 else tf.Variable)


def path(variable: Any) -> str:
    return getattr(variable, "path", None) or variable.name.removesuffix(":0")


def distinct(variables: Sequence[Any]) -> list[Any]:
    """Each variable once. Keras 2 also lists vocabularies among the weights; those are dropped."""
    first: dict[int, Any] = {}
    for variable in filter(is_variable, variables):
        first.setdefault(id(tf_variable(variable)), variable)
    return list(first.values())


def set_trainable(weight: Any, trainable: bool) -> None:
    """In Keras 2 only layers can be frozen."""
    if KERAS3 and weight.trainable != trainable:
        weight.trainable = trainable


def is_seed_state(variable: Any) -> bool:
    return tf_variable(variable).name.rsplit("/")[-1].startswith(("seed_generator_state", "StateVar"))


def stand_in(weight: Any, shape: tuple[int, ...]) -> Any:
    """A variable that an optimizer takes for `weight`, but of another shape."""
    dtype = tf_variable(weight).dtype.name
    if not KERAS3:
        return tf.Variable(tf.zeros(shape, dtype), name=path(weight))
    variable = keras.Variable("zeros", shape=shape, dtype=dtype, name=weight.name)
    variable._path = weight.path
    return variable


@contextlib.contextmanager
def resizable(row_counts: Sequence[int]) -> Iterator[dict[int, int]]:
    """Variables made here with one of these row counts can later hold any number of rows.

    Yields a mapping from the `id` of each such `tf.Variable` to the row count that it was made with.
    """
    made: dict[int, int] = {}
    created = []

    def create(next_creator: Callable[..., tf.Variable], **kwargs: Any) -> tf.Variable:
        value = kwargs["initial_value"]
        value = tf.convert_to_tensor(value() if callable(value) else value, kwargs.get("dtype"))
        kwargs["initial_value"] = value
        if not value.shape.rank or value.shape[0] not in row_counts:
            return next_creator(**kwargs)
        variable = next_creator(**{**kwargs, "shape": tf.TensorShape([None, *value.shape[1:]])})
        made[id(variable)] = value.shape[0]
        created.append((variable, variable.shape))
        variable._shape = value.shape  # optimizers size their slots by it
        return variable

    with tf.variable_creator_scope(create):
        yield made
    for variable, shape in created:
        variable._shape = shape


@contextlib.contextmanager
def attributes(holder: Any, **values: Any) -> Iterator[None]:
    """Sets attributes for a while, unseen by Keras's tracking of layers and variables."""
    before = {name: vars(holder)[name] for name in values if name in vars(holder)}
    vars(holder).update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del vars(holder)[name]
        vars(holder).update(before)
