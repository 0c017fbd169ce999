"""Turns the checks that TensorFlow makes during a step into conditions, since the converter silently drops them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.tensorflow.tracing.graph import Node, Output

_ONLY_ASSERTS = {"Assert", "Const", "Identity", "NoOp"}


class Check(NamedTuple):
    """A condition on some of a graph's tensors.

    Attributes:
        holds: Takes the tensors of `inputs`, and returns whether the check passes.
        message: What is wrong if it fails.
    """

    inputs: Sequence[Output]
    holds: Callable[..., tf.Tensor]
    message: str


def is_assertion(node: Node) -> bool:
    """Returns whether the node is an assertion, or the branch that `tf.debugging` wraps an assertion in."""
    if node.type == "If" and not any(value.users for value in node.outputs):
        return "Assert" in (inside := tf_internals.op_types_inside(node.op)) and inside <= _ONLY_ASSERTS
    return node.type == "Assert"


def of(node: Node) -> Check | None:
    """Returns the check that TensorFlow makes when it runs this node, if it makes one."""
    if is_assertion(node):
        return Check(node.inputs[:1], tf.reduce_all, f"The model's assertion {node.name!r} has failed")
    if node.type == "CheckNumerics":
        return Check(node.inputs, _is_finite, f"{node.attr('message').decode()}: a tensor has NaN or infinity")
    if node.type == "SparseSoftmaxCrossEntropyWithLogits":
        return Check(node.inputs, _are_classes, "A label is negative, or is not below the model's number of classes")
    return None


def _is_finite(values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_all(tf.abs(values) <= values.dtype.max)


def _are_classes(logits: tf.Tensor, labels: Any) -> tf.Tensor:
    return tf.reduce_all((labels >= 0) & (labels < tf.cast(tf.shape(logits)[1], labels.dtype)))
