"""Rewrites TensorFlow's sparse ops, which LiteRT lacks, as gathers and segment sums. Nothing is made dense."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_fed.backends.tensorflow.sparsity import row_analysis
from keras_fed.backends.tensorflow.tracing.graph import Graph, Node, Override


def restated(graph: Graph) -> dict[Node, Override]:
    """Returns a replacement for each sparse op in the graph that has one."""
    forms: dict[str, Callable[..., Any]] = {
        "SparseFillEmptyRows": _fill_empty_rows,
        "SparseReshape": _to_matrix,
        row_analysis.SPARSE_MATMUL: _matmul,
        **dict.fromkeys(row_analysis.SEGMENT_READS, _segment_read),
        **{name + version: _segment_gradient for name in row_analysis.SEGMENT_SCATTERS for version in ("", "V2")},
    }
    return {
        node: Override(node.inputs, functools.partial(forms[node.type], node))
        for node in graph.nodes
        if node.type in forms and (node.type != "SparseReshape" or _keeps_last_axis(node))
    }


def sums(values: tf.Tensor, segments: tf.Tensor, count: Any) -> tf.Tensor:
    """Returns the sum of each segment. It adds one entry of zero, since some of LiteRT's kernels fail on no entries."""
    values = tf.pad(values, [[0, 1], *[[0, 0]] * (values.shape.rank - 1)])
    return tf.math.unsorted_segment_sum(values, tf.pad(tf.cast(segments, tf.int32), [[0, 1]]), tf.cast(count, tf.int32))


def _matmul(node: Node, indices: tf.Tensor, values: tf.Tensor, shape: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
    outer = int(node.attr("adjoint_a"))
    matrix = tf.transpose(matrix) if node.attr("adjoint_b") else matrix
    return sums(tf.gather(matrix, indices[:, 1 - outer]) * values[:, None], indices[:, outer], shape[outer])


def _segment_read(node: Node, table: tf.Tensor, ids: tf.Tensor, segments: tf.Tensor, count: Any = None) -> tf.Tensor:
    count = tf.reduce_max(tf.cast(segments, tf.int32)) + 1 if count is None else count
    totals = sums(tf.gather(table, ids), segments, count)
    if node.type.startswith("SparseSegmentSum"):
        return totals
    return totals / _divisors(node, segments, count, table)


def _segment_gradient(node: Node, gradient: tf.Tensor, ids: tf.Tensor, segments: tf.Tensor, count: tf.Tensor) -> Any:
    """Returns the gradient of a segment read. Version 2 of these ops returns only the rows read, with their ids."""
    if not node.type.startswith("SparseSegmentSum"):
        gradient /= _divisors(node, segments, tf.shape(gradient)[0], gradient)
    if not node.type.endswith("V2"):
        return sums(tf.gather(gradient, segments), ids, count)
    distinct, numbers = tf.unique(ids)
    return [sums(tf.gather(gradient, segments), numbers, tf.size(distinct)), distinct]


def _divisors(node: Node, segments: tf.Tensor, count: Any, like: tf.Tensor) -> tf.Tensor:
    sizes = tf.maximum(sums(tf.ones_like(segments, like.dtype), segments, count), 1)
    sizes = tf.reshape(sizes, [-1, *[1] * (like.shape.rank - 1)])
    return tf.sqrt(sizes) if "SqrtN" in node.type else sizes


def _fill_empty_rows(node: Node, indices: tf.Tensor, values: tf.Tensor, shape: tf.Tensor, default: tf.Tensor) -> Any:
    empty = tf.equal(sums(tf.ones_like(indices[:, 0], tf.float32), indices[:, 0], shape[0]), 0)
    added = tf.pad(tf.where(empty), [[0, 0], [0, indices.shape[1] - 1]])
    indices, values = tf.concat([indices, added], 0), tf.concat([values, tf.fill(tf.shape(added)[:1], default)], 0)
    order = tf.math.top_k(-tf.cast(indices[:, 0], tf.int32), tf.shape(indices)[0]).indices  # a stable sort
    return [tf.gather(indices, order), tf.gather(values, order), empty, None]  # the last serves only gradients


def _keeps_last_axis(node: Node) -> bool:
    """Returns whether a reshape makes a matrix with the same last axis, as `safe_embedding_lookup_sparse` does."""
    indices, shape, wanted = node.inputs
    if wanted.node.type != "Pack" or len(wanted.node.inputs) != 2 or not indices.shape or not indices.shape[1]:
        return False
    last = wanted.node.inputs[1].node
    return last.type == "GatherV2" and last.inputs[0] is shape and last.inputs[1].constant() == indices.shape[1] - 1


def _to_matrix(node: Node, indices: tf.Tensor, shape: tf.Tensor, wanted: tf.Tensor) -> list[tf.Tensor]:
    row, count = indices[:, 0], shape[0]
    for axis in range(1, indices.shape[1] - 1):
        row, count = row * shape[axis] + indices[:, axis], count * shape[axis]
    return [tf.stack([row, indices[:, -1]], axis=1), tf.stack([count, wanted[1]])]
