"""A client's part in `adapt`: runs its data through the model as far as the layers, and summarizes what they get."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_fed.adaptation import layers
from keras_fed.adaptation.request import Statistics, StatisticsRequest
from keras_fed.backends.common import diagnostics
from keras_fed.backends.tensorflow.probes import layer_inputs
from keras_fed.data.batches.batching import BatchSpan, ClientBatches, PackedBatches, even_sizes
from keras_fed.data.batches.signature import Signature
from keras_fed.data.columns import Sequences
from keras_fed.errors import ModelError


class Summarizer:
    """Answers one request for any number of clients.

    Args:
        weights: The global values of `LayerInputs.weights`, for a copy of the model. None for the model itself.
    """

    def __init__(
        self, model: keras.Model, request: StatisticsRequest, weights: Sequence[np.ndarray] | None = None
    ) -> None:
        self._model, self._request, self._weights = model, request, weights
        self._signature: Signature | None = None

    def arrays(self, batches: ClientBatches) -> dict[str, np.ndarray]:
        """The statistics of one client, which has examples."""
        signature = self._signature or batches.signatures()[0]
        for form in batches.signatures():
            signature = signature.covering(form)
        if signature is not self._signature:
            self._trace(signature, batches)
        statistics = Statistics(self._layers, self._request)
        for run in self._without_padding(batches.epochs[-1]):
            packed = PackedBatches.pack([ClientBatches(batches.client, [[run]], 0, 0)], signature, self._columns)
            for number in range(len(run.sizes)):
                for (position, column), batch in zip(self._sources, self._read(packed.tensors(number)), strict=True):
                    statistics.add(position, _masked(batch, run, column), batches.client)
        return statistics.arrays(batches.client)

    def _trace(self, signature: Signature, batches: ClientBatches) -> None:
        traced = layer_inputs.trace(self._model, signature)
        self._layers = layers.adaptable(self._model)
        asked = {id(layer): i for i, layer in enumerate(self._layers) if i in self._request.positions}
        taps = traced.of([self._layers[i] for i in asked.values()])
        if len({id(tap.layer) for tap in taps}) < len(self._request.positions):
            if traced.error is not None:
                raise diagnostics.explain(batches, traced.error) from traced.error
            raise ModelError("The model does not call every layer that is to be adapted. Make it as on the server.")
        if self._weights is not None:
            variables = traced.weights(taps)
            if [tuple(v.shape) for v in variables] != [value.shape for value in self._weights]:
                raise ModelError("The model has other weights before the adapted layers than the server's.")
            for variable, value in zip(variables, self._weights, strict=True):
                variable.assign(np.asarray(value, variable.dtype.as_numpy_dtype))
        self._sources = [(asked[id(tap.layer)], _sequence_of(traced, tap)) for tap in taps]
        self._columns, self._read, self._signature = traced.columns(taps), traced.reader(taps), signature

    def _without_padding(self, runs: Sequence[BatchSpan]) -> Iterator[BatchSpan]:
        """The same examples, in runs whose sequences are equally long."""
        for run in runs:
            columns = [run.examples.columns.get(name) for name in self._columns]
            lengths = [column.lengths() for column in columns if isinstance(column, Sequences)]
            if not lengths:
                yield run
                continue
            kinds = np.unique(np.stack(lengths, 1), axis=0, return_inverse=True)[1].ravel()
            for order in np.split(np.argsort(kinds, kind="stable"), np.cumsum(np.bincount(kinds))[:-1]):
                yield BatchSpan(run.examples, order, even_sizes(len(order), int(run.sizes.max())))


def _sequence_of(traced: layer_inputs.LayerInputs, tap: layer_inputs.Tap) -> str | None:
    """The column whose steps lie along the second axis of what the layer gets, if there is one."""
    if not isinstance(tap.like, tf.Tensor) or (tap.like.shape.rank or 0) < 2:
        return None
    specs = traced.signature.specs
    return next((name for name in traced.columns([tap]) if specs[name].shape[:1] == (tap.like.shape[1],)), None)


def _masked(batch: Any, run: BatchSpan, name: str | None) -> Any:
    """Sequences are padded even so if the model takes a fixed length, or if they are empty."""
    column = run.examples.columns.get(name or "")
    if not isinstance(column, Sequences) or run.order is None:
        return batch
    length, width = int(column.starts[run.order[0] + 1] - column.starts[run.order[0]]), batch.shape[1]
    if length == width or width != (column.length or 1):
        return batch
    padding = np.ones(batch.shape, bool)
    padding[:, slice(width - length, None) if column.pad_left else slice(length)] = False
    return np.ma.masked_array(batch.numpy(), padding)
