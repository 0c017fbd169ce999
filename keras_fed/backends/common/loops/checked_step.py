"""The part of the plain loop's step that JAX and PyTorch share, neither of which guards a step as TensorFlow does."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed import keras_internals
from keras_fed.backends.common import batches as batch_forms
from keras_fed.backends.common import diagnostics
from keras_fed.backends.common.loops import randomness
from keras_fed.backends.common.loops.plain_step import PlainStep
from keras_fed.backends.common.optimizers import FreshOptimizer, rates_of_copies
from keras_fed.backends.common.plan import owner
from keras_fed.data.batches.packed_batches import PackedBatches
from keras_fed.errors import DataError


class CheckedStep(PlainStep):
    """A `PlainStep` on a built model, which refuses numbers that would wrap around and ids that are out of range."""

    _wrong: Callable[[Any], DataError] | None = None  # gives the error for a client

    @abc.abstractmethod
    def _run(self, arrays: Sequence[np.ndarray]) -> Mapping[str, Any]:
        """Takes a step on the arrays of one batch, and returns its flat logs."""

    def __call__(self, batches: PackedBatches, number: int) -> Mapping[str, Any]:
        if number == 0:
            batch_forms.check_range(batches, self._signature, self._signature.specs)
        self._examples = int(batches.sizes[number])
        try:
            return self._run(batches.arrays(number))
        finally:
            wrong, self._wrong = self._wrong, None
            if wrong is not None:
                raise wrong(batches.group[0].client) from None

    def _note_ids(self, table: Any, rows: int, ids: np.ndarray) -> bool:
        """Takes note of the first id that `keras.ops.take` has no row for. Returns whether there is one."""
        wrong = ids[(ids < -rows) | (ids >= rows)]
        if wrong.size and self._wrong is None:
            self._wrong = functools.partial(self._out_of_range, table, int(wrong[0]), rows)
        return bool(wrong.size)

    def _note_labels(self, classes: int, labels: np.ndarray) -> None:
        """Takes note of the first label that is no class."""
        wrong = labels[(labels < 0) | (labels >= classes)]
        if wrong.size and self._wrong is None:
            self._wrong = functools.partial(diagnostics.label_out_of_range, value=int(wrong[0]), classes=classes)

    def _out_of_range(self, table: Any, value: int, rows: int, client: Any) -> DataError:
        holder = f"layer {owner(self._model, table)!r}" if table is not None else "the tensor that it is looked up in"
        return diagnostics.id_out_of_range(client, "the model", value, holder, rows)

    @contextlib.contextmanager
    def _as_client_optimizers(self) -> Iterator[None]:
        """Shows the client's step count and rate to a layer or loss that holds the user's optimizer, for one step."""
        pairs = self._optimizer_pairs()
        shown = [both for original, copy in pairs for both in keras_internals.count_and_rate(original, copy)]
        shown = [both for both in shown if id(both[0]) not in self._weight_ids]  # a model may list them as its own
        values = [keras_internals.raw_value(client) for _, client in shown]
        with keras_internals.holding([held for held, _ in shown], values), rates_of_copies(pairs):
            yield

    def _fresh_optimizers(self) -> dict[str, FreshOptimizer]:
        """Builds the copies too, as `model.fit` builds `model.optimizer`, and as the user has built any other."""
        fresh = super()._fresh_optimizers()
        has_own_step = keras_internals.overrides(self._model, "train_step")
        for name, each in fresh.items():
            if variables := keras_internals.built_for(vars(self._model)[name]) if has_own_step else []:
                each.build([self._target(variable) for variable in variables])
            elif name == "optimizer":
                each.build(self._trained())
        return fresh

    def _keeps_optimizers(self) -> bool:
        """Only Keras's own optimizers are known to keep all their state in variables."""
        return all(type(copy).__module__.startswith("keras.") for _, copy in self._optimizer_pairs())

    def _list_variables(self) -> None:
        super()._list_variables()
        self._weight_ids = set(map(id, self._weights))
        self._generator = keras.random.SeedGenerator(0)  # stands for Keras's global one
        self._seed_states.append(self._generator.state)
        held = [item for layer in keras_internals.layers(self._model) for item in keras_internals.held_by(layer)]
        # A model's own `metrics` may leave out a tracker, and its step may use an optimizer that has no copy.
        reset = set(map(id, keras_internals.metric_variables(self._model)))
        trackers = [item for item in held if isinstance(item, keras.metrics.Metric)]
        self._variables += [v for tracker in trackers for v in tracker.variables if id(v) not in reset]
        has_own_step = self._training and keras_internals.overrides(self._model, "train_step")
        self._held_optimizers = [item for item in held if has_own_step and keras_internals.is_optimizer(item)]

    @contextlib.contextmanager
    def _lent(self, seed: int) -> Iterator[None]:
        def build(optimizer: Any, stock: Any, *args: Any, **kwargs: Any) -> None:
            stock(*args, **kwargs)
            self._save(optimizer.variables)

        randomness.reseed(self._seed_states, seed >> 1)
        with contextlib.ExitStack() as scopes:
            scopes.enter_context(keras_internals.as_global_generator(self._generator))
            for held in [fresh.optimizer for fresh in self._optimizers.values()] + self._held_optimizers:
                self._save(held.variables)
                if not held.built:
                    saving = functools.partial(build, held, held.build)
                    scopes.enter_context(keras_internals.attributes(held, build=saving))
            yield
