"""The step that the plain loop calls on TensorFlow: eager, or traced for each shape of batch."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.backends.common.loops.plain_step import PlainStep
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.common.tracing import Untraceable, flat_logs, users_code
from keras_fed.backends.config import Config
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.tensorflow.batches import assemble, tensor_specs, tensors
from keras_fed.backends.tensorflow.loops.gradient_transform import GraphTransform
from keras_fed.backends.tensorflow.tracing import held_optimizer, randomness
from keras_fed.data.batches.packed_batches import PackedBatches
from keras_fed.data.batches.signature import Signature

_KEPT_TRACES = 256  # for a step that must know every dimension of its batch


def runs_eagerly(model: keras.Model) -> bool:
    return bool(model.run_eagerly) or tf.config.functions_run_eagerly()


class GraphStep(PlainStep):
    """The `PlainStep` of TensorFlow."""

    transform_type = GraphTransform

    def __init__(self, model: keras.Model, signature: Signature, training: bool, config: Config) -> None:
        super().__init__(model, signature, training, config)
        columns = [signature.specs[array.column] for array in signature.arrays()]
        self._parts = list(zip(columns, tensor_specs(signature), strict=True))
        self._examples = tf.Variable(0, trainable=False)
        self._forget_traces()

    def _forget_traces(self) -> None:
        self._traces: dict[Any, Any] = {}
        self._takes_any_length = True

    def use_algorithm(self, plan: ModelPlan) -> None:
        super().use_algorithm(plan)
        if self._transform is not None:
            self._forget_traces()

    def _step(self, *parts: tf.Tensor) -> dict[str, Any]:
        with held_optimizer.state_of_copies(self._optimizer_pairs()):
            return flat_logs(keras_internals.run_step(self._model, self._training, assemble(self._signature, parts)))

    def _keep(self, variable: tf.Variable) -> tf.Tensor:
        return tf.identity(variable)

    def _lent(self, seed: int) -> contextlib.AbstractContextManager[Any]:
        self._seed = np.int64(seed >> 1)
        randomness.reseed(self._seed_states, seed >> 1)
        return tf_internals.eager_seed(seed >> 33) if self._eager else contextlib.nullcontext()

    def __call__(self, batches: PackedBatches, number: int) -> dict[str, Any]:
        parts = tensors(batches.arrays(number))
        self._examples.assign(int(batches.sizes[number]))
        if self._eager:
            return self._step(*parts)
        variables, function = self._trace_for(parts)
        self._save(variables)
        return function(self._seed, np.int64(batches.first_step + number), *parts)

    def _trace_for(self, parts: Sequence[tf.Tensor]) -> tuple[Any, Any]:
        """Returns the variables and the traced step for a batch.

        One trace serves all batches of one size, unless the step must also know the length of their sequences.
        """
        if not self._traces:  # whatever the step builds, it builds for a real batch
            self._traced(self._specs(parts, None))
        if self._takes_any_length:
            try:
                with users_code():
                    return self._traced(self._specs(parts, 1))
            except Untraceable:
                self._takes_any_length = False
        return self._traced(self._specs(parts, None))

    def _specs(self, parts: Sequence[tf.Tensor], known: int | None) -> tuple[tf.TensorSpec, ...]:
        """Returns specs that fix the first `known` dimensions of each dense part, or all of them for None.

        Sparse and ragged parts have another length in every batch, so nothing of theirs is fixed.
        """
        specs = []
        for part, (column, spec) in zip(parts, self._parts, strict=True):
            first = part.shape[: known and known + column.shared] if column.kind == "dense" else ()
            specs.append(tf.TensorSpec([*first, *spec.shape[len(first) :]], spec.dtype))
        return tuple(specs)

    def _traced(self, specs: tuple[tf.TensorSpec, ...]) -> tuple[Any, Any]:
        if specs not in self._traces:
            # A new tf.function each time, since one that already has a more general trace would return that.
            traced = tf.function(self._step, autograph=keras_internals.AUTOGRAPH).get_concrete_function(*specs)
            if len(self._traces) >= _KEPT_TRACES:
                del self._traces[next(iter(self._traces))]
            self._traces[specs] = traced.variables, randomness.seeded(traced)
            self._set_rates()
        return self._traces[specs]

    def try_out(self, batches: PackedBatches) -> dict[str, tuple[int, ...] | None]:
        if self._eager and not all(layer.built for layer in keras_internals.layers(self._model)):
            # Weights that a training step creates could not be restored, so an evaluation step creates them first.
            with contextlib.suppress(Exception):
                GraphStep(self._model, self._signature, False, self._config)(batches, 0)
        return super().try_out(batches)
