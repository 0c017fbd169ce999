"""The step that the plain loop calls on TensorFlow: eager, or traced for each shape of batch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.algorithms.algorithm import HOOKS, overrides
from keras_fed.backends.common import optimizers
from keras_fed.backends.common.optimizers import FreshOptimizer
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.config import Config
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.tensorflow.batches import assemble, tensor_specs, tensors
from keras_fed.backends.tensorflow.loops import loss_scale
from keras_fed.backends.tensorflow.loops.gradient_transform import GradientTransform
from keras_fed.backends.tensorflow.tracing import held_optimizer, randomness, trace
from keras_fed.core.update import Key
from keras_fed.data.batches.packed_batches import PackedBatches
from keras_fed.data.batches.signature import Signature
from keras_fed.keras_internals.preprocessing import local_moments
from keras_fed.plumbing import interrupts

_KEPT_TRACES = 256  # for a step that must know every dimension of its batch


def runs_eagerly(model: keras.Model) -> bool:
    return bool(model.run_eagerly) or tf.config.functions_run_eagerly()


class PlainStep:
    """The `StepOnModel` of TensorFlow. Whatever a client's steps change is put back after that client."""

    def __init__(self, model: keras.Model, signature: Signature, training: bool, config: Config) -> None:
        self._model, self._signature, self._training, self._config = model, signature, training, config
        columns = [signature.specs[array.column] for array in signature.arrays()]
        self._parts = list(zip(columns, tensor_specs(signature), strict=True))
        self._examples = tf.Variable(0, trainable=False)  # in the current batch
        self._transform: GradientTransform | None = None
        self._eager = runs_eagerly(model)
        self._forget_traces()
        self._optimizers = self._fresh_optimizers()
        self._saved: dict[int, tuple[tf.Variable, tf.Tensor]] = {}
        self._at_start: dict[int, tf.Tensor] = {}  # the weights that the algorithm applies to
        self._payloads: Mapping[Key, tf.Tensor] = {}

    def _forget_traces(self) -> None:
        self._traces: dict[Any, Any] = {}
        self._takes_any_length = True

    def use_algorithm(self, plan: ModelPlan) -> None:
        """Binds the algorithm. That comes late, since the plan needs the result of `try_out`, which runs without it."""
        if given := {i: weight.variable for i, weight in enumerate(plan.weights) if weight.in_algorithm}:
            self._transform = GradientTransform(plan, given)
            self._forget_traces()

    @property
    def _optimizer(self) -> Any:
        fresh = self._optimizers.get("optimizer")
        return fresh and fresh.optimizer

    def _fresh_optimizers(self) -> dict[str, FreshOptimizer]:
        """Copies each optimizer in an attribute of the model, since a custom step may use others than `optimizer`."""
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
        """Makes the optimizer skip the weights that this task leaves alone, and send gradients to the algorithm."""
        self._apply = functools.partial(keras_internals.apply_pairs, getattr(optimizer, keras_internals.APPLY))

        def step(*args: Any, **kwargs: Any) -> None:
            applied = keras_internals.applied_pairs(*args, **kwargs)
            pairs = [(g, v) for g, v in applied if g is not None and self._config.trains(self._model, v)]
            if self._transform is not None:
                self._transform.step(optimizer, self._apply, pairs, self._examples)
            elif pairs:
                self._apply(pairs)

        vars(optimizer)[keras_internals.APPLY] = step

    def _step(self, *parts: tf.Tensor) -> dict[str, Any]:
        with held_optimizer.state_of_copies(pair for fresh in self._optimizers.values() for pair in fresh.pairs):
            return trace.flat_logs(
                keras_internals.run_step(self._model, self._training, assemble(self._signature, parts))
            )

    @contextlib.contextmanager
    def client(self, round_index: int, seed: int, local: Sequence[tuple[Any, np.ndarray]] = ()) -> Iterator[None]:
        """Lends the model to one client, with its `local` weights, and afterwards restores every variable."""
        # An eager step builds its optimizer and changes it in one go, so there is no fresh state to return to.
        if self._eager:
            self._optimizers = self._fresh_optimizers()
        self._round, self._seed = round_index, np.int64(seed >> 1)
        states = randomness.seed_states(self._model)
        try:
            self._save([*keras_internals.weights(self._model), *keras_internals.held_variables(self._model), *states])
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
            with swapped, draws, local_moments(self._model, self._config.local):
                yield
        finally:
            with interrupts.deferred():
                for variable, value in self._saved.values():
                    variable.assign(value)
                self._saved.clear()
                self._at_start, self._payloads = {}, {}
                self._model.reset_metrics()  # a saved model can hold their state, which reveals a client's data

    def _set_rates(self) -> None:
        for fresh in self._optimizers.values():
            fresh.set_rates(lambda original: optimizers.rate_in_round(original, self._round))

    def _save(self, variables: Sequence[Any]) -> None:
        """Remembers the values that `client` will restore. Only the first call for a variable counts."""
        for variable in map(tf_internals.tf_variable, variables):
            if id(variable) not in self._saved:
                self._saved[id(variable)] = variable, tf.identity(variable)

    def saved(self, variable: Any) -> np.ndarray:
        return tf_internals.view(self._saved[id(tf_internals.tf_variable(variable))][1])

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
                with trace.users_code():
                    return self._traced(self._specs(parts, 1))
            except trace.Untraceable:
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

    def start(self, payloads: Mapping[Key, tf.Tensor], scale: tf.Tensor | None) -> None:
        self._first_scale, self._payloads = self._start_loss_scale(scale), payloads
        if self._transform is not None:
            self._transform.set_round(self._round)
            self._at_start = self._transform.weights()
            self._transform.start(self._optimizer, payloads)

    def _start_loss_scale(self, scale: tf.Tensor | None) -> tf.Tensor | None:
        """Sets the loss scale unless `scale` is None. Returns the scale in force, or None if it is not dynamic."""
        if not keras_internals.is_loss_scaled(self._optimizer):
            return None
        if not keras_internals.is_built(self._optimizer) and keras_internals.scales_once_built(self._optimizer):
            self._optimizers["optimizer"].build(self._model.trainable_weights)
        if not loss_scale.is_dynamic(self._optimizer):
            return None
        self._save(keras_internals.optimizer_variables(self._optimizer))
        if scale is not None:
            loss_scale.start_from(self._optimizer, scale)
        return loss_scale.current(self._optimizer)

    def finish(self) -> tf.Tensor | None:
        if self._transform is not None:
            self._transform.last_step(self._optimizer, self._apply)
        for name, fresh in self._optimizers.items():
            averages = any(copy.use_ema for _, copy in fresh.pairs)  # which Keras applies only for `model.optimizer`
            accumulates = any(getattr(copy, "gradient_accumulation_steps", None) for _, copy in fresh.pairs)
            if name == "optimizer" if averages else accumulates:
                fresh.optimizer.finalize_variable_values(self._model.trainable_weights)
        if self._first_scale is None:
            return None
        again, scale = loss_scale.retry(self._optimizer, self._first_scale)
        return scale if again else None

    def algorithm_results(self) -> tuple[Mapping[int, Any], Mapping[Key, Any]]:
        return self._transform.end(self._optimizer, self._at_start, self._payloads) if self._transform else ({}, {})

    def try_out(self, batches: PackedBatches) -> dict[str, tuple[int, ...] | None]:
        """Runs the first batch. Returns for each log None if it is a metric's result, and otherwise its shape."""
        if self._eager and not all(layer.built for layer in keras_internals.layers(self._model)):
            # Weights that a training step creates could not be restored, so an evaluation step creates them first.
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
