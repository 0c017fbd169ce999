"""Metrics as a vector of state that adds up over clients, and is finalized once."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.tensorflow.tracing import replicas, trace
from keras_fed.backends.tensorflow.tracing.graph import Value
from keras_fed.backends.tensorflow.tracing.trace import TracedStep
from keras_fed.errors import ModelError

_COUNTS = ("count", "num_samples", "total_cm", "true_positives", "true_negatives", "false_positives", "false_negatives")


class MetricState:
    """The layout of a client's vector: what it added to each metric variable, then the sum of each plain number.

    Args:
        logs: For each name that the step returns: None for a metric's result, else the shape of the plain number.
        results: Gives the metrics' results by name, from the values of `variables`.
    """

    def __init__(
        self,
        model: keras.Model,
        variables: Sequence[tf.Variable],
        logs: Mapping[str, tuple[int, ...] | None],
        results: Callable[[list[tf.Tensor]], Mapping[str, Any]],
    ) -> None:
        self._model, self.variables, self._logs, self._results = model, list(variables), logs, results
        for metric in self._custom():
            state = [tf_internals.tf_variable(v) for v in keras_internals.state_of(metric)]
            if not state or not all(v.shape.is_fully_defined() and v.dtype not in (tf.bool, tf.string) for v in state):
                raise _not_additive(metric)
        model.reset_metrics()
        tracked = {id(tf_internals.tf_variable(v)) for v in keras_internals.metric_variables(model)}
        self.initial = [tf.identity(v) if id(v) in tracked else tf.zeros_like(v) for v in self.variables]
        self._initial = [np.asarray(value, np.float64) for value in self.initial]
        shapes = [value.shape for value in self._initial] + [shape for shape in logs.values() if shape is not None]
        self._cuts = np.cumsum([0, *map(math.prod, shapes)])
        self._shapes = shapes

    def counts(self, weighted: bool) -> np.ndarray:
        """Which entries of the vector are counts, and so never negative. Sample weights can make most of them so."""
        mask, mine = np.zeros(self.size, bool), {id(v): i for i, v in enumerate(self.variables)}
        for metric in keras_internals.metrics(self._model):
            if type(metric).__module__.split(".")[0] == "keras" and (metric.name == "loss" or not weighted):
                held = (tf_internals.tf_variable(vars(metric)[name]) for name in _COUNTS if name in vars(metric))
                for i in (mine[id(variable)] for variable in held if id(variable) in mine):
                    mask[self._cuts[i] : self._cuts[i + 1]] = True
        return mask

    @property
    def names(self) -> list[str]:
        return list(self._logs)

    @property
    def size(self) -> int:
        return int(self._cuts[-1])

    def vector(self, start: Sequence[tf.Tensor], sums: Sequence[tf.Tensor]) -> tf.Tensor:
        """The vector for the variables as they are now. `sums` are of the plain numbers, times their examples."""
        added = [tf.cast(v, tf.float64) - tf.cast(s, tf.float64) for v, s in zip(self.variables, start, strict=True)]
        return tf.concat([tf.zeros([0], tf.float64), *(tf.reshape(piece, [-1]) for piece in (*added, *sums))], 0)

    def rescaled(self, vectors: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """Plain numbers are divided by the clients' sizes, so their sums must be scaled if they cover other counts."""
        first_plain = self._cuts[len(self.variables)]
        return np.concatenate([vectors[:, :first_plain], vectors[:, first_plain:] * factors[:, None]], axis=1)

    def finalize(self, vector: np.ndarray, examples: int) -> dict[str, Any]:
        pieces = iter(self._split(vector))
        state = [
            (start + next(pieces)).astype(v.dtype.as_numpy_dtype)
            for v, start in zip(self.variables, self._initial, strict=True)
        ]
        results = self._results([tf_internals.tensor(np.asarray(value)) for value in state])
        logs = {
            n: np.array(results[n]) if shape is None else next(pieces) / examples for n, shape in self._logs.items()
        }
        return {name: float(value) if value.ndim == 0 else value for name, value in logs.items()}

    def check_adds_up(self, probe: Callable[[Sequence[tf.Tensor]], np.ndarray]) -> None:
        """State adds up if a batch adds the same to it wherever it starts. `probe` gives the vector from a start."""
        custom = {
            id(tf_internals.tf_variable(v)): metric
            for metric in self._custom()
            for v in keras_internals.state_of(metric)
        }
        if not custom:
            return
        for variable, start in zip(self.variables, self._initial, strict=True):
            if id(variable) in custom and not np.isfinite(start).all():
                raise _not_additive(custom[id(variable)])
        added = self._split(probe(self.initial))
        for sign in 1, -1:
            shifts = [
                # A variable that starts at some value and stays there is a setting of the metric, not state.
                sign
                * np.ceil(1 + 2 * np.abs(np.nan_to_num(change)))
                * (id(v) in custom and (change.any() or not start.any()))
                for v, start, change in zip(self.variables, self._initial, added, strict=False)
            ]
            starts = [tf.cast(a + b, v.dtype) for v, a, b in zip(self.variables, self._initial, shifts, strict=True)]
            for v, shift, first, again in zip(self.variables, shifts, added, self._split(probe(starts)), strict=False):
                rounding = np.abs(shift) * (1e-5 if v.dtype.size >= 4 else 2e-2)
                if id(v) in custom and (np.abs(first - again) > rounding + 1e-5 * np.abs(first)).any():
                    raise _not_additive(custom[id(v)])

    def _split(self, vector: np.ndarray) -> list[np.ndarray]:
        return [vector[a:b].reshape(s) for a, b, s in zip(self._cuts, self._cuts[1:], self._shapes, strict=False)]

    def _custom(self) -> list[Any]:
        """The metrics that update their state by code other than Keras's."""
        definers = (
            (metric, next(kind for kind in type(metric).__mro__ if "update_state" in vars(kind)))
            for metric in keras_internals.metrics(self._model)
        )
        return [metric for metric, kind in definers if kind.__module__.split(".")[0] != "keras"]


