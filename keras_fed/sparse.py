"""Sparse aggregation by itself, for training loops of your own.

The operands of one call have one dense shape, and are all `tf.IndexedSlices`, all `tf.SparseTensor`s, all sparse
arrays of JAX or all sparse tensors of PyTorch. Repeated indices add up. A sparse result is of the same kind, with each
index once and in order; `dense=True` gives a tensor. For TensorFlow's, all of it also works inside `tf.function`. The
others are added up in NumPy, outside of `jax.jit` and without gradients, and give a `BCOO` or a COO tensor.
"""

import importlib
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from keras_fed.data import jax_torch_values, tf_values
from keras_fed.errors import ArgumentError, ArgumentTypeError

__all__ = ["from_tensors", "mean", "row_mean", "sum", "to_tensors"]

Sparse: TypeAlias = Any  # a `tf.IndexedSlices`, a `tf.SparseTensor`, or a sparse array of JAX or PyTorch

_KINDS = "The operands must be all IndexedSlices, all SparseTensors, or all sparse arrays of JAX or of PyTorch."


def sum(operands: Sequence[Sparse], weights: Any = None, *, dense: bool = False) -> Any:
    """Returns the sum of the operands, each times its weight."""
    if not _are_tensorflows(operands):
        return _in_numpy(operands, weights, dense)
    return _result(_sum(operands, _weights(operands, weights)), dense)


def mean(operands: Sequence[Sparse], weights: Any = None, *, dense: bool = False) -> Any:
    """Returns the weighted sum, divided by the weight of all operands."""
    if not _are_tensorflows(operands):
        return _in_numpy(operands, weights, dense, "all")
    import tensorflow as tf

    weights = _weights(operands, weights, divides=True)
    return _result(_sum(operands, tf.math.divide_no_nan(weights, tf.reduce_sum(weights))), dense)


def row_mean(operands: Sequence[Sparse], weights: Any = None, *, dense: bool = False) -> Any:
    """Returns the weighted sum, each row divided by the weight of the operands with an entry in it, even a zero."""
    if not _are_tensorflows(operands):
        return _in_numpy(operands, weights, dense, "readers")
    import tensorflow as tf

    weights = _weights(operands, weights, divides=True)
    total = _sum(operands, weights)
    rows_read = [tf.unique(_rows(operand)).y for operand in operands]
    readers = _sum([tf.IndexedSlices(tf.ones_like(rows, weights.dtype), rows) for rows in rows_read], weights)
    divisors = tf.gather(readers.values, tf.searchsorted(readers.indices, _rows(total)))
    values = tf.transpose(tf.math.divide_no_nan(tf.transpose(total.values), divisors))
    return _result(_like(total, total.indices, values), dense)


def to_tensors(value: Sparse) -> tuple[Any, ...]:
    """Returns `(indices, values, dense_shape)`, for interfaces that take only dense tensors.

    An unknown shape is an empty tensor.
    """
    if not _are_tensorflows([value]):
        indices, values = jax_torch_values.sparse_blocks(value)
        indices = indices[:, 0] if indices.shape[1] == 1 else indices
        framework = "torch" if jax_torch_values.is_instance(value, "torch", "Tensor") else "jax"
        return tuple(_tensor(framework, array) for array in (indices, values, np.array(value.shape)))
    import tensorflow as tf

    shape = tf.zeros([0], tf.int64) if value.dense_shape is None else value.dense_shape
    return tf.convert_to_tensor(value.indices), tf.convert_to_tensor(value.values), tf.convert_to_tensor(shape)


def from_tensors(tensors: Sequence[Any]) -> Sparse:
    """Inverts `to_tensors`. A vector of indices gives `IndexedSlices`, and a matrix a `SparseTensor`.

    Values of JAX or PyTorch give a `BCOO` or a COO tensor, as do plain arrays and lists if Keras runs on those.
    """
    if (framework := _framework_of(tensors[1])) != "tensorflow":
        return _from_arrays(framework, *tensors)
    import tensorflow as tf

    indices, values, shape = map(tf.convert_to_tensor, tensors)
    if indices.shape.rank == 2:
        return tf.SparseTensor(indices, values, shape)
    if indices.shape.rank != 1:
        raise ArgumentError(
            f"The indices must be known to be a vector or a matrix, but have the shape {indices.shape}."
        )
    return tf.IndexedSlices(values, indices, None if shape.shape == [0] else shape)


