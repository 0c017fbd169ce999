"""Asks the model how to treat inputs of uneven length: lists within an input, and inputs that a batch shares."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras

from keras_fed import backends
from keras_fed.backends.common import padding
from keras_fed.data.batches.signature import Signature
from keras_fed.data.columns import Ragged, Sequences
from keras_fed.data.matching import shared
from keras_fed.data.matching.inputs import Examples
from keras_fed.errors import ModelError
from keras_fed.keras_internals.version import ON_TENSORFLOW


class ListLayouts:
    """Decides once, for each list input of a model without declared inputs, whether it is padded or ragged.

    Attributes:
        chosen: By input, one of the layouts in `padding`.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self.chosen: dict[str, str] = {}

    def applied(self, matched: Examples, training: bool | None, may_count_padding: bool) -> Examples:
        """Returns the examples with their lists in the chosen layouts.

        `training` says whether they are for the training or the test step, and is None for a prediction.
        `may_count_padding` says that the user has asked for padding, so the model may compute with it.
        """
        lists = {name: column for name, column in matched.columns.items() if type(column) is Sequences}
        if not lists or not matched.size:
            return matched
        inputs = [name for name in padding.list_inputs(matched.signature) if name in lists]
        chosen = self.chosen
        if any(name not in chosen for name in inputs):
            chosen = self._choose(matched, training, may_count_padding)
        ragged = {name: chosen[name] for name in inputs if chosen[name] in padding.UNPADDED}
        if not ragged:
            return matched
        columns = {name: Ragged(lists[name].values, lists[name].starts) for name in ragged}
        signature = padding.with_layouts(matched.signature, ragged)
        return matched._replace(columns=matched.columns | columns, signature=signature)

    def _choose(self, matched: Examples, training: bool | None, may_count_padding: bool) -> dict[str, str]:
        samples = {name: column.values for name, column in matched.columns.items()}
        found = padding.layouts(self._model, matched.signature, samples, training)
        if training is None:  # the step has not been tried, so nothing is settled
            return found | self.chosen
        counted = [name for name in found if found[name] == padding.COUNTED and name not in self.chosen]
        if counted and not may_count_padding:
            ragged = "let the model take a tf.RaggedTensor, " * ON_TENSORFLOW
            raise ModelError(
                f"The lists of {' and '.join(counted)} would be padded with 0 to the longest of each batch, and the "
                "model computes with that padding, so its results would depend on the batch. Mask it, as with "
                f"mask_zero=True, {ragged}or pad the lists to one length yourself. If the "
                "model is meant to see that padding, ask for it with kf.Clients(data, pad_value=0)."
            )
        self.chosen = found | self.chosen
        return self.chosen


class SharedInputs:
    """Checks batches in which some inputs, such as sampled negatives, have another length than the examples.

    It traces the model on such a batch's own lengths, once for each set of inputs.
    """

    def __init__(self, model: keras.Model, own_step: bool) -> None:
        self._model, self._own_step = model, own_step
        self._like_outputs: list[str] = []  # the inputs that were as long as an output
        self._checked: set[tuple[Any, ...]] = set()

    def possible_sizes(self, batch: Examples) -> set[int]:
        """Returns how many examples a batch without labels may have: the lengths that an input and an output share."""
        lengths = _lengths(batch)
        if len({lengths.get(name) for name in self._like_outputs}) != 1:
            outputs = self._output_lengths(batch.signature, lengths) or ()
            self._like_outputs = [name for name, length in lengths.items() if length in outputs]
        return {lengths[name] for name in self._like_outputs if name in lengths}

    def check(self, client: Any, batch: Examples) -> None:
        """Raises a `DataError` if the model pairs an input with the examples, although it has another length."""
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
        return backends.active().probes.output_lengths(self._model, signature, lengths)


def _lengths(batch: Examples) -> dict[str, int]:
    return {name: len(column) for name, column in batch.columns.items()}