def _not_additive(metric: Any) -> ModelError:
    return ModelError(
        f"The metric {metric.name!r} ({type(metric).__name__}) cannot be merged across clients: its state does not add "
        "up, as counts and sums do. Keep only sums in its variables and do the rest in result(), or compute it from "
        "the per-client metrics in a transform (context.clients)."
    )


def of_model(model: keras.Model, logs: Mapping[str, tuple[int, ...] | None]) -> MetricState:
    """For a step that runs on the model's own variables."""
    variables = [tf_internals.tf_variable(variable) for variable in keras_internals.metric_variables(model)]

    def finalize(state: list[tf.Tensor]) -> dict[str, Any]:
        try:
            for variable, value in zip(variables, state, strict=True):
                variable.assign(value)
            return {name: np.array(value) for name, value in trace.flat_logs(model.get_metrics_result()).items()}
        finally:
            model.reset_metrics()  # a saved model can hold their state, which tells of clients' data

    return MetricState(model, variables, logs, finalize)


def of_step(model: keras.Model, step: TracedStep) -> tuple[MetricState, list[Value]]:
    """The metric state of a traced step, and the plain numbers that it returns."""
    summed = [v for v in step.variables.values() if v.synchronization is tf.VariableSynchronization.ON_READ]
    weights = {id(tf_internals.tf_variable(weight)) for weight in keras_internals.weights(model)}
    candidates = keras_internals.distinct(
        [*keras_internals.metric_variables(model), *summed]
    )  # not all trackers are in model.metrics
    variables = [v for v in map(tf_internals.tf_variable, candidates) if id(v) not in weights]
    handles = set(map(step.handle, variables))

    def is_result(value: Value) -> bool:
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
    state = MetricState(model, variables, logs, lambda values: dict(zip(results, function(values), strict=True)))
    return state, list(plain.values())
