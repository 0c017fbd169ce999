"""Sums and means of clients' sparse values, inside a `tff.federated_computation`."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_fed import sparse
from keras_fed.errors import ArgumentTypeError
from keras_fed.tff import _internals as tff_backend


def sparse_sum(value: Any, weight: Any = None, *, dense_shape: Sequence[int] | None = None) -> Any:
    """Returns the sum of the clients' values, each times its weight. Repeated indices add up.

    Args:
        value: At the clients, `(indices, values)` or `(indices, values, dense_shape)` as `kf.sparse.to_tensors` gives
            it. A vector of indices names rows, and a matrix single entries.
        weight: A number at each client. By default it is 1.
        dense_shape: With it, the result is a dense tensor of this shape.

    Returns:
        At the server, a value of the same form, with each index once and in order, as int64.
    """
    return _aggregate("sum", value, weight, dense_shape)


def sparse_mean(value: Any, weight: Any = None, *, dense_shape: Sequence[int] | None = None) -> Any:
    """Returns `sparse_sum`, divided by the weight of all clients."""
    return _aggregate("mean", value, weight, dense_shape)


def sparse_row_mean(value: Any, weight: Any = None, *, dense_shape: Sequence[int] | None = None) -> Any:
    """Returns `sparse_sum`, each row divided by the weight of the clients with an entry in it, even a zero."""
    return _aggregate("row_mean", value, weight, dense_shape)


def _aggregate(how: str, value: Any, weight: Any, dense_shape: Sequence[int] | None) -> Any:
    tff = tff_backend.library(f"sparse_{how}")
    value = _checked(tff, how, value)
    indices, values, *shape = (
        tff_backend.spec_of(part, any_length=i < 2) for i, part in enumerate(value.type_signature.member)
    )
    dtype = values.dtype

    def start(parts: Any, client_weight: Any) -> list[tf.Tensor]:
        where, client_weight = tf.cast(parts[0], tf.int64), tf.cast(client_weight, dtype)
        rows = tf.unique(_rows(where)).y if how == "row_mean" else tf.zeros([1], tf.int64)
        return [where, parts[1] * client_weight, rows, tf.fill(tf.shape(rows), client_weight), *list(parts)[2:]]

    def merge(one: list[Any], other: list[Any]) -> list[Any]:
        return [*_sum(one[:2], other[:2]), *_sum(one[2:4], other[2:4]), *map(tf.maximum, one[4:], other[4:])]

    def finish(total: Any) -> Any:
        where, sums, rows, weights, *size = total
        if how == "mean":
            sums = tf.math.divide_no_nan(sums, tf.reduce_sum(weights))
        elif how == "row_mean":
            divisors = tf.gather(weights, tf.searchsorted(rows, _rows(where)))
            sums = tf.transpose(tf.math.divide_no_nan(tf.transpose(sums), divisors))
        if dense_shape is None:
            return (where, sums, *size)
        return tf.scatter_nd(
            where[:, None] if where.shape.rank == 1 else where, sums, tf.constant(dense_shape, tf.int64)
        )

    weight = tff.federated_value(1, tff.CLIENTS) if weight is None else weight
    specs = [
        tf.TensorSpec(indices.shape, tf.int64),
        values,
        tf.TensorSpec([None], tf.int64),
        tf.TensorSpec([None], dtype),
    ]
    started = tff.federated_map(tff.tensorflow.computation(start), (value, weight))
    total = tff_backend.folded(started, [*specs, *shape], merge)
    return tff.federated_map(tff.tensorflow.computation(finish, total.type_signature.member), total)


def _checked(tff: Any, how: str, value: Any) -> Any:
    kind: Any = getattr(value, "type_signature", None)
    if isinstance(value, tuple | list) or isinstance(kind, tff.StructType):
        value = tff.federated_zip(value)
        kind = value.type_signature
    at_clients = isinstance(kind, tff.FederatedType) and kind.placement is tff.CLIENTS
    parts = list(kind.member) if at_clients and isinstance(kind.member, tff.StructType) else []
    tensors = len(parts) in (2, 3) and all(isinstance(p, tff.TensorType) and p.shape is not None for p in parts)
    if not tensors or not tf.as_dtype(parts[0].dtype).is_integer or len(parts[0].shape) not in (1, 2):
        raise ArgumentTypeError(
            f"sparse_{how} takes (indices, values) or (indices, values, dense_shape) at the clients, inside a "
            f"tff.federated_computation. Received: {kind or value}. kf.sparse.to_tensors gives that form."
        )
    if how != "sum" and not tf.as_dtype(parts[1].dtype).is_floating:
        raise ArgumentTypeError(f"A mean needs floating-point values, but these are {parts[1]}. Cast them first.")
    return value


def _rows(indices: tf.Tensor) -> tf.Tensor:
    return indices if indices.shape.rank == 1 else indices[:, 0]


def _sum(*operands: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    indices = operands[0][0]
    # Sorting a SparseTensor needs some shape that holds its indices.
    bound = (
        []
        if indices.shape.rank == 1
        else tf.reduce_max(tf.pad(tf.concat([o[0] for o in operands], 0), [[0, 1], [0, 0]]), 0) + 1
    )
    total = sparse.sum([sparse.from_tensors([*operand, bound]) for operand in operands])
    return [total.indices, total.values]
