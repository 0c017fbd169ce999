"""Sparse aggregation by itself, for training loops of your own. All of it also works inside `tf.function`.

The operands of one call are all `tf.IndexedSlices` or all `tf.SparseTensor`s, of one dense shape. Repeated indices
add up. A sparse result is of the same kind, with each index once and in order; `dense=True` gives a tensor.
TensorFlow is imported by the first call.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from keras_fed.errors import ArgumentError, ArgumentTypeError

__all__ = ["from_tensors", "mean", "row_mean", "sum", "to_tensors"]

Sparse: TypeAlias = Any  # a `tf.IndexedSlices` or a `tf.SparseTensor`


def sum(operands: Sequence[Sparse], weights: Any = None, *, dense: bool = False) -> Any:
    """Returns the sum of the operands, each times its weight."""
    return _result(_sum(operands, _weights(operands, weights)), dense)


def mean(operands: Sequence[Sparse], weights: Any = None, *, dense: bool = False) -> Any:
    """Returns the weighted sum, divided by the weight of all operands."""
    import tensorflow as tf

    weights = _weights(operands, weights, divides=True)
    return _result(_sum(operands, tf.math.divide_no_nan(weights, tf.reduce_sum(weights))), dense)


def row_mean(operands: Sequence[Sparse], weights: Any = None, *, dense: bool = False) -> Any:
    """Returns the weighted sum, each row divided by the weight of the operands with an entry in it, even a zero."""
    import tensorflow as tf

    weights = _weights(operands, weights, divides=True)
    total = _sum(operands, weights)
    rows_read = [tf.unique(_rows(operand)).y for operand in operands]
    readers = _sum([tf.IndexedSlices(tf.ones_like(rows, weights.dtype), rows) for rows in rows_read], weights)
    divisors = tf.gather(readers.values, tf.searchsorted(readers.indices, _rows(total)))
    values = tf.transpose(tf.math.divide_no_nan(tf.transpose(total.values), divisors))
    return _result(_like(total, total.indices, values), dense)


def to_tensors(value: Sparse) -> tuple[Any, Any, Any]:
    """Returns `(indices, values, dense_shape)`, for interfaces that take only dense tensors.

    An unknown shape is an empty tensor.
    """
    import tensorflow as tf

    _weights([value], None)
    shape = tf.zeros([0], tf.int64) if value.dense_shape is None else value.dense_shape
    return tf.convert_to_tensor(value.indices), tf.convert_to_tensor(value.values), tf.convert_to_tensor(shape)


def from_tensors(tensors: Sequence[Any]) -> Sparse:
    """Inverts `to_tensors`. A vector of indices gives `IndexedSlices`, and a matrix a `SparseTensor`."""
    import tensorflow as tf

    indices, values, shape = map(tf.convert_to_tensor, tensors)
    if indices.shape.rank == 2:
        return tf.SparseTensor(indices, values, shape)
    if indices.shape.rank != 1:
        raise ArgumentError(
            f"The indices must be known to be a vector or a matrix, but have the shape {indices.shape}."
        )
    return tf.IndexedSlices(values, indices, None if shape.shape == [0] else shape)


def _weights(operands: Any, weights: Any, divides: bool = False) -> Any:
    """Checks the operands, and returns their weights as a tensor of their type."""
    import tensorflow as tf

    if not isinstance(operands, list | tuple) or not operands:
        raise ArgumentError(
            "`operands` must be a list of at least one sparse value, since it gives the result's shape."
        )
    if not any(all(isinstance(operand, kind) for operand in operands) for kind in (tf.IndexedSlices, tf.SparseTensor)):
        kinds = sorted({type(operand).__name__ for operand in operands})
        raise ArgumentTypeError(f"The operands must be all IndexedSlices or all SparseTensors. Received: {kinds}.")
    shapes = [tf.get_static_value(o.dense_shape) for o in operands if o.dense_shape is not None]
    known = sorted({tuple(map(int, shape)) for shape in shapes if shape is not None})
    dtype, *others = {tf.convert_to_tensor(operand.values).dtype for operand in operands}
    if len(known) > 1 or others:
        raise ArgumentError(
            f"The operands must have one dense shape and dtype, but have {known} and {[dtype, *others]}."
        )
    if divides and not dtype.is_floating:
        raise ArgumentTypeError(f"A mean needs floating-point values, but these are {dtype.name}. Cast them first.")
    if weights is None:
        return tf.ones(len(operands), dtype if dtype != tf.string else tf.float32)
    weights = tf.convert_to_tensor(weights, dtype_hint=dtype)
    if not weights.shape.is_compatible_with([len(operands)]) or (weights.dtype.is_floating and dtype.is_integer):
        raise ArgumentError(f"`weights` must be {len(operands)} numbers that fit {dtype.name}. Received: {weights}.")
    return tf.cast(weights, dtype)


def _rows(value: Sparse) -> Any:
    import tensorflow as tf

    return value.indices[:, 0] if isinstance(value, tf.SparseTensor) else tf.cast(value.indices, tf.int64)


def _sum(operands: Sequence[Sparse], weights: Any) -> Sparse:
    import tensorflow as tf

    first = next((operand for operand in operands if operand.dense_shape is not None), operands[0])
    indices = tf.concat([tf.cast(operand.indices, tf.int64) for operand in operands], 0)
    values = tf.concat([operand.values * weights[i] for i, operand in enumerate(operands)], 0)
    if isinstance(first, tf.SparseTensor):
        distinct, positions = tf.raw_ops.UniqueV2(x=indices, axis=[0])
        sums = tf.math.unsorted_segment_sum(values, positions, tf.shape(distinct)[0])
        return tf.sparse.reorder(_like(first, distinct, sums))
    rows = tf.sort(tf.unique(indices).y)
    return _like(first, rows, tf.math.unsorted_segment_sum(values, tf.searchsorted(rows, indices), tf.size(rows)))


def _like(model: Sparse, indices: Any, values: Any) -> Sparse:
    import tensorflow as tf

    if isinstance(model, tf.SparseTensor):
        return tf.SparseTensor(indices, values, model.dense_shape)
    return tf.IndexedSlices(values, indices, model.dense_shape)


def _result(value: Sparse, dense: bool) -> Any:
    import tensorflow as tf

    if not dense:
        return value
    if isinstance(value, tf.SparseTensor):
        return tf.sparse.to_dense(value)
    if value.dense_shape is None:
        raise ArgumentError(
            "A dense result needs a shape, but no operand has one. Give the IndexedSlices a dense_shape."
        )
    return tf.scatter_nd(value.indices[:, None], value.values, tf.cast(value.dense_shape, tf.int64))
