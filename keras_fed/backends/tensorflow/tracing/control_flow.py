"""Writes a traced loop or branch out again, with some of the nodes in its bodies replaced."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.tensorflow.rewrites import cpu_kernels
from keras_fed.backends.tensorflow.tracing.graph import Graph, Node, Override

TYPES = {"While", "If", "Case", "StatelessWhile", "StatelessIf", "StatelessCase"}

# Returns the replacements for a body. It gets the body, and a number that differs for each run of a body of the node.
Rewrite = Callable[[Graph, Any], Mapping[Node, Override]]


def runnable_graph(function: Any) -> Graph:
    """Returns a function's graph, with another form for each op that its CPU kernel would refuse, at any depth."""
    graph = Graph(function)
    for node in graph.nodes:
        if node.type in cpu_kernels.TYPES:
            node.build = cpu_kernels.form(node)
        elif node.type in TYPES and tf_internals.op_types_inside(node.op) & cpu_kernels.TYPES:
            inside = [inner for body in _bodies(node) for inner in body.nodes]
            if any(inner.build for inner in inside if inner.op is not None):
                node.build = functools.partial(emit, node, lambda body, number: {})
    return graph


def emit(node: Node, rewrite: Rewrite, *inputs: tf.Tensor) -> list[tf.Tensor]:
    """Writes a loop or branch, and returns its outputs. It needs no gradient, as those have been traced already."""
    return _loop(node, inputs, rewrite) if node.type.endswith("While") else _branch(node, inputs, rewrite)


def _bodies(node: Node) -> list[Graph]:
    assert node.op is not None
    if node.type.endswith("While"):
        # A loop's outputs have the shapes that hold in every pass. Its inputs have those of the first.
        functions, arguments = [node.attr("cond"), node.attr("body")], node.op.outputs
    elif node.type.endswith("If"):
        functions, arguments = [node.attr("then_branch"), node.attr("else_branch")], list(node.op.inputs)[1:]
    else:
        functions, arguments = node.attr("branches"), list(node.op.inputs)[1:]
    return [runnable_graph(tf_internals.function_body(node.op, function.name, arguments)) for function in functions]


def _loop(node: Node, inputs: Sequence[tf.Tensor], rewrite: Rewrite) -> list[tf.Tensor]:
    condition, body = _bodies(node)
    changing = [i for i, value in enumerate(body.inputs) if body.outputs[i] is not value]

    def all_values(state: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        changed = dict(zip(changing, state, strict=True))
        return [changed.get(i, tensor) for i, tensor in enumerate(inputs)]

    def goes_on(number: tf.Tensor, state: list[tf.Tensor]) -> tf.Tensor:
        return _run(condition, all_values(state), rewrite, 2 * number)[0]

    def one_pass(number: tf.Tensor, state: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        results = _run(body, all_values(state), rewrite, 2 * number + 1)
        return number + 1, [tf.ensure_shape(results[i], node.outputs[i].shape) for i in changing]

    _, state = tf.while_loop(
        goes_on,
        one_pass,
        (tf.constant(0, tf.int64), [tf.ensure_shape(inputs[i], node.outputs[i].shape) for i in changing]),
        shape_invariants=(tf.TensorShape([]), [tf.TensorShape(node.outputs[i].shape) for i in changing]),
        parallel_iterations=1,
    )
    return all_values(state)


def _branch(node: Node, inputs: Sequence[tf.Tensor], rewrite: Rewrite) -> list[tf.Tensor]:
    choice, *arguments = inputs
    branches = [functools.partial(_run, body, arguments, rewrite, i) for i, body in enumerate(_bodies(node))]
    if node.type.endswith("If"):
        return list(tf.compat.v1.cond(choice, *branches, strict=True))
    return tf.nest.flatten(tf.switch_case(choice, branches))


def _run(body: Graph, arguments: Sequence[tf.Tensor], rewrite: Rewrite, number: Any) -> list[tf.Tensor]:
    feeds = dict(zip(body.inputs, arguments, strict=True))
    return body.emit(feeds, body.outputs, body.effects(), rewrite(body, number))
