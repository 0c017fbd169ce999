"""Helpers that only Keras 2 needs. They are imported only under Keras 2, which always runs on TensorFlow."""

import importlib
from collections.abc import Callable
from typing import Any

tf = importlib.import_module("tensorflow")
_autograph = importlib.import_module("tensorflow.python.autograph.impl.api")


def zero_variable(shape: tuple[int, ...], dtype: str, name: str) -> Any:
    return tf.Variable(tf.zeros(shape, dtype), name=name)


def input_kind(tensor: Any) -> str:
    """Returns whether a `keras.Input` is "dense", "sparse" or "ragged"."""
    return {tf.SparseTensorSpec: "sparse", tf.RaggedTensorSpec: "ragged"}.get(type(tensor.type_spec), "dense")


def converted(call: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the function with its Python control flow converted by AutoGraph, as Keras 2 does for `call`."""
    return _autograph.convert(recursive=True, user_requested=False)(call)
