"""Asks the model about a batch whose inputs differ in length: how many examples it has, and whether that is a fault."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.data.batches.signature import Signature
from keras_fed.data.matching import shared
from keras_fed.data.matching.inputs import Examples
from keras_fed.plumbing.muting import muted


class SharedInputs:
    """Traces the model on such a batch's own lengths, once for each set of inputs."""

    def __init__(self, model: keras.Model, own_step: bool) -> None:
        self._model, self._own_step = model, own_step
        self._like_outputs: list[str] = []  # the inputs that were as long as an output
        self._checked: set[tuple[Any, ...]] = set()

    def possible_sizes(self, batch: Examples) -> set[int]:
        """Without labels, a batch has as many examples as the model gives results."""
        lengths = _lengths(batch)
        if len({lengths.get(name) for name in self._like_outputs}) != 1:
            outputs = self._output_lengths(batch.signature, lengths) or ()
            self._like_outputs = [name for name, length in lengths.items() if length in outputs]
        return {lengths[name] for name in self._like_outputs if name in lengths}

    def check(self, client: Any, batch: Examples) -> None:
        """Raises if the model pairs an input with the examples, though it has another length."""
        names = [name for name, spec in batch.signature.specs.items() if spec.shared]
        if not names or not batch.size:
            return
        lengths = _lengths(batch)
        # A length of 1 would be broadcast in silence, so others are tried in its place.
        size = max(lengths.values()) + 1 if batch.size == 1 else batch.size
        tried = {name: size if name not in names else size + 1 if n == 1 else n for name, n in lengths.items()}
        key = tuple((name, lengths[name] == 1) for name in names)
        if key in self._checked:
            return
        outputs = self._output_lengths(batch.signature, tried)
        if outputs is None:
            fits = self._output_lengths(batch.signature, {}) is None  # it cannot be traced, so the step will tell
        else:
            fits = self._own_step or not batch.labels() or size in outputs or None in outputs
        if not fits:
            advice = "An input may have another length only if the model shares it among the batch's examples."
            raise shared.mismatch(client, lengths, advice)
        self._checked.add(key)

    def _output_lengths(self, signature: Signature, lengths: Mapping[str, int]) -> set[int | None] | None:
        """The first dimensions of the outputs for inputs of these lengths. None if the model cannot take those."""
        rows = Signature(signature.structure, {name: spec.of_rows() for name, spec in signature.specs.items()})
        specs = [
            tf.TensorSpec((lengths.get(name), *part.shape[1:]), part.dtype)
            if rows.specs[name].kind == "dense"
            else part
            for name, part in rows.parts()
        ]
        found: set[int | None] = set()

        def call(*parts: tf.Tensor) -> None:
            outputs = self._model(keras.utils.unpack_x_y_sample_weight(rows.assemble(parts))[0])
            found.update(output.shape[0] for output in tf.nest.flatten(outputs) if output.shape.rank != 0)

        with muted():
            try:
                tf.function(call, autograph=keras_internals.AUTOGRAPH).get_concrete_function(*specs)
            except Exception:
                return None
        return found


def _lengths(batch: Examples) -> dict[str, int]:
    return {name: len(column) for name, column in batch.columns.items()}
