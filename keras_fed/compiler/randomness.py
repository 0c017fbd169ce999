"""Makes what a model draws depend on the client's seed alone."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_fed import _backend
from keras_fed.compiler.graph import RANDOM, Graph, Node, Override


def seed_states(model: keras.Model, others: Sequence[tf.Variable] = ()) -> list[tf.Variable]:
    """The state of the model's seed generators, in an order that is the same however the model is run."""
    return [
        _backend.tf_variable(v)
        for v in _backend.distinct([*_backend.model_variables(model), *others])
        if _backend.is_seed_state(v)
    ]


def reseed(states: Sequence[tf.Variable], seed: Any) -> None:
    for i, state in enumerate(states):
        key = tf.stack([tf.cast(seed, tf.int64), i])
        drawn = tf.random.stateless_uniform(state.shape, key, 0, 2**30, tf.int64, alg="philox")
        state.assign(tf.cast(drawn, state.dtype))


def stateless_draws(graph: Graph, seed: tf.Tensor, batch: tf.Tensor) -> dict[Node, Override]:
    """Replaces `tf.random` ops, whose hidden state would depend on the order in which clients run."""
    nodes = [node for node in graph.nodes if node.type in RANDOM]
    return {
        node: Override.call(functools.partial(_draw, node, seed, batch * len(nodes) + i), *node.inputs)
        for i, node in enumerate(nodes)
    }


def _draw(node: Node, seed: tf.Tensor, number: tf.Tensor, shape: tf.Tensor, *bounds: tf.Tensor) -> tf.Tensor:
    key = tf.stack([seed, -1 - number])  # `reseed` counts upwards
    if bounds:
        return tf.raw_ops.StatelessRandomUniformInt(shape=shape, seed=key, minval=bounds[0], maxval=bounds[1])
    op = getattr(tf.raw_ops, "Stateless" + node.type.replace("Standard", ""))
    return op(shape=shape, seed=key, dtype=node.outputs[0].dtype)
