"""Rewrites a traced step to run on compact tables, which hold only the rows that one client reads."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from keras_fed.backends.tensorflow.sparsity import row_analysis
from keras_fed.backends.tensorflow.sparsity.row_analysis import Ids, RowSpace
from keras_fed.backends.tensorflow.tracing.graph import MARKER, Graph, Node, Output, Override, is_row_gather


class CompactRows:
    """The overrides that make one table compact.

    Args:
        count: Returns the number of rows of the compact table.
        local: Returns a lookup's ids as positions in the compact table.
    """

    def __init__(
        self, graph: Graph, space: RowSpace, count: Callable[[], tf.Tensor], local: Callable[[Ids], tf.Tensor]
    ) -> None:
        self._graph, self._space, self._count, self._local = graph, space, count, local

    def overrides(self, handles: Mapping[Output, Any]) -> dict[Node, Override]:
        """Returns a replacement for each node that depends on the table's size. `handles` maps handles to weights."""
        space = self._space
        found = {node: self._lookup(node, ids) for node, ids in space.lookups.items()}
        found.update({node: self._scatter(node, ids) for node, ids in space.scatters.items()})
        for ids in space.ids():  # so that a step need not compute ids again just for their shape
            for node in () if ids.of_sparse_matrix else ids.value.users:
                if node.type in ("Shape", "ShapeOfRows") and node.build is not None:
                    found[node] = Override.call(node.build, self.ids(ids.value))
        for value in space.members:
            if value.node.type in row_analysis.FILLS:
                number = value.node.inputs[value.node.type == "Fill"]
                found[value.node] = Override.call(functools.partial(self._fill, value), number)
        for value in space.may_not_be_finite():
            found[value.node] = Override.call(self._zero_unread, Override.of(value.node, {}))
        for node in space.totals:
            if node.type == "Mean":
                found[node] = Override.call(
                    functools.partial(_mean_of_all, node, space.weights[0].shape[0]), node.inputs[0]
                )
        for handle, weight in handles.items():
            for node in handle.users:
                if node.type == "VariableShape":
                    found[node] = Override(
                        [], functools.partial(tf.constant, list(weight.shape), node.outputs[0].dtype)
                    )
        return found

    def ids(self, value: Output) -> Override:
        """Returns ids as positions in the compact table. `RowSpace.is_read` must hold for them."""
        looked_up = self._space.lookups.values()
        if Ids(value) in looked_up:
            return Override([], lambda: self._local(Ids(value)))
        if (columns := row_analysis.sparse_columns(value)) is not None and columns in looked_up:
            return Override([], lambda: self._local(columns))
        node = value.node
        positions = range(len(node.inputs) - 1) if node.type == "ConcatV2" else [row_analysis.KEEP_IDS[node.type]]
        copy = Override.of(node, {i: self.ids(node.inputs[i]) for i in positions})
        return Override.call(lambda outputs: outputs[value.index], copy)

    def _lookup(self, node: Node, ids: Ids) -> Override:
        if ids.of_sparse_matrix:
            return self._sparse_matmul(node, ids)
        source = node.inputs[0].node
        if is_row_gather(node) and source.type == "ReadVariableOp" and not self._updated_between(source, node):
            # Reading a variable that is updated by rows would copy all of it at every step.
            gather = functools.partial(_gather, node.outputs[0].dtype)
            return Override.call(gather, source.inputs[0], self.ids(ids.value))
        return Override.of(node, {1: self.ids(ids.value)})

    def _scatter(self, node: Node, ids: Ids) -> Override:
        if ids.of_sparse_matrix:
            return self._sparse_matmul(node, ids)
        last = len(node.inputs) - 1
        count = Override([], lambda: tf.cast(self._count(), node.inputs[last].dtype))
        return Override.of(node, {1: self.ids(ids.value), last: count})

    def _sparse_matmul(self, node: Node, ids: Ids) -> Override:
        indices = Override.call(lambda old: tf.stack([old[:, 0], self._local(ids)], axis=1), node.inputs[0])
        shape = Override.call(lambda old: tf.stack([old[0], self._count()]), node.inputs[2])
        return Override.of(node, {0: indices, 2: shape})

    def _zero_unread(self, outputs: list[tf.Tensor]) -> tf.Tensor:
        """Sets the rows that this batch does not read to zero. No result depends on them, provided they are finite."""
        (rows,) = outputs
        ids = tf.concat([tf.cast(tf.reshape(self._local(ids), [-1]), tf.int64) for ids in self._space.ids()], 0)
        reads = tf.math.unsorted_segment_sum(tf.ones_like(ids), ids, self._count())
        return tf.where(tf.reshape(reads > 0, [-1, *[1] * (rows.shape.rank - 1)]), rows, tf.zeros((), rows.dtype))

    def _fill(self, value: Output, number: tf.Tensor) -> tf.Tensor:
        return tf.fill(self.shape_like(value.shape), tf.reshape(number, []))

    def shape_like(self, shape: Any) -> tf.Tensor:
        return tf.stack([self._count(), *(tf.constant(size, tf.int64) for size in shape[1:])])

    def _updated_between(self, first: Node, last: Node) -> bool:
        nodes = self._graph.nodes
        return any(node.type == MARKER for node in nodes[nodes.index(first) : nodes.index(last)])


def _gather(dtype: tf.DType, handle: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.ResourceGather(resource=handle, indices=ids, dtype=dtype)


def _mean_of_all(node: Node, rows: int, compact: tf.Tensor) -> tf.Tensor:
    """Returns a mean over the whole table of `rows` rows, from the sum over the compact one."""
    row = filter(None, (node.inputs[0].shape or ())[1:])
    return tf.reshape(tf.reduce_sum(compact) / (rows * math.prod(row)), node.outputs[0].shape)
