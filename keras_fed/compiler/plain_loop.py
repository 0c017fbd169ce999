"""Runs clients as `model.fit` would: the model's own step on its own variables, one batch per call."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_fed import _backend
from keras_fed.compiler import optimizers, randomness, trace
from keras_fed.compiler.analysis import Plan
from keras_fed.compiler.config import Recipe
from keras_fed.compiler.gradient_transform import Descent
from keras_fed.compiler.loop import CompactTable, Results, difference
from keras_fed.compiler.metrics import MetricState
from keras_fed.compiler.optimizers import FreshOptimizer
from keras_fed.compiler.table_analysis import Table
from keras_fed.core import interrupts
from keras_fed.data.batching import PackedBatches
from keras_fed.data.signature import Signature


def runs_eagerly(model: keras.Model) -> bool:
    return bool(model.run_eagerly) or tf.config.functions_run_eagerly()


class PlainStep:
    """The model's step with fresh optimizers. Whatever it changes is put back after each client."""

    def __init__(self, model: keras.Model, signature: Signature, training: bool, recipe: Recipe) -> None:
        self._model, self._signature, self._training, self._recipe = model, signature, training, recipe
        self._examples = tf.Variable(0, trainable=False)  # in the current batch
        self._descent: Descent | None = None
        self._eager = runs_eagerly(model)
        self._function = tf.function(self._step, autograph=_backend.AUTOGRAPH, reduce_retracing=False)
        self._traces: dict[Any, Any] = {}
        self._optimizers = self._fresh_optimizers()
        self._saved: dict[int, tuple[tf.Variable, tf.Tensor]] = {}

    def _fresh_optimizers(self) -> dict[str, FreshOptimizer]:
        """A custom step may use optimizers that it keeps in attributes of its own."""
        held = {name: value for name, value in vars(self._model).items() if _backend.is_optimizer(value)}
        pairs = [(weight, weight) for weight in _backend.weights(self._model)]
        fresh = {
            name: FreshOptimizer(value, pairs, self._recipe.plain_sgd) for name, value in held.items() if self._training
        }
        if "optimizer" in fresh and not self._recipe.is_plain:
            self._put_descent_before(fresh["optimizer"].optimizer)
        return fresh

    def _put_descent_before(self, optimizer: Any) -> None:
        self._apply = functools.partial(_backend.apply_pairs, getattr(optimizer, _backend.APPLY))

        def step(*args: Any, **kwargs: Any) -> None:
            assert self._descent is not None
            pairs = [
                (g, v) for g, v in _backend.applied_pairs(*args, **kwargs) if g is not None and self._recipe.trains(v)
            ]
            self._descent.step(optimizer, self._apply, pairs, self._examples)

        vars(optimizer)[_backend.APPLY] = step

    def _step(self, *parts: tf.Tensor) -> dict[str, Any]:
        return trace.flat_logs(_backend.run_step(self._model, self._training, self._signature.assemble(parts)))

    @contextlib.contextmanager
    def client(self, round_index: int, seed: int, own: Sequence[tuple[Any, np.ndarray]] = ()) -> Iterator[None]:
        """`own` has the client's local weights."""
        # An eager step builds its optimizer and changes it in one go, so there is no fresh state to return to.
        if self._eager:
            self._optimizers = self._fresh_optimizers()
        self._round = round_index
        states = randomness.seed_states(self._model)
        try:
            self.save([*_backend.weights(self._model), *_backend.held_variables(self._model), *states])
            randomness.reseed(states, seed >> 1)
            self._set_rates()
            for variable, value in own:
                variable.assign(value)
            if self._optimizers and not self._recipe.is_plain:
                trained = [(weight, weight) for weight in self._model.trainable_weights if self._recipe.trains(weight)]
                self._descent = self._descent or Descent(self._recipe, trained)
                self._descent.start()
            with _backend.attributes(self._model, **{name: f.optimizer for name, f in self._optimizers.items()}):
                yield
        finally:
            with interrupts.deferred():
                for variable, value in self._saved.values():
                    variable.assign(value)
                self._saved.clear()

    def _set_rates(self) -> None:
        for fresh in self._optimizers.values():
            fresh.set_rates(lambda original: optimizers.rate_in_round(original, self._round))

    def save(self, variables: Sequence[Any]) -> None:
        for variable in map(_backend.tf_variable, variables):
            if id(variable) not in self._saved:
                self._saved[id(variable)] = variable, tf.identity(variable)

    def saved(self, variable: Any) -> tf.Tensor:
        return self._saved[id(_backend.tf_variable(variable))][1]

    def __call__(self, batches: PackedBatches, number: int) -> dict[str, Any]:
        parts = batches.tensors(number)
        self._examples.assign(int(batches.sizes[number]))
        if self._eager:
            return self._step(*parts)
        # Sparse and ragged parts have another length in every batch; dense ones get a trace per shape, as in Keras.
        kinds = self._signature.specs
        specs = tuple(
            tf.TensorSpec.from_tensor(part) if kinds[name].kind == "dense" else spec
            for part, (name, spec) in zip(parts, self._signature.parts(), strict=True)
        )
        if specs not in self._traces:
            self._traces[specs] = self._function.get_concrete_function(*specs)
            self._set_rates()
        self.save(self._traces[specs].variables)
        return self._traces[specs](*parts)

    def finish(self) -> None:
        if self._descent is not None:
            self._descent.finish(self._apply)
        fresh = self._optimizers.get("optimizer")
        if fresh is not None and any(copy.use_ema for _, copy in fresh.pairs):
            fresh.optimizer.finalize_variable_values(self._model.trainable_weights)

    def try_out(self, batches: PackedBatches) -> dict[str, tuple[int, ...] | None]:
        """Runs the first batch, and gives for each log None if it is a metric's result, else its shape."""
        if self._eager and not all(layer.built for layer in _backend.layers(self._model)):
            # Weights that a step makes could not be put back, so let a step make them that trains nothing.
            with contextlib.suppress(Exception):
                PlainStep(self._model, self._signature, False, self._recipe)(batches, 0)
        with self.client(0, 0):
            self._model.reset_metrics()
            logs = self(batches, 0)
            results = trace.flat_logs(self._model.get_metrics_result())
        return {
            name: None if name in results and np.array_equal(value, results[name], equal_nan=True) else np.shape(value)
            for name, value in logs.items()
            if not isinstance(value, str)
        }