def _are_tensorflows(operands: Any) -> bool:
    """Checks that the operands are sparse and of one kind, and returns whether that is one of TensorFlow's."""
    if not isinstance(operands, list | tuple) or not operands:
        raise ArgumentError(
            "`operands` must be a list of at least one sparse value, since it gives the result's shape."
        )
    for name in "IndexedSlices", "SparseTensor":
        if all(jax_torch_values.is_instance(operand, "tensorflow", name) for operand in operands):
            return True
    of_torch = {jax_torch_values.is_instance(operand, "torch", "Tensor") for operand in operands}
    if len(of_torch) > 1 or not all(map(jax_torch_values.is_sparse, operands)):
        raise ArgumentTypeError(f"{_KINDS} Received: {sorted({type(operand).__name__ for operand in operands})}.")
    if any(jax_torch_values.is_instance(getattr(operand, "data", None), "jax.core", "Tracer") for operand in operands):
        raise ArgumentError("The size of the result depends on the indices, so call kf.sparse outside of jax.jit.")
    return False


def _in_numpy(operands: Sequence[Sparse], weights: Any, dense: bool, divisor: str | None = None) -> Any:
    """Returns the weighted sum for JAX or PyTorch, divided by the weight of "all" or of a row's "readers"."""
    blocks = list(map(jax_torch_values.sparse_blocks, operands))
    forms = {(tuple(o.shape), str(o.dtype), indices.shape[1]) for o, (indices, _) in zip(operands, blocks, strict=True)}
    if len(forms) > 1:
        raise ArgumentError(
            f"The operands must have one dense shape, dtype and number of sparse axes, but have {sorted(forms)}."
        )
    dtype = blocks[0][1].dtype
    if divisor and dtype.kind != "f":
        raise ArgumentTypeError(f"A mean needs floating-point values, but these are {dtype.name}. Cast them first.")
    factors = np.ones(len(operands), dtype) if weights is None else np.asarray(jax_torch_values.to_numpy(weights))
    if factors.shape != (len(operands),) or factors.dtype.kind not in ("iubf" if dtype.kind in "fc" else "iub"):
        raise ArgumentError(f"`weights` must be {len(operands)} numbers that fit {dtype.name}. Received: {weights}.")
    pairs = list(zip(blocks, factors.astype(dtype), strict=True))
    indices, values = _added([(at, own * factor) for (at, own), factor in pairs])
    if divisor:
        read = [(np.unique(at[:, :1], axis=0), factor) for (at, _), factor in pairs]
        rows, readers = _added([(at, np.full(len(at), factor)) for at, factor in read])
        total = factors.sum() if divisor == "all" else readers[np.searchsorted(rows[:, 0], indices[:, 0])]
        values = np.divide(values.T, total, out=np.zeros_like(values.T), where=total != 0).T
    result = jax_torch_values.sparse_like(operands[0], indices, values, operands[0].shape)
    return (result.todense if hasattr(result, "todense") else result.to_dense)() if dense else result


def _added(parts: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    return jax_torch_values.summed(*map(np.concatenate, zip(*parts, strict=True)))


def _framework_of(values: Any) -> str:
    if tf_values.is_tensor(values):
        return "tensorflow"
    if jax_torch_values.is_dense(values):
        return "torch" if jax_torch_values.is_instance(values, "torch", "Tensor") else "jax"
    import keras

    return str(keras.backend.backend())


def _tensor(framework: str, values: Any) -> Any:
    module = importlib.import_module("jax.numpy" if framework == "jax" else framework)
    return module.asarray(values) if framework == "jax" else module.as_tensor(values)


def _from_arrays(framework: str, indices: Any, values: Any, shape: Any) -> Sparse:
    like = _tensor(framework, values)
    indices, values, shape = (np.asarray(jax_torch_values.to_numpy(part)) for part in (indices, like, shape))
    indices = (indices[:, None] if indices.ndim == 1 else indices).astype(np.int64)
    fits = indices.ndim == 2 and indices.shape[1] <= len(shape)
    fits = fits and values.shape == (len(indices), *shape[indices.shape[1] :].tolist())
    if not fits or ((indices < 0) | (indices >= shape[: indices.shape[1]])).any():
        raise ArgumentError(
            f"The indices, of shape {indices.shape}, must lie within the dense shape {shape.tolist()}, and have an "
            f"entry for each of the values, of shape {values.shape}. On {framework}, the dense shape must be known."
        )
    return jax_torch_values.sparse_like(like, *jax_torch_values.summed(indices, values), shape)


def _weights(operands: Any, weights: Any, divides: bool = False) -> Any:
    """Checks TensorFlow's operands, and returns their weights as a tensor of their type."""
    import tensorflow as tf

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
