"""Runs clients as `model.fit` would: the model's own step on its own variables, one batch per call."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.adaptation import layer_state
from keras_fed.algorithms.algorithm import HOOKS, overrides
from keras_fed.backends.common import optimizers
from keras_fed.backends.common.optimizers import FreshOptimizer
from keras_fed.backends.common.plan import ModelPlan, Table
from keras_fed.backends.config import Config
from keras_fed.backends.contract import CompactTable, LoopResults, PackedPiece, Pieces, difference
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.tensorflow.loops import loss_scale
from keras_fed.backends.tensorflow.loops.gradient_transform import GradientTransform
from keras_fed.backends.tensorflow.tracing import held_optimizer, randomness, trace
from keras_fed.backends.tensorflow.tracing.metrics import MetricState
from keras_fed.core.task import Task
from keras_fed.core.update import Key
from keras_fed.data.batches.batching import PackedBatches
from keras_fed.data.batches.signature import Signature
from keras_fed.plumbing import interrupts

_KEPT_TRACES = 256  # of a step that must know every dimension of its batch


def runs_eagerly(model: keras.Model) -> bool:
    return bool(model.run_eagerly) or tf.config.functions_run_eagerly()


class PlainStep:
    """The model's step with fresh optimizers. Whatever it changes is put back after each client."""

    def __init__(self, model: keras.Model, signature: Signature, training: bool, config: Config) -> None:
        self._model, self._signature, self._training, self._config = model, signature, training, config
        self._examples = tf.Variable(0, trainable=False)  # in the current batch
        self.transform: GradientTransform | None = None
        self._eager = runs_eagerly(model)
        self._forget_traces()
        self._optimizers = self._fresh_optimizers()
        self._saved: dict[int, tuple[tf.Variable, tf.Tensor]] = {}

    def _forget_traces(self) -> None:
        self._traces: dict[Any, Any] = {}
        self._takes_any_length = True

    def use_algorithm(self, plan: ModelPlan) -> None:
        """The plan can be made only once the step has been tried out, which it is without the algorithm."""
        if given := {i: weight.variable for i, weight in enumerate(plan.weights) if weight.in_algorithm}:
            self.transform = GradientTransform(plan, given)
            self._forget_traces()

    @property
    def optimizer(self) -> Any:
        fresh = self._optimizers.get("optimizer")
        return fresh and fresh.optimizer

    def _fresh_optimizers(self) -> dict[str, FreshOptimizer]:
        """A custom step may use optimizers that it keeps in attributes of its own."""
        held = {name: value for name, value in vars(self._model).items() if keras_internals.is_optimizer(value)}
        pairs = [(weight, weight) for weight in keras_internals.weights(self._model)]
        fresh = {
            name: FreshOptimizer(value, pairs, self._config.algorithm.plain_sgd)
            for name, value in held.items()
            if self._training
        }
        if "optimizer" in fresh and (self._config.only_local or overrides(self._config.algorithm, *HOOKS)):
            self._intercept(fresh["optimizer"].optimizer)
        return fresh

    def _intercept(self, optimizer: Any) -> None:
        self._apply = functools.partial(keras_internals.apply_pairs, getattr(optimizer, keras_internals.APPLY))

        def step(*args: Any, **kwargs: Any) -> None:
            applied = keras_internals.applied_pairs(*args, **kwargs)
            pairs = [(g, v) for g, v in applied if g is not None and self._config.trains(self._model, v)]
            if self.transform is not None:
                self.transform.step(optimizer, self._apply, pairs, self._examples)
            elif pairs:
                self._apply(pairs)

        vars(optimizer)[keras_internals.APPLY] = step

    def _step(self, *parts: tf.Tensor) -> dict[str, Any]:
        with held_optimizer.state_of_copies(pair for fresh in self._optimizers.values() for pair in fresh.pairs):
            return trace.flat_logs(
                keras_internals.run_step(self._model, self._training, self._signature.assemble(parts))
            )

    @contextlib.contextmanager
    def client(self, round_index: int, seed: int, local: Sequence[tuple[Any, np.ndarray]] = ()) -> Iterator[None]:
        """`local` has the client's local weights."""
        # An eager step builds its optimizer and changes it in one go, so there is no fresh state to return to.
        if self._eager:
            self._optimizers = self._fresh_optimizers()
        self._round, self._seed = round_index, np.int64(seed >> 1)
        states = randomness.seed_states(self._model)
        try:
            self.save([*keras_internals.weights(self._model), *keras_internals.held_variables(self._model), *states])
            randomness.reseed(states, seed >> 1)
            self._set_rates()
            for variable, value in local:
                variable.assign(value)
            for fresh in self._optimizers.values():
                fresh.start(keras_internals.weights(self._model))
            draws = tf_internals.eager_seed(seed >> 33) if self._eager else contextlib.nullcontext()
            swapped = keras_internals.attributes(
                self._model, **{name: f.optimizer for name, f in self._optimizers.items()}
            )
            with swapped, draws, layer_state.local_moments(self._model, self._config.local):
                yield
        finally:
            with interrupts.deferred():
                for variable, value in self._saved.values():
                    variable.assign(value)
                self._saved.clear()
                self._model.reset_metrics()  # a saved model can hold their state, which tells of a client's data

    def _set_rates(self) -> None:
        for fresh in self._optimizers.values():
            fresh.set_rates(lambda original: optimizers.rate_in_round(original, self._round))

    def save(self, variables: Sequence[Any]) -> None:
        for variable in map(tf_internals.tf_variable, variables):
            if id(variable) not in self._saved:
                self._saved[id(variable)] = variable, tf.identity(variable)

    def saved(self, variable: Any) -> tf.Tensor:
        return self._saved[id(tf_internals.tf_variable(variable))][1]

    def __call__(self, batches: PackedBatches, number: int) -> dict[str, Any]:
        parts = batches.tensors(number)
        self._examples.assign(int(batches.sizes[number]))
        if self._eager:
            return self._step(*parts)
        variables, function = self._trace_for(parts)
        self.save(variables)
        return function(self._seed, np.int64(batches.first_step + number), *parts)

    def _trace_for(self, parts: Sequence[tf.Tensor]) -> tuple[Any, Any]:
        """One trace serves all batches of one size, unless the step must also know the length of their sequences."""
        if not self._traces:  # whatever the step builds, it builds for a real batch
            self._traced(self._specs(parts, None))
        if self._takes_any_length:
            try:
                with trace.users_code():
                    return self._traced(self._specs(parts, 1))
            except trace.Untraceable:
                self._takes_any_length = False
        return self._traced(self._specs(parts, None))

    def _specs(self, parts: Sequence[tf.Tensor], known: int | None) -> tuple[tf.TensorSpec, ...]:
        """With the first `known` dimensions of dense parts, or all. Other parts have another length in every batch."""
        specs = []
        for part, (name, spec) in zip(parts, self._signature.parts(), strict=True):
            column = self._signature.specs[name]
            first = part.shape[: known and known + column.shared] if column.kind == "dense" else ()
            specs.append(tf.TensorSpec([*first, *spec.shape[len(first) :]], spec.dtype))
        return tuple(specs)

    def _traced(self, specs: tuple[tf.TensorSpec, ...]) -> tuple[Any, Any]:
        if specs not in self._traces:
            # A function of its own, since one that has a more general trace would give that.
            traced = tf.function(self._step, autograph=keras_internals.AUTOGRAPH).get_concrete_function(*specs)
            if len(self._traces) >= _KEPT_TRACES:
                del self._traces[next(iter(self._traces))]
            self._traces[specs] = traced.variables, randomness.seeded(traced)
            self._set_rates()
        return self._traces[specs]

    def start_loss_scale(self, scale: tf.Tensor | None) -> tf.Tensor | None:
        """Starts a client from this loss scale, or from the usual one. Gives it, unless there is no dynamic scale."""
        if not keras_internals.is_loss_scaled(self.optimizer):
            return None
        if not keras_internals.is_built(self.optimizer) and keras_internals.scales_once_built(self.optimizer):
            self._optimizers["optimizer"].build(self._model.trainable_weights)
        if not loss_scale.is_dynamic(self.optimizer):
            return None
        self.save(keras_internals.optimizer_variables(self.optimizer))
        if scale is not None:
            loss_scale.start_from(self.optimizer, scale)
        return loss_scale.current(self.optimizer)

    def finish(self) -> None:
        if self.transform is not None:
            self.transform.last_step(self.optimizer, self._apply)
        for name, fresh in self._optimizers.items():
            averages = any(copy.use_ema for _, copy in fresh.pairs)  # which Keras applies only for `model.optimizer`
            accumulates = any(getattr(copy, "gradient_accumulation_steps", None) for _, copy in fresh.pairs)
            if name == "optimizer" if averages else accumulates:
                fresh.optimizer.finalize_variable_values(self._model.trainable_weights)

    def try_out(self, batches: PackedBatches) -> dict[str, tuple[int, ...] | None]:
        """Runs the first batch, and gives for each log None if it is a metric's result, else its shape."""
        if self._eager and not all(layer.built for layer in keras_internals.layers(self._model)):
            # Weights that a step makes could not be put back, so let a step make them that trains nothing.
            with contextlib.suppress(Exception):
                PlainStep(self._model, self._signature, False, self._config)(batches, 0)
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
    """The `Loop` that calls a `PlainStep` batch by batch."""

    threads = is_fast = False

    def __init__(
        self, plan: ModelPlan, metrics: MetricState, step: PlainStep, logs: Mapping[str, tuple[int, ...] | None]
    ) -> None:
        self._plan, self.metrics, self._step = plan, metrics, step
        self.columns = list(plan.signature.specs)
        self._plain = {name: shape for name, shape in logs.items() if shape is not None}
        step.use_algorithm(plan)

    def describe(self) -> str:
        return f"Clients run on the plain, dense path: {self._plan.why_plain}."

    def start_round(self, task: Task, batch_size: int, metric_start: Sequence[Any]) -> None:
        self._round, self._metric_start = task.round, metric_start
        down = self._plan.payloads_by("down")
        self._down = {key: tf.constant(task.payloads.get(key, spec.zeros())) for key, spec in down.items()}
        if self._step.transform is not None:
            self._step.transform.set_round(task.round)

    def run(
        self,
        batches: PackedBatches,
        tables: Mapping[Table, CompactTable],
        states: Mapping[Key, np.ndarray],
        replica: int,
    ) -> LoopResults:
        each = []
        for number in range(len(batches.group)):
            pieces = functools.partial(iter, [PackedPiece(batches.of_client(number), {})])
            own = {key: values[number : number + 1] for key, values in states.items()}
            each.append(self.run_pieces(batches.group[number].seed, pieces, own, replica))
        return LoopResults.join(each)

    def run_pieces(self, seed: int, pieces: Pieces, states: Mapping[Key, np.ndarray], replica: int) -> LoopResults:
        """Runs one client."""
        result, scale = None, None
        while result is None:
            result, scale = self._client(seed, pieces, {key: values[0] for key, values in states.items()}, scale)
        return result

    def _client(
        self, seed: int, pieces: Pieces, state: Mapping[Key, np.ndarray], scale: tf.Tensor | None
    ) -> tuple[LoopResults | None, tf.Tensor | None]:
        """One client's results. Or None, with the lower loss scale from which it is to be run again."""
        step, weights = self._step, self._plan.weights
        local = [(weights[key].variable, value) for key, value in state.items() if isinstance(key, int)]
        payloads = self._down | {key: tf.constant(value) for key, value in state.items() if not isinstance(key, int)}
        with step.client(self._round, seed, local):
            scale = step.start_loss_scale(scale)
            if step.transform is not None:
                at_start = step.transform.weights()
                step.transform.start(step.optimizer, payloads)
            for batches, _, continues, _ in pieces():
                for first, end in itertools.pairwise(batches.epoch_starts):
                    if first or not continues:
                        sums = self._start_epoch()
                    self._take_steps(batches, range(first, end), sums)
            step.finish()
            if scale is not None:
                again, scale = loss_scale.retry(step.optimizer, scale)
                if again:
                    return None, scale
            ended, payloads = step.transform.end(step.optimizer, at_start, payloads) if step.transform else ({}, {})
            changes = {i: np.array(change) for i, change in ended.items()}
            for i, weight in enumerate(weights):
                if weight.changes and i not in changes:
                    after = np.array(tf_internals.tf_variable(weight.variable).numpy())
                    before = state[i] if i in state else tf_internals.view(step.saved(weight.variable))
                    changes[i] = np.where(after == before, 0, difference(after, before))  # a mask may be -inf
            metrics = self.metrics.vector(self._metric_start, sums).numpy()
        changes = {i: changes[i][None] for i in sorted(changes)}
        return LoopResults(
            changes, metrics[None], {key: np.array(value)[None] for key, value in payloads.items()}
        ), None

    def _start_epoch(self) -> list[np.ndarray]:
        for variable, value in zip(self.metrics.variables, self._metric_start, strict=True):
            variable.assign(value)
        return [np.zeros(shape) for shape in self._plain.values()]

    def _take_steps(self, batches: PackedBatches, numbers: range, sums: list[np.ndarray]) -> None:
        for number in numbers:
            logs = self._step(batches, number)
            for total, name in zip(sums, self._plain, strict=True):
                total += np.asarray(logs[name], np.float64) * batches.sizes[number]
