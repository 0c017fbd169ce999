"""Keeps a site's own settings while tasks change its model. Tasks may not loosen them, and the site gets them back."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras

from keras_fed import backends, keras_internals
from keras_fed.adaptation import layer_state, layers
from keras_fed.algorithms import Algorithm
from keras_fed.backends.common import optimizers
from keras_fed.backends.variables_contract import Tensor
from keras_fed.engines.http.protocol import tasks
from keras_fed.engines.http.protocol.wire import Declined
from keras_fed.plumbing import interrupts


class LentModel:
    """Remembers a model as its site gave it.

    Args:
        keeps_values: False if the site does not hold the model, so that nobody would see its weights restored.
    """

    def __init__(self, model: keras.Model, keeps_values: bool) -> None:
        self._model, self._optimizer, self._keeps_values = model, model.optimizer, keeps_values
        self._values: dict[int, tuple[Any, Tensor]] = {}  # each variable with a snapshot
        self._layers: dict[int, tuple[Any, bool]] = {}  # with whether each was trainable
        self._weights: dict[int, tuple[Any, bool]] = {}
        self._settings: dict[Any, dict[str, Any]] = {}  # by optimizer
        self._undo = contextlib.ExitStack()

    @contextlib.contextmanager
    def lending(self) -> Iterator[None]:
        """Gives the model back its optimizer and freezing when the block ends, and after an error also its weights."""
        try:
            with layers.undone_on_error(self._model):
                try:
                    yield
                except BaseException:
                    with interrupts.deferred():
                        self._restore_values()
                    raise
        finally:
            with interrupts.deferred():
                self._restore_settings()

    def note(self, variables: Sequence[Any] = ()) -> None:
        """Remembers what is new of the model and these variables. Call it before each task, as any may add weights."""
        weights = keras_internals.weights(self._model)
        for known, parts in (self._layers, keras_internals.layers(self._model)), (self._weights, weights):
            known |= {id(part): (part, part.trainable) for part in parts if id(part) not in known}
        for variable in map(keras_internals.storage, [*weights, *variables] if self._keeps_values else ()):
            if id(variable) not in self._values:  # a snapshot takes no memory until the variable is written
                self._values[id(variable)] = variable, backends.active().variables.snapshot(variable)
        for held in self._optimizer, *keras_internals.other_optimizers(self._model).values():
            for optimizer in optimizers.all_stepping(held, weights):
                if optimizer not in self._settings:
                    self._note_optimizer(optimizer, weights)

    def _note_optimizer(self, optimizer: Any, weights: Sequence[Any]) -> None:
        self._settings[optimizer] = tasks.settings_of(optimizer)
        self._undo.callback(vars(optimizer).update, self._settings[optimizer])
        self._undo.enter_context(keras_internals.rate_of(optimizer, optimizer))
        if keras_internals.is_variable(rate := keras_internals.rate_setting(optimizer)):
            variables = backends.active().variables
            self._undo.callback(variables.write, rate, variables.snapshot(rate))
        exempt = [
            weight for weight in weights if optimizer.weight_decay and not keras_internals.decays(optimizer, weight)
        ]
        self._undo.callback(keras_internals.reset_exemptions, optimizer, exempt)

    def check_not_loosened(self, algorithm: Algorithm | None) -> None:
        """Raises `Declined` unless the model, as a task has set it up, freezes and clips at least what the site did."""
        thawed = [
            layer for layer, was in self._layers.values() if layer.trainable > was and keras_internals.weights_of(layer)
        ]
        thawed += [weight for weight, was in self._weights.values() if weight.trainable > was]
        if thawed:
            raise Declined(
                f"the task would train {thawed[0].name!r}, which the site has frozen. Freeze it on the server too, or "
                "not at the site"
            )
        weights = keras_internals.weights(self._model)
        own, used = (optimizers.all_stepping(each, weights) for each in (self._optimizer, self._model.optimizer))
        is_plain = algorithm is not None and algorithm.plain_sgd
        for ours, theirs in zip(own, used, strict=True) if len(own) == len(used) else itertools.product(own, used):
            stepping = optimizers.plain_sgd_like(theirs) if is_plain else theirs
            if setting := _loosened(type(ours), self._settings[ours], stepping):
                fix = f"{type(algorithm).__name__} takes plain steps" if is_plain else "Give the server's the same"
                raise Declined(f"the task would loosen {setting} of the site's optimizer. {fix}")

    def _restore_values(self) -> None:
        for variable, value in self._values.values():
            backends.active().variables.write(variable, value)
        if self._values:
            backends.active().devices.mirror(keras_internals.weights(self._model))
            layer_state.refresh(self._model)
            keras_internals.forget_traces(self._model)

    def _restore_settings(self) -> None:
        for layer, trainable in self._layers.values():  # outer layers come first, since they set all inside them
            if layer.trainable != trainable:
                layer.trainable = trainable
        for weight, trainable in self._weights.values():
            keras_internals.set_trainable(weight, trainable)
        self._undo.close()
        if self._model.optimizer is not self._optimizer:
            tasks.compile_with(self._optimizer, self._model)


def _loosened(kind: type, own: Mapping[str, Any], used: Any) -> str | None:
    """Returns a setting of the site's optimizer that the optimizer in use loosens, or None if there is none."""
    for number, name in enumerate(tasks.CLIPS):
        if own.get(name) and not any(0 < (getattr(used, other) or 0) <= own[name] for other in tasks.CLIPS[number:]):
            return f"`{name}={own[name]}`"
    if kind.__module__.startswith(("keras.", "keras_fed.")):
        return None
    # A class of the site's own may clip or add noise. We cannot tell which value of a setting is the looser one.
    if type(used) is not kind:
        return f"the class {kind.__name__}"
    common = tasks.settings_of(keras.optimizers.SGD())
    return next((f"`{k}={v}`" for k, v in own.items() if k not in common and getattr(used, k) != v), None)
