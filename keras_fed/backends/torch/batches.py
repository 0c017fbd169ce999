"""Makes the batches that a step gets on PyTorch from the arrays of packed batches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_fed.backends.common import batches
from keras_fed.data.batches.signature import Signature
from keras_fed.data.columns import STRING, ColumnSpec


def from_arrays(signature: Signature, arrays: Sequence[np.ndarray]) -> Any:
    """Returns one batch in the form that `train_step` takes, in memory of its own, which the step may write to."""
    return batches.nest(signature, batches.columns(signature, arrays, _column))


def _column(spec: ColumnSpec, parts: list[np.ndarray]) -> Any:
    if spec.kind == "sparse":  # Keras has no sparse tensors on PyTorch, so `model.fit` makes each batch dense
        indices, values, shape = parts
        array = np.zeros(shape, values.dtype)
        np.add.at(array, tuple(indices.T), values)
    else:
        array = parts[0][0] if spec.shared else parts[0]
    return array if array.dtype == STRING else keras.ops.convert_to_tensor(array)
