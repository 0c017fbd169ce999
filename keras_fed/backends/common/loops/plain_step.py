"""Lends a model to one client after another, with fresh optimizers, so that its own step can run on it."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.algorithms.algorithm import HOOKS, overrides
from keras_fed.backends.common import optimizers
from keras_fed.backends.common.loops import loss_scale, randomness
from keras_fed.backends.common.loops.gradient_transform import GradientTransform, Pairs
from keras_fed.backends.common.metrics import as_array
from keras_fed.backends.common.optimizers import FreshOptimizer
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.common.tracing import flat_logs
from keras_fed.backends.config import Config
from keras_fed.core.update import Key
from keras_fed.data.batches.packed_batches import PackedBatches
from keras_fed.data.batches.signature import Signature
from keras_fed.keras_internals.preprocessing import local_moments
from keras_fed.plumbing import interrupts


class PlainStep(abc.ABC):
    """The model's step on the model's own variables. Whatever a client's steps change is put back after that client.

    Args:
        stand_ins: By position, variables that the optimizer and the algorithm get in place of the model's weights.
            Those weights are then left alone.
    """

    transform_type = GradientTransform

    def __init__(
        self,
        model: keras.Model,
        signature: Signature,
        training: bool,
        config: Config,
        stand_ins: Mapping[int, Any] | None = None,
    ) -> None:
        self._model, self._signature, self._training, self._config = model, signature, training, config
        self._eager = backends.active().compiler.runs_eagerly(model)
        self._weights = keras_internals.weights(model)
        self._stand_ins = {id(self._weights[i]): variable for i, variable in (stand_ins or {}).items()}
        self._examples: Any = 0  # in the current batch
        self._transform: GradientTransform | None = None
        self._saved: dict[int, tuple[Any, Any]] = {}
        self._at_start: dict[int, Any] = {}  # the weights whose changes the algorithm's `end` gets
        self._payloads: Mapping[Key, Any] = {}
        self._optimizers = self._fresh_optimizers()
        self._list_variables()

    @abc.abstractmethod
    def __call__(self, batches: PackedBatches, number: int) -> Mapping[str, Any]:
        """Takes a step on one batch, and returns its logs."""

    @abc.abstractmethod
    def _keep(self, variable: Any) -> Any:
        """Returns a tensor with the variable's value, which the client's steps will leave as it is."""

    def _put_back(self, variable: Any, kept: Any) -> None:
        variable.assign(kept)

    @abc.abstractmethod
    def _lent(self, seed: int) -> contextlib.AbstractContextManager[Any]:
        """Returns the scope of a client's steps, in which every draw follows from the client's seed."""

    def use_algorithm(self, plan: ModelPlan) -> None:
        """Binds the algorithm. That comes late, since the plan needs the result of `try_out`, which runs without it."""
        self._list_variables()
        if given := {i: self._target(w.variable) for i, w in enumerate(plan.weights) if w.in_algorithm}:
            self._transform = self.transform_type(plan, given)

    def _list_variables(self) -> None:
        """Lists what a step may change. Until the first step has run, the model may gain variables."""
        self._weights, self._seed_states = keras_internals.weights(self._model), randomness.seed_states(self._model)
        held = [*self._weights, *keras_internals.held_variables(self._model), *self._seed_states]
        self._variables = [v for v in keras_internals.distinct(held) if id(v) not in self._stand_ins]

    def _target(self, weight: Any) -> Any:
        return self._stand_ins.get(id(weight), weight)

    @property
    def _optimizer(self) -> Any:
        fresh = self._optimizers.get("optimizer")
        return fresh and fresh.optimizer

    def _fresh_optimizers(self) -> dict[str, FreshOptimizer]:
        """Copies each optimizer in an attribute of the model, since a custom step may use others than `optimizer`."""
        held = {name: value for name, value in vars(self._model).items() if keras_internals.is_optimizer(value)}
        pairs = [(self._target(weight), weight) for weight in keras_internals.weights(self._model)]
        fresh = {
            name: FreshOptimizer(value, pairs, self._config.algorithm.plain_sgd)
            for name, value in held.items()
            if self._training
        }
        has_method = self._config.only_local or overrides(self._config.algorithm, *HOOKS)
        if "optimizer" in fresh and (has_method or self._stand_ins):
            self._apply = self._intercept(fresh["optimizer"].optimizer)
        return fresh

    def _keeps_optimizers(self) -> bool:
        """Whether the next client can have the same optimizers, since all their state is saved and put back."""
        return not self._eager  # an eager step builds its optimizer and changes it in one go

    def _intercept(self, optimizer: Any) -> Callable[[Pairs], None]:
        """Sends what the step gives the optimizer to `_on_gradients`. Returns the function that takes a real step."""
        apply = functools.partial(keras_internals.apply_pairs, getattr(optimizer, keras_internals.APPLY))

        def step(*args: Any, **kwargs: Any) -> None:
            self._on_gradients(keras_internals.pairs_given_to(optimizer, *args, **kwargs))

        vars(optimizer)[keras_internals.APPLY] = step
        return apply

    def _on_gradients(self, given: Pairs) -> None:
        """Skips the weights that this task leaves alone, and sends the other gradients through the algorithm."""
        pairs = [(g, self._target(v)) for g, v in given if g is not None and self._config.trains(self._model, v)]
        if self._transform is not None:
            self._transform.step(self._optimizer, self._apply, pairs, self._examples)
        elif pairs:
            self._apply(pairs)

    def _optimizer_pairs(self) -> list[tuple[Any, Any]]:
        """Returns each of the user's optimizers that takes steps, with the client's copy of it."""
        return [pair for fresh in self._optimizers.values() for pair in fresh.pairs]

    @contextlib.contextmanager
    def client(self, round_index: int, seed: int, local: Sequence[tuple[Any, np.ndarray]] = ()) -> Iterator[None]:
        """Lends the model to one client, with its `local` weights, and afterwards restores every variable."""
        if not self._keeps_optimizers():
            self._optimizers = self._fresh_optimizers()
        self._round = round_index
        try:
            self._save(self._variables)
            self._set_rates()
            for variable, value in local:
                variable.assign(value)
            copies = {name: fresh.optimizer for name, fresh in self._optimizers.items()}
            with self._lent(seed), keras_internals.attributes(self._model, **copies):
                for fresh in self._optimizers.values():
                    fresh.start([self._target(weight) for weight in self._weights])
                with local_moments(self._model, self._config.local):
                    yield
        finally:
            with interrupts.deferred():
                for variable, kept in self._saved.values():
                    self._put_back(variable, kept)
                self._saved.clear()
                self._at_start, self._payloads = {}, {}
                self._model.reset_metrics()  # a saved model can hold their state, which reveals a client's data

    def _set_rates(self) -> None:
        for fresh in self._optimizers.values():
            fresh.set_rates(lambda original: optimizers.rate_in_round(original, self._round))

    def _save(self, variables: Sequence[Any]) -> None:
        """Remembers the values that `client` will restore. Only the first call for a variable counts."""
        for variable in map(keras_internals.storage, variables):
            if id(variable) not in self._saved:
                self._saved[id(variable)] = variable, self._keep(variable)

    def saved(self, variable: Any) -> np.ndarray:
        """Returns the value that a variable had before this client."""
        return backends.active().variables.view(self._saved[id(keras_internals.storage(variable))][1])

    def start(self, payloads: Mapping[Key, Any], scale: Any) -> None:
        """Starts the algorithm. `scale` is None, or the loss scale that `finish` returned when the client last ran."""
        self._first_scale, self._payloads = self._start_loss_scale(scale), payloads
        if self._transform is not None:
            self._transform.set_round(self._round)
            self._at_start = self._transform.ending_weights()
            self._transform.start(self._optimizer, payloads)

    def _start_loss_scale(self, scale: Any) -> Any:
        """Sets the loss scale unless `scale` is None. Returns the scale in force, or None if it is not dynamic."""
        if not keras_internals.is_loss_scaled(self._optimizer):
            return None
        if not keras_internals.is_built(self._optimizer) and keras_internals.scales_once_built(self._optimizer):
            self._optimizers["optimizer"].build(self._trained())
        if not loss_scale.is_dynamic(self._optimizer):
            return None
        self._save(keras_internals.optimizer_variables(self._optimizer))
        if scale is not None:
            loss_scale.start_from(self._optimizer, scale)
        return loss_scale.current(self._optimizer)

    def _trained(self) -> list[Any]:
        return [self._target(weight) for weight in self._model.trainable_weights]

    def finish(self) -> Any:
        """Ends the client's training. Returns None, or a lower loss scale from which the client must run again."""
        if self._transform is not None:
            self._transform.last_step(self._optimizer, self._apply)
        for name, fresh in self._optimizers.items():
            averages = any(copy.use_ema for _, copy in fresh.pairs)  # which Keras applies only for `model.optimizer`
            accumulates = any(getattr(copy, "gradient_accumulation_steps", None) for _, copy in fresh.pairs)
            if name == "optimizer" if averages else accumulates:
                fresh.optimizer.finalize_variable_values(self._trained())
        if self._first_scale is None:
            return None
        again, scale = loss_scale.retry(self._optimizer, self._first_scale)
        return scale if again else None

    def algorithm_results(self) -> tuple[Mapping[int, Any], Mapping[Key, Any]]:
        """Returns the changes that the algorithm's `end` has made, and the payloads that go up or stay."""
        return self._transform.end(self._optimizer, self._at_start, self._payloads) if self._transform else ({}, {})

    def try_out(self, batches: PackedBatches) -> dict[str, tuple[int, ...] | None]:
        """Runs the first batch. Returns for each log None if it is a metric's result, and otherwise its shape."""
        self._list_variables()
        with self.client(0, 0):
            self._model.reset_metrics()
            logs = {name: as_array(value) for name, value in self(batches, 0).items() if not isinstance(value, str)}
            results = {name: as_array(value) for name, value in flat_logs(self._model.get_metrics_result()).items()}
        return {
            name: None if name in results and _same(value, results[name]) else value.shape
            for name, value in logs.items()
        }


def _same(log: np.ndarray, result: np.ndarray) -> bool:
    """Returns whether a log is a metric's result. XLA may round the step's differently."""
    return log.shape == result.shape and np.allclose(log, result, 1e-5, 0, equal_nan=True)
