"""Puts the arrays of a batch together for a step, and refuses data that JAX or PyTorch cannot take."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed import keras_internals
from keras_fed.data import trees
from keras_fed.data.batches.packed_batches import PackedBatches
from keras_fed.data.batches.signature import Signature
from keras_fed.data.columns import STRING, ColumnSpec
from keras_fed.errors import DataError

_MADE_UP = 32  # the length of an axis that a signature leaves open, where there is no data


def columns(signature: Signature, parts: Sequence[Any], column: Callable[[ColumnSpec, list[Any]], Any]) -> dict:
    """Returns the columns of a batch by name. `column` makes one from those of the `parts` that belong to it."""
    remaining = iter(parts)
    return {name: column(spec, [next(remaining) for _ in spec.arrays()]) for name, spec in signature.specs.items()}


def nest(signature: Signature, built: Mapping[str, Any]) -> Any:
    """Returns the columns of a batch in the form that `train_step` takes."""
    for name, spec in signature.specs.items():
        if spec.shared:
            keras_internals.mark_shared(built[name])
    x, y, weight = keras_internals.map_batch(built.get, signature.structure)
    if y is None and weight is None:
        return (x,) if isinstance(x, tuple | list) else x
    return (x, y) if weight is None else (x, y, weight)


def symbolic(signature: Signature, arrays: Sequence[np.ndarray] | None = None) -> Any:
    """Returns a batch of `KerasTensor`s to build a model with, in the shapes of these `arrays` if there are any."""

    def column(spec: ColumnSpec, parts: list[Any]) -> keras.KerasTensor:
        if arrays is None:
            shape = [_MADE_UP if size is None else size for size in (None, *spec.of_rows().shape)]
        else:
            shape = parts[2].tolist() if spec.kind == "sparse" else parts[0].shape[spec.shared :]
        dtype = "string" if spec.dtype == STRING else tensor_dtype(spec.dtype).name
        return keras.KerasTensor(tuple(shape), dtype)  # for any other sequence, Keras imports TensorFlow

    return nest(signature, columns(signature, signature.arrays() if arrays is None else arrays, column))


def tensor_dtype(dtype: np.dtype) -> np.dtype:
    """Returns the type in which a step gets such values. By default, JAX and PyTorch cut 64 bits down to 32."""
    if dtype.itemsize == 8 and dtype.kind in "iuf" and not keras_internals.keeps_64_bits():
        return np.dtype(f"{dtype.kind}4")
    return dtype


def check_kinds(signature: Signature) -> None:
    """Refuses inputs of text and ragged columns, which Keras can train on with TensorFlow alone."""
    backend, labels = keras.backend.backend(), trees.flatten(signature.structure[1])
    for name, spec in signature.specs.items():
        if spec.dtype == STRING and name not in labels:
            raise DataError(
                f"Client {signature.source!r}: {name} is text, which Keras cannot give to a model on the {backend} "
                "backend. Turn it into numbers in clients.map, as with keras.layers.StringLookup, or set "
                "KERAS_BACKEND=tensorflow."
            )
        if spec.kind == "ragged":
            raise DataError(
                f"Client {signature.source!r}: {name} is ragged, and the {backend} backend has no ragged tensors. "
                "Declare its keras.Input without ragged=True, so that it is padded, or set KERAS_BACKEND=tensorflow."
            )


def check_range(batches: PackedBatches, signature: Signature, names: Collection[str]) -> None:
    """Refuses whole numbers that would wrap around in their tensor. `names` are the columns that were packed."""
    specs = [array for array in signature.arrays() if array.column in names]
    for spec, part in zip(specs, batches.parts, strict=True):
        if spec.dtype.kind in "iu" and (dtype := tensor_dtype(spec.dtype)) != spec.dtype and len(part.values):
            limits = np.iinfo(dtype)
            if part.values.min() < limits.min or part.values.max() > limits.max:
                at = int(((part.values < limits.min) | (part.values > limits.max)).argmax())
                number = np.searchsorted(part.starts()[batches.client_starts()[1:]], at, side="right")
                raise DataError(
                    f"Client {batches.group[int(number)].client!r}: {spec.column} holds {part.values[at]}, but on the "
                    f"{keras.backend.backend()} backend Keras turns {spec.dtype} into {dtype}, where it would become "
                    "another number. Map the ids to a smaller range in clients.map."
                )
