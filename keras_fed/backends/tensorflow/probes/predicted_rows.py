"""Finds the rows of an embedding table that a prediction will read, without running it."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.tensorflow.tracing.graph import Graph, Node, Output, is_row_gather


def rows_for_prediction(model: keras.Model, x: Any, table: Any, unknown: Sequence[Any]) -> np.ndarray | None:
    """Returns the sorted rows, or None if any row may be read or the ids depend on one of the `unknown` weights."""
    if not all(map(tf.is_tensor, tf.nest.flatten(x))):
        return None
    traced = tf.function(lambda: model.predict_step((x,))).get_concrete_function()
    graph = Graph(traced.graph)
    captured = dict(zip(graph.inputs, traced.captured_inputs, strict=True))

    def handles(weights: Sequence[Any]) -> list[Output]:
        wanted = {id(tf_internals.tf_variable(weight).handle) for weight in weights}
        return [value for value, tensor in captured.items() if id(tensor) in wanted]

    needed = set(graph.ancestors(graph.outputs))  # which leaves out a regularizer's sum over the table
    uses = [use for handle in handles([table]) for use in _uses(handle, needed)]
    if not all(is_row_gather(node) and node.inputs[0] is value for node, value in uses):
        return None
    ids = [node.inputs[1] for node, _ in uses]
    sources = graph.ancestors(ids)
    if any("Random" in node.type for node in sources) or any(value.node in sources for value in handles(unknown)):
        return None
    found = tf.function(lambda: graph.emit(captured, ids), autograph=False)()
    rows = np.unique(np.concatenate([np.zeros(0, np.int64), *(np.ravel(tensor) for tensor in found)]))
    return rows[(rows >= 0) & (rows < table.shape[0])]  # the prediction itself raises for any others


def _uses(value: Output, needed: set[Node]) -> list[tuple[Node, Output]]:
    """Returns the nodes that take the table, once it has been read and cast, each with the value that it takes."""
    uses = []
    for node in needed.intersection(value.users):
        uses += _uses(node.outputs[0], needed) if node.type in ("ReadVariableOp", "Cast") else [(node, value)]
    return uses
