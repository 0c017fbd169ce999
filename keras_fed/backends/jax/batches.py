"""Makes the batches that a step gets on JAX from the arrays of packed batches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import sparse

from keras_fed.backends.common import batches
from keras_fed.data.batches.signature import Signature
from keras_fed.data.columns import STRING, ColumnSpec


def assemble(signature: Signature, parts: Sequence[Any]) -> Any:
    """Puts the arrays of one batch together in the form that `train_step` takes. A sparse shape must be concrete."""
    return batches.nest(signature, batches.columns(signature, parts, _column))


def from_arrays(signature: Signature, arrays: Sequence[np.ndarray]) -> Any:
    """Returns one batch in the form that `train_step` takes, given the NumPy arrays that make it up."""
    return batches.nest(signature, batches.columns(signature, arrays, _on_device))


def padded_columns(signature: Signature, arrays: Sequence[np.ndarray]) -> dict[str, Any]:
    """Returns a batch's columns, with a power of two of entries in each sparse one, so that few shapes are compiled."""

    def column(spec: ColumnSpec, parts: list[np.ndarray]) -> Any:
        if spec.kind == "sparse":
            indices, values, shape = parts
            more = (1 << max(len(values) - 1, 1).bit_length()) - len(values)
            # To JAX, an entry whose index is out of range is padding.
            parts = [np.concatenate([indices, np.tile(shape, (more, 1))]), np.pad(values, (0, more)), shape]
        return _on_device(spec, parts)

    return batches.columns(signature, arrays, column)


def _on_device(spec: ColumnSpec, parts: list[np.ndarray]) -> Any:
    def put(array: np.ndarray) -> jax.Array | np.ndarray:
        return array if array.dtype == STRING else jnp.array(array, batches.tensor_dtype(array.dtype))

    return _column(spec, [*map(put, parts[:2]), *parts[2:]])


def _column(spec: ColumnSpec, parts: list[Any]) -> Any:
    if spec.kind == "sparse":
        indices, values, shape = parts
        return sparse.BCOO((values, indices), shape=tuple(map(int, shape)))
    return parts[0][0] if spec.shared else parts[0]
