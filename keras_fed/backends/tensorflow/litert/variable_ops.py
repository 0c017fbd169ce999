"""Rewrites the ops that read and change variables as functions of the variables' values."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_fed.backends.tensorflow.litert.sparse_ops import sums
from keras_fed.backends.tensorflow.tracing.graph import Node


def _scattered(like: tf.Tensor, rows: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    values = tf.reshape(values, [tf.size(rows), *like.shape[1:]]) if rows.shape.rank != 1 else values
    return sums(values, tf.reshape(rows, [-1]), tf.shape(like)[0])


def _replace_rows(node: Node, old: tf.Tensor, rows: tf.Tensor, values: tf.Tensor) -> list[tf.Tensor]:
    """Overwrites rows. A row that is listed twice gets the mean, since optimizers give it the same value each time."""
    counts = _scattered(old, rows, tf.ones_like(values))
    return [tf.where(counts > 0, _scattered(old, rows, values) / counts, old)]


def _momentum(node: Node, weight: Any, velocity: Any, rate: Any, gradient: Any, momentum: Any) -> list[tf.Tensor]:
    velocity = velocity * momentum - rate * gradient
    return [weight + (velocity * momentum - rate * gradient if node.attr("use_nesterov") else velocity), velocity]


def _adam(node: Node, weight: Any, mean: Any, squares: Any, *inputs: Any) -> list[tf.Tensor]:
    power_1, power_2, rate, beta_1, beta_2, epsilon, gradient = inputs
    mean, squares = mean + (gradient - mean) * (1 - beta_1), squares + (gradient * gradient - squares) * (1 - beta_2)
    return [weight - mean * (rate * tf.sqrt(1 - power_2) / (1 - power_1)) / (tf.sqrt(squares) + epsilon), mean, squares]


def _adagrad(node: Node, weight: Any, squares: Any, rate: Any, gradient: Any) -> list[tf.Tensor]:
    squares = squares + gradient * gradient
    return [weight - rate * gradient / tf.sqrt(squares), squares]


# Each takes the node and its inputs, with a variable's value in place of its handle, and returns the op's one output.
READS: dict[str, Callable[..., tf.Tensor]] = {
    "ReadVariableOp": lambda node, value: value,
    "VariableShape": lambda node, value: tf.cast(tf.shape(value), node.outputs[0].dtype),
    "ResourceGather": lambda node, value, rows: tf.gather(value, rows, batch_dims=node.attr("batch_dims")),
}
# These take the same, and return the variables' new values.
WRITES: dict[str, Callable[..., list[tf.Tensor]]] = {
    "AssignVariableOp": lambda node, old, value: [value],
    "AssignAddVariableOp": lambda node, old, value: [old + value],
    "AssignSubVariableOp": lambda node, old, value: [old - value],
    "ResourceScatterAdd": lambda node, old, rows, values: [old + _scattered(old, rows, values)],
    "ResourceScatterSub": lambda node, old, rows, values: [old - _scattered(old, rows, values)],
    "ResourceScatterUpdate": _replace_rows,
    "ResourceApplyKerasMomentum": _momentum,
    "ResourceApplyAdam": _adam,
    "ResourceApplyAdagrad": _adagrad,
}
