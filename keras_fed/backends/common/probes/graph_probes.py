"""The contract's `Probes`, for a backend that can record its ops."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed import keras_internals
from keras_fed.backends.common import batches
from keras_fed.backends.common.probes import id_reads, tracer
from keras_fed.backends.common.probes.id_reads import RecordedIdReads
from keras_fed.backends.common.probes.layer_inputs import TappedLayers
from keras_fed.backends.common.probes.tracer import EXAMPLES, Forward, Trace, Tracer, Trial
from keras_fed.backends.common.probes.trial_calls import MadeUpGraph
from keras_fed.data.batches import sample_batches
from keras_fed.data.batches.signature import Signature
from keras_fed.errors import Error
from keras_fed.keras_internals import preprocessing


@dataclasses.dataclass(frozen=True)
class GraphProbes:
    """Answers questions about a model by trying it on a few examples of zeros."""

    framework: Tracer

    def trace_ids(
        self, model: keras.Model, signature: Signature | None, weights: Sequence[Any], training: bool = False
    ) -> RecordedIdReads | None:
        signature = signature or next(sample_batches.signatures(model), None)
        if signature is None or (training and not keras_internals.is_compiled(model)):
            return None
        trial = Trial(self.framework, model, signature, self._step(model, True) if training else tracer.call)
        ends_early = training and keras_internals.overrides(model, "train_step")  # at its gradients
        trace = _trace(trial, ends_early=ends_early)
        return None if trace is None else RecordedIdReads(trial, trace, weights)

    def rows_for_prediction(self, model: keras.Model, x: Any, table: Any, unknown: Sequence[Any]) -> np.ndarray | None:
        return id_reads.rows_for_prediction(self.framework, model, x, table, unknown)

    def made_up_call(self, model: keras.Model, signature: Signature) -> MadeUpGraph | None:
        trace = _trace(trial := Trial(self.framework, model, signature))
        return None if trace is None else MadeUpGraph(trial, trace)

    def can_trace_step(self, model: keras.Model, signature: Signature, training: bool) -> bool:
        trial = Trial(self.framework, model, signature, lambda _, batch: preprocessing.own_loss(model, batch, training))
        return _trace(trial) is not None

    def output_lengths(
        self, model: keras.Model, signature: Signature, lengths: Mapping[str, int]
    ) -> set[int | None] | None:
        trace = _trace(Trial(self.framework, model, signature), dict.fromkeys(signature.specs, EXAMPLES) | {**lengths})
        return None if trace is None else {output.shape[0] for output in trace.outputs if output.shape}

    def trace_layers(self, model: keras.Model, signature: Signature) -> TappedLayers:
        batches.check_kinds(signature)
        # A step of the user's may pass the labels through a lookup.
        has_step = any(keras_internals.overrides(model, name) for name in ("test_step", "compute_loss"))
        return TappedLayers(
            Trial(self.framework, model, signature, self._step(model, False) if has_step else tracer.call)
        )

    def standing_in(self, model: keras.Model) -> contextlib.AbstractContextManager[Any]:
        return tracer.standing_in(self.framework, model)

    def _step(self, model: keras.Model, training: bool) -> Forward:
        if keras_internals.overrides(model, "train_step" if training else "test_step"):
            return lambda _, batch: self.framework.own_step(model, training, batch)
        return lambda _, batch: preprocessing.own_loss(model, batch, training)


def _trace(trial: Trial, count: int | Mapping[str, int] = EXAMPLES, ends_early: bool = False) -> Trace | None:
    """Returns the trace of a whole pass, or None if the model cannot take such batches."""
    try:
        trace = trial.trace(tracer.zeros(trial.signature, count, tracer.open_size(trial.signature)))
    except Error:  # the backend has no tensors for them
        return None
    return trace if trace.error is None or ends_early else None
