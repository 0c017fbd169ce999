"""Passes lists of ids as ragged tensors to a model that would compute with their padding."""

from __future__ import annotations

import keras

from keras_fed.backends.tensorflow.probes import padding
from keras_fed.data.columns import Ragged, Sequences
from keras_fed.data.matching.inputs import Examples
from keras_fed.errors import ModelError


class ListLayouts:
    """Decides once for each list input of a model without declared inputs whether it is padded.

    Attributes:
        chosen: By input, one of the layouts in `padding`.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self.chosen: dict[str, str] = {}

    def applied(self, matched: Examples, training: bool | None, may_count_padding: bool) -> Examples:
        """`training` says which step the examples are for, and is None for a prediction."""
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
            raise ModelError(
                f"The lists of {' and '.join(counted)} would be padded with 0 to the longest of each batch, and the "
                "model computes with that padding, so its results would depend on the batch. Mask it, as with "
                "mask_zero=True, let the model take a tf.RaggedTensor, or pad the lists to one length yourself. If the "
                "model is meant to see that padding, ask for it with kf.Clients(data, pad_value=0)."
            )
        self.chosen = found | self.chosen
        return self.chosen
