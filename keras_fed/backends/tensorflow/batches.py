"""Makes TensorFlow's specs and tensors from a `Signature` and from packed batches, which know no framework."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_fed.backends.common import batches
from keras_fed.data.batches.signature import Signature
from keras_fed.data.columns import STRING, ColumnSpec


def tf_dtype(dtype: np.dtype) -> tf.DType:
    """Returns the TensorFlow type of a column's values."""
    return tf.string if dtype == STRING else tf.as_dtype(dtype)


def tensor_specs(signature: Signature) -> list[tf.TensorSpec]:
    """Returns the spec of each dense tensor that makes up a batch, in the order of `signature.arrays()`."""
    return [tf.TensorSpec(array.shape, tf_dtype(array.dtype)) for array in signature.arrays()]


def tensors(arrays: Sequence[np.ndarray]) -> list[tf.Tensor]:
    """Converts the arrays of one batch, as `PackedBatches.arrays` returns them, to tensors."""
    return [tf.constant(array, tf.string if array.dtype == STRING else None) for array in arrays]


def assemble(signature: Signature, parts: Sequence[tf.Tensor]) -> Any:
    """Puts the dense tensors of one batch together in the form that `train_step` takes."""
    return batches.nest(signature, batches.columns(signature, parts, _column))


def from_arrays(signature: Signature, arrays: Sequence[np.ndarray]) -> Any:
    """Returns one batch in the form that `train_step` takes, given the arrays that make it up."""
    return assemble(signature, tensors(arrays))


def without_empty(lists: tf.RaggedTensor) -> tf.RaggedTensor:
    """Gives each empty list one step of padding."""
    added = tf.cast(tf.equal(lists.row_lengths(), 0), lists.row_splits.dtype)
    zeros = tf.zeros([tf.reduce_sum(added), *lists.values.shape[1:]], lists.dtype)
    return tf.concat([lists, tf.RaggedTensor.from_row_lengths(zeros, added, validate=False)], axis=1)


def _column(spec: ColumnSpec, parts: list[tf.Tensor]) -> Any:
    if spec.kind == "sparse":
        indices, values, shape = parts
        sizes = [
            shape[i] if size is None else tf.constant(size, tf.int64) for i, size in enumerate((None, *spec.shape))
        ]
        return tf.SparseTensor(indices, values, tf.stack(sizes))
    if spec.kind == "ragged":
        lists = tf.RaggedTensor.from_nested_row_lengths(parts[-1], parts[:-1], validate=False)
        return without_empty(lists) if spec.never_empty else lists
    return parts[0][0] if spec.shared else parts[0]
