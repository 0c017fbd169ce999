"""Finds the metric variables of a step, and computes the metrics' results from their summed state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.backends.common import metrics
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.tensorflow.tracing import replicas
from keras_fed.backends.tensorflow.tracing.graph import Output
from keras_fed.backends.tensorflow.tracing.trace import TracedStep
from keras_fed.errors import ModelError


class GraphMetricState(metrics.MetricState):
    """Adds the one part of the metric state that runs inside a TensorFlow function."""

    def vector(self, start: Sequence[tf.Tensor], sums: Sequence[tf.Tensor]) -> tf.Tensor:
        """Returns a client's vector from the variables as they are now, and from the sums of the plain numbers."""
        added = [tf.cast(v, tf.float64) - tf.cast(s, tf.float64) for v, s in zip(self.variables, start, strict=True)]
        return tf.concat([tf.zeros([0], tf.float64), *(tf.reshape(piece, [-1]) for piece in (*added, *sums))], 0)


def of_step(model: keras.Model, step: TracedStep) -> tuple[GraphMetricState, list[Output]]:
    """Returns the metric state of a traced step, and the plain numbers that it returns."""
    summed = [v for v in step.variables.values() if v.synchronization is tf.VariableSynchronization.ON_READ]
    weights = {id(tf_internals.tf_variable(weight)) for weight in keras_internals.weights(model)}
    # Not every tracker is in `model.metrics`.
    candidates = keras_internals.distinct([*keras_internals.metric_variables(model), *summed])
    variables = [v for v in map(tf_internals.tf_variable, candidates) if id(v) not in weights]
    handles = set(map(step.handle, variables))

    def is_result(value: Output) -> bool:
        inputs = {node.outputs[0] for node in step.graph.ancestors([value]) if node.type == "Input"}
        varying = {source for source in inputs if source in step.batch or source in step.variables}
        return bool(varying) and varying <= handles

    results = {name: value for name, value in step.logs.items() if is_result(value)}
    plain = {name: value for name, value in step.logs.items() if name not in results and value.dtype != tf.string}
    for name, value in plain.items():
        if not value.is_static():
            raise ModelError(
                f"The step returns {name!r} with the shape {value.shape}, which varies, so it cannot be averaged "
                "over batches. Return its mean, or leave it out."
            )

    def finalize(state: list[tf.Tensor]) -> list[tf.Tensor]:
        for variable, value in zip(variables, state, strict=True):
            variable.assign(value)
        return step.graph.emit(step.captured, list(results.values()))

    function = replicas.ReplicatedFunction(
        finalize, [tf.TensorSpec(v.shape, v.dtype) for v in variables], private=variables
    )
    logs: dict[str, Any] = {n: plain[n].shape if n in plain else None for n in step.logs if n in plain or n in results}
    state = GraphMetricState(model, variables, logs, lambda values: dict(zip(results, function(values), strict=True)))
    return state, list(plain.values())
