"""Makes what a model draws depend on the client's seed alone."""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.tensorflow.tracing import control_flow, stateless_ops
from keras_fed.backends.tensorflow.tracing.graph import Graph, Node, Override
from keras_fed.errors import ModelError, SettingWarning


def first_states(states: Sequence[tf.Variable], seed: Any) -> list[tf.Tensor]:
    """Returns the values that the seed generators start from, for a client with this seed."""
    keys = (tf.stack([tf.cast(seed, tf.int64), i]) for i in range(len(states)))
    return [
        tf.cast(tf.random.stateless_uniform(state.shape, key, 0, 2**30, tf.int64, alg="philox"), state.dtype)
        for state, key in zip(states, keys, strict=True)
    ]


def reseed(states: Sequence[tf.Variable], seed: Any) -> None:
    for state, value in zip(states, first_states(states, seed), strict=True):
        state.assign(value)


def stateless_draws(graph: Graph, seed: tf.Tensor, batch: tf.Tensor) -> dict[Node, Override]:
    """Replaces `tf.random` ops, whose hidden state would depend on the order in which clients run."""
    nodes = [node for node in graph.nodes if _draws(node)]
    streams: dict[Any, int] = {}
    overrides = {}
    for i, node in enumerate(nodes):
        stream = streams.setdefault(_stream(node), i)
        overrides[node] = Override(node.inputs, functools.partial(_draw, node, seed, batch * len(nodes) + stream))
    return overrides


def same_under_xla(node: Node) -> bool:
    """Returns whether the node is part of a draw that `for_xla` can restate, as those of dropout are."""
    if node.type == "StatelessRandomGetKeyCounter":
        return all(same_under_xla(user) for value in node.outputs for user in value.users)
    return (
        node.type == "StatelessRandomUniformV2"
        and node.outputs[0].dtype == tf.float32
        and node.inputs[1].node.type == "StatelessRandomGetKeyCounter"
    )


def for_xla(nodes: Iterable[Node]) -> dict[Node, Override]:
    """Makes XLA draw the numbers that TensorFlow's kernels draw. By itself, it uses another generator."""
    return {
        node: Override([node.inputs[0], *node.inputs[1].node.inputs], uniform)
        for node in nodes
        if node.type == "StatelessRandomUniformV2" and same_under_xla(node)
    }


def uniform(shape: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Draws as TensorFlow's kernel does, with Philox's low 23 bits as the mantissa. XLA would take the high ones."""
    bits = tf.random.stateless_uniform(shape, seed, None, None, tf.uint32, alg="philox")
    return tf.bitcast(tf.bitwise.bitwise_or(tf.bitwise.bitwise_and(bits, 0x7FFFFF), 0x3F800000), tf.float32) - 1


def check_draws(graph: Graph) -> None:
    """Refuses ops that would learn from one client for the next, and warns of those that ignore `seed`."""
    kinds = {kind for node in graph.nodes for kind in _types_in(node)}
    if found := kinds & stateless_ops.LEARNING:
        raise ModelError(
            f"The model's {min(found)} op learns from all the labels that it has seen, and nothing resets it, so one "
            "client's labels would decide the next one's draws. Use tf.random.log_uniform_candidate_sampler, or "
            "fixed_unigram_candidate_sampler with the counts."
        )
    if found := kinds & stateless_ops.WITHOUT_FORM:
        warnings.warn(
            f"The draws of the model's {min(found)} op do not follow `seed`, so runs may differ.",
            SettingWarning,
            stacklevel=2,
        )


def seeded(function: Any) -> Callable[..., Any]:
    """Returns the traced function with two more leading arguments, a client's seed and step, that fix its draws."""
    if {*stateless_ops.FORMS, *stateless_ops.LEARNING}.isdisjoint(node.op for node in tf_internals.nodes_of(function)):
        return lambda seed, step, *arguments: function(*arguments)
    graph = control_flow.runnable_graph(function.graph)
    check_draws(graph)

    def run(seed: tf.Tensor, step: tf.Tensor, *arguments: tf.Tensor) -> Any:
        feeds = dict(zip(graph.inputs, [*arguments, *function.captured_inputs], strict=True))
        outputs = graph.emit(feeds, graph.outputs, graph.effects(), stateless_draws(graph, seed, step))
        return tf.nest.pack_sequence_as(function.structured_outputs, outputs)

    numbers = [tf.TensorSpec((), tf.int64)] * 2
    return tf.function(run, autograph=False).get_concrete_function(*numbers, *function.structured_input_signature[0])


def _draws(node: Node) -> bool:
    return not stateless_ops.FORMS.keys().isdisjoint(_types_in(node))


def _types_in(node: Node) -> set[str]:
    if node.type in control_flow.TYPES:
        return tf_internals.op_types_inside(node.op)
    return {node.type}


def _stream(node: Node) -> Any:
    """Returns a key that is equal for ops with the same `seed`, which users give to shuffle two tensors alike."""
    if node.op is None or node.type in control_flow.TYPES or not (node.attr("seed") or node.attr("seed2")):
        return node
    return node.op.graph, node.type, node.attr("seed"), node.attr("seed2")


def _draw(node: Node, seed: tf.Tensor, number: tf.Tensor, *inputs: tf.Tensor) -> Any:
    key = tf.stack([seed, -1 - number])  # negative, since `first_states` uses the numbers from 0 up
    if node.type not in control_flow.TYPES:
        return stateless_ops.FORMS[node.type](node, key, *inputs)

    def in_body(body: Graph, run: Any) -> dict[Node, Override]:
        return stateless_draws(body, *tf.unstack(stateless_ops.subkey(key, run)))

    return control_flow.emit(node, in_body, *inputs)
