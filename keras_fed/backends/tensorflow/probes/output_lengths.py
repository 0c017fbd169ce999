"""Finds how many results a model gives for a batch whose inputs differ in length."""

from __future__ import annotations

from collections.abc import Mapping

import keras
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.backends.tensorflow import batches
from keras_fed.data.batches.signature import Signature
from keras_fed.plumbing.muting import muted


def output_lengths(model: keras.Model, signature: Signature, lengths: Mapping[str, int]) -> set[int | None] | None:
    """Returns the first dimensions of the model's outputs, given those of its dense inputs by column.

    Returns None if the model cannot be traced on inputs of these lengths.
    """
    rows = Signature(signature.structure, {name: spec.of_rows() for name, spec in signature.specs.items()})
    specs = [
        tf.TensorSpec((lengths.get(array.column), *spec.shape[1:]), spec.dtype)
        if rows.specs[array.column].kind == "dense"
        else spec
        for array, spec in zip(rows.arrays(), batches.tensor_specs(rows), strict=True)
    ]
    found: set[int | None] = set()

    def call(*parts: tf.Tensor) -> None:
        outputs = model(keras.utils.unpack_x_y_sample_weight(batches.assemble(rows, parts))[0])
        found.update(output.shape[0] for output in tf.nest.flatten(outputs) if output.shape.rank != 0)

    with muted():
        try:
            tf.function(call, autograph=keras_internals.AUTOGRAPH).get_concrete_function(*specs)
        except Exception:
            return None
    return found
