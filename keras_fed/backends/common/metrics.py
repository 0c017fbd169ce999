"""Metrics as a vector of state that adds up over clients, and is finalized once."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.backends.common.flow.graph import FlowGraph
from keras_fed.backends.common.tracing import flat_logs
from keras_fed.core.rows import as_matrix
from keras_fed.errors import ModelError

_MAKE_LOGS = ("train_step", "test_step", "compute_metrics")
_COUNTS = ("count", "num_samples", "total_cm", "true_positives", "true_negatives", "false_positives", "false_negatives")


class MetricState:
    """The layout of a client's vector: what it added to each metric variable, then the sum of each plain number.

    Args:
        logs: For each name that the step returns: None for a metric's result, else the shape of the plain number.
        results: Gives the metrics' results by name, from the values of `variables`.

    Attributes:
        initial: The value that each of the `variables` starts from, as a tensor.
        plain_shapes: The shape of each plain number by its name, in the vector's order.
    """

    def __init__(
        self,
        model: keras.Model,
        variables: Sequence[Any],
        logs: Mapping[str, tuple[int, ...] | None],
        results: Callable[[list[Any]], Mapping[str, Any]],
    ) -> None:
        self._model, self.variables, self._logs, self._results = model, list(variables), logs, results
        for metric in self._custom():
            state = keras_internals.state_of(metric)
            if not state or not all(map(_can_be_summed, state)):
                raise _not_additive(metric)
        model.reset_metrics()
        tracked = {id(keras_internals.storage(v)) for v in keras_internals.metric_variables(model)}
        values = [np.array(backends.active().variables.read(v), np.float64) for v in self.variables]
        self._initial = [
            a if id(v) in tracked else np.zeros_like(a) for v, a in zip(self.variables, values, strict=True)
        ]
        self.initial = self._tensors(self._initial)
        self.plain_shapes = {name: shape for name, shape in logs.items() if shape is not None}
        shapes = [*(value.shape for value in self._initial), *self.plain_shapes.values()]
        self._cuts = np.cumsum([0, *map(math.prod, shapes)])
        self._shapes = shapes
        # An IoU that counts in int32 also sums in it. Only the ratios of its counts matter, so they can be scaled down.
        matrices = {id(m.total_cm) for m in keras_internals.metrics(model) if isinstance(m, keras.metrics.IoU)}
        self._ratios = [i for i, v in enumerate(self.variables) if id(v) in matrices and v.dtype == "int32"]

    def counts(self, weighted: bool) -> np.ndarray:
        """Marks the entries of the vector that can never be negative. With sample weights, only the loss's count is."""
        mask, mine = np.zeros(self.size, bool), {id(v): i for i, v in enumerate(self.variables)}
        for metric in keras_internals.metrics(self._model):
            if type(metric).__module__.split(".")[0] == "keras" and (metric.name == "loss" or not weighted):
                held = (keras_internals.storage(vars(metric)[name]) for name in _COUNTS if name in vars(metric))
                for i in (mine[id(variable)] for variable in held if id(variable) in mine):
                    mask[self._cuts[i] : self._cuts[i + 1]] = True
        return mask

    @property
    def names(self) -> list[str]:
        return list(self._logs)

    @property
    def size(self) -> int:
        return int(self._cuts[-1])

    def vector(self, start: Sequence[Any], sums: Sequence[Any]) -> Any:
        """Returns a client's vector from the variables as they are now, and from the sums of the plain numbers."""
        after = [backends.active().variables.read(variable)[None] for variable in self.variables]
        return self.vectors(after, start, [total[None] for total in sums])[0]

    def vectors(self, after: Sequence[Any], start: Sequence[Any], sums: Sequence[Any]) -> np.ndarray:
        """Returns several clients' vectors, from the variables' values `after` their steps, with a row per client."""
        added = [as_array(now).astype(np.float64) - as_array(then) for now, then in zip(after, start, strict=True)]
        pieces = [as_matrix(piece) for piece in (*added, *map(as_array, sums))]
        return np.concatenate(pieces, 1, dtype=np.float64) if pieces else np.zeros((1, 0))

    def rescaled(self, vectors: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """Scales each client's sums of plain numbers, where its steps saw more or fewer examples than it has."""
        first_plain = self._cuts[len(self.variables)]
        return np.concatenate([vectors[:, :first_plain], vectors[:, first_plain:] * factors[:, None]], axis=1)

    def finalize(self, vector: np.ndarray, examples: int) -> dict[str, Any]:
        """Returns the logs for a vector that is the sum over clients with this many examples in all."""
        pieces = iter(self._split(vector))
        state = [start + next(pieces) for start in self._initial]
        for i in self._ratios:
            state[i] = np.round(state[i] / max(1.0, np.ceil(state[i].sum() / 2**30)))
        results = self._results(self._tensors(state))
        logs = {
            n: np.array(results[n]) if shape is None else next(pieces) / examples for n, shape in self._logs.items()
        }
        return {name: float(value) if value.ndim == 0 else value for name, value in logs.items()}

    def check_adds_up(self, probe: Callable[[Sequence[Any]], np.ndarray]) -> None:
        """Refuses a custom metric whose state does not add up over clients.

        State adds up if a batch adds the same to it wherever it starts. `probe` runs one batch from a given start, and
        returns the vector.
        """
        custom = {
            id(keras_internals.storage(v)): metric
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
            starts = self._tensors([start + shift for start, shift in zip(self._initial, shifts, strict=True)])
            for v, shift, first, again in zip(self.variables, shifts, added, self._split(probe(starts)), strict=False):
                rounding = np.abs(shift) * (1e-5 if keras_internals.dtype_of(v).itemsize >= 4 else 2e-2)
                if id(v) in custom and (np.abs(first - again) > rounding + 1e-5 * np.abs(first)).any():
                    raise _not_additive(custom[id(v)])

    def _tensors(self, values: Sequence[np.ndarray]) -> list[Any]:
        """Returns a value for each variable as a tensor of that variable's type."""
        tensor, dtypes = backends.active().variables.tensor, map(keras_internals.dtype_of, self.variables)
        return [tensor(_as_type(np.asarray(value), dtype)) for value, dtype in zip(values, dtypes, strict=True)]

    def _split(self, vector: np.ndarray) -> list[np.ndarray]:
        return [vector[a:b].reshape(s) for a, b, s in zip(self._cuts, self._cuts[1:], self._shapes, strict=False)]

    def _custom(self) -> list[Any]:
        """Returns the metrics that update their state by code other than Keras's."""
        definers = (
            (metric, next(kind for kind in type(metric).__mro__ if "update_state" in vars(kind)))
            for metric in keras_internals.metrics(self._model)
        )
        return [metric for metric, kind in definers if kind.__module__.split(".")[0] != "keras"]


def of_model(
    model: keras.Model, logs: Mapping[str, tuple[int, ...] | None], graph: FlowGraph | None = None
) -> MetricState:
    """Returns the metric state of a step that updates the model's own metrics.

    Args:
        graph: The step, if it was traced. A step of the user's may rename the metrics' results, or compute with them.
    """
    variables = [keras_internals.storage(variable) for variable in keras_internals.metric_variables(model)]

    def results(state: list[Any]) -> dict[str, Any]:
        with _with_state(model, variables, state):
            found = flat_logs(model.get_metrics_result())
            if graph and any(keras_internals.overrides(model, name) for name in _MAKE_LOGS):
                names = [name for name, shape in logs.items() if shape is None and name in graph.outputs]
                values = dict(zip(map(id, variables), state, strict=True))
                given = {graph.final.get(at, at): values[id(v)] for at, v in graph.variables.items() if id(v) in values}
                found |= zip(names, graph.evaluate([graph.outputs[name] for name in names], given), strict=True)
            return {name: as_array(value) for name, value in found.items()}

    return MetricState(model, variables, logs, results)


@contextlib.contextmanager
def _with_state(model: keras.Model, variables: Sequence[Any], state: Sequence[Any]) -> Iterator[None]:
    """Gives the metrics' variables these values, but not for long: a saved model would hold what they tell of data."""
    if keras.backend.backend() != "tensorflow":
        with keras_internals.holding(variables, state):
            yield
        return
    try:
        for variable, value in zip(variables, state, strict=True):
            variable.assign(value)
        yield
    finally:
        model.reset_metrics()


def as_array(value: Any) -> np.ndarray:
    """Returns a copy of a number, an array, a tensor or a variable."""
    if keras_internals.is_variable(value):
        return np.array(backends.active().variables.read(value))
    return np.array(backends.active().variables.view(value) if keras.backend.backend() == "torch" else value)


def _as_type(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Casts a metric's state. A sum that outgrows the int32 in which JAX and PyTorch count becomes a float."""
    overflows = dtype.kind == "i" and keras.backend.backend() != "tensorflow" and (np.abs(value) >= 2**31).any()
    return value.astype(np.float32 if overflows else dtype)


def _not_additive(metric: Any) -> ModelError:
    return ModelError(
        f"The metric {metric.name!r} ({type(metric).__name__}) cannot be merged across clients: its state does not add "
        "up, as counts and sums do. Keep only sums in its variables and do the rest in result(), or compute it from "
        "the per-client metrics in a transform (context.clients)."
    )


def _can_be_summed(variable: Any) -> bool:
    try:
        shape = tuple(keras_internals.storage(variable).shape)
    except ValueError:  # not even its rank is fixed
        return False
    return None not in shape and keras_internals.dtype_of(variable).kind not in "bO"