class PlainLoop:
    threads = False

    def __init__(self, plan: Plan, step: PlainStep, logs: Mapping[str, tuple[int, ...] | None]) -> None:
        self._plan, self._step = plan, step
        self.columns = list(plan.signature.specs)
        self._plain = {name: shape for name, shape in logs.items() if shape is not None}
        variables = [_backend.tf_variable(variable) for variable in _backend.metric_variables(plan.model)]
        self.metrics = MetricState(plan.model, variables, logs, self._results)

    def describe(self) -> str:
        return f"Clients run on the plain, dense path: {self._plan.why_plain}."

    def _results(self, state: Sequence[tf.Tensor]) -> dict[str, Any]:
        for variable, value in zip(self.metrics.variables, state, strict=True):
            variable.assign(value)
        return trace.flat_logs(self._plan.model.get_metrics_result())

    def start_round(self, round_index: int, batch_size: int, metric_start: Sequence[Any]) -> None:
        self._round, self._metric_start = round_index, metric_start

    def run(
        self, batches: PackedBatches, tables: Mapping[Table, CompactTable], own: Mapping[int, np.ndarray], replica: int
    ) -> Results:
        changed = {i: weight.variable for i, weight in enumerate(self._plan.weights) if weight.changes}
        changes: dict[int, list[np.ndarray]] = {i: [] for i in changed}
        states = []
        bounds = iter(zip(batches.epoch_starts, batches.epoch_starts[1:], strict=False))
        for number, client_batches in enumerate(batches.group):
            local = [(self._plan.weights[i].variable, values[number]) for i, values in own.items()]
            with self._step.client(self._round, client_batches.seed, local):
                for _ in client_batches.epochs:
                    sums = self._epoch(batches, range(*next(bounds)))
                self._step.finish()
                states.append(self.metrics.vector(self._metric_start, sums).numpy())
                for i, variable in changed.items():
                    after = np.array(_backend.tf_variable(variable).numpy())
                    before = own[i][number] if i in own else _backend.view(self._step.saved(variable))
                    changes[i].append(np.where(after == before, 0, difference(after, before)))  # a mask may be -inf
        return Results({i: np.stack(arrays) for i, arrays in changes.items()}, np.stack(states))

    def _epoch(self, batches: PackedBatches, numbers: range) -> list[np.ndarray]:
        for variable, value in zip(self.metrics.variables, self._metric_start, strict=True):
            variable.assign(value)
        sums = [np.zeros(shape) for shape in self._plain.values()]
        for number in numbers:
            logs = self._step(batches, number)
            for total, name in zip(sums, self._plain, strict=True):
                total += np.asarray(logs[name], np.float64) * batches.sizes[number]
        return sums
