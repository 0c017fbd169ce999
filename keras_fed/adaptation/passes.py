"""`fed.adapt`: fits the model's unadapted preprocessing layers, each after those that feed it."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, Protocol

import keras

from keras_fed import backends, keras_internals
from keras_fed.adaptation import layers, request
from keras_fed.adaptation.request import Statistics, StatisticsRequest
from keras_fed.backends.probes_contract import LayerInputs
from keras_fed.data.batches.signature import Signature
from keras_fed.errors import ArgumentError, DataError, ModelError, SettingWarning, gist
from keras_fed.keras_internals import preprocessing

_ALONE = "Adapt it by itself, with kf.adapt(layer, clients, column=...)."


class PassRunner(Protocol):
    """The clients that layers are adapted to, wherever they run."""

    def signature(self) -> Signature:
        """Returns the form of a batch of the first client that has examples."""

    def statistics(self, request: StatisticsRequest, weights: Sequence[Any]) -> Statistics:
        """Returns all clients' statistics, merged. `weights` are the variables that the layers' inputs depend on."""

    def note_adapted(self, adapted: Sequence[Any], signature: Signature) -> None:
        """Is told which layers have just been adapted, so that it can keep their columns in order."""


def has_work(model: keras.Model, is_private: bool) -> bool:
    """Returns whether a layer is unadapted, or is unbuilt and so may still make one. A private run may adapt none."""
    pending = _pending(model)
    if pending and is_private:
        raise _not_private()
    return bool(pending) or not all(getattr(layer, "built", True) for layer in keras_internals.layers(model))


def _pending(model: Any) -> list[Any]:
    return [layer for layer in layers.adaptable(model) if not preprocessing.is_adapted(layer)]


def _not_private() -> ArgumentError:
    return ArgumentError(
        "With `privacy`, fed.adapt would void the guarantee: vocabularies, moments and bin boundaries have no noise, "
        "and they become part of the model. Adapt the layers on public data, or use Hashing and fixed scales. If you "
        "accept that epsilon does not cover them, call kf.adapt(layer, clients) before from_keras."
    )


class Adaptation:
    """One call of `fed.adapt`. Each stage makes a pass over the clients for the layers whose input is known by then."""

    def __init__(self, model: keras.Model, population: PassRunner, min_clients: int, is_private: bool) -> None:
        self._model, self._population, self._min_clients, self._is_private = model, population, min_clients, is_private
        self._done: list[tuple[Any, int]] = []  # each layer that has been adapted, and on how many of its calls

    def run(self) -> Signature:
        """Adapts the layers, and returns the form of the clients' batches."""
        model, signature = self._model, self._population.signature()
        while True:
            layers.complete_spaces(model, [])
            traced = backends.active().probes.trace_layers(model, signature)
            layers.refuse_on_jax(keras_internals.layers(model), traced)
            self._check(traced)
            if not (ready := self._ready(traced)):
                break
            self._stage(traced, ready)
        if pending := _pending(model):
            self._report(pending, traced)
        return signature

    def _ready(self, traced: LayerInputs) -> list[Any]:
        """Returns the layers for the next stage: those whose input depends on no unadapted layer."""
        pending = _pending(self._model)
        if pending and self._is_private:
            raise _not_private()
        for layer in pending:
            if layer in traced.hidden:
                raise ModelError(
                    f"{layers.described(layer)} is called inside a branch, a loop or a tf.function, where fed.adapt "
                    f"cannot see its input. {_ALONE}"
                )
        called = [layer for layer in pending if traced.calls_of([layer])]
        if inverted := [
            layer
            for layer in called
            if isinstance(layer, preprocessing.LOOKUPS) and preprocessing.lookup_of(layer).invert
        ]:
            raise layers.unadapted_error(inverted)
        ready = [layer for layer in called if not traced.is_fed_by(layer, pending)]
        # Layers that block the trace go first, since the part of the model behind them may call the others again.
        return [layer for layer in ready if layer in traced.blocking] or ready

    def _stage(self, traced: LayerInputs, ready: Sequence[Any]) -> None:
        adaptable = layers.adaptable(self._model)

        def gather(asked: StatisticsRequest) -> Statistics:
            variables = traced.weights(traced.calls_of([adaptable[i] for i in asked.positions]))
            return self._population.statistics(asked, variables)

        request.fit(adaptable, sorted(map(adaptable.index, ready)), gather, self._min_clients)
        self._population.note_adapted(ready, traced.signature)
        self._done += [(layer, len(traced.calls_of([layer]))) for layer in ready]

    def _check(self, traced: LayerInputs) -> None:
        """Raises if the trace shows a further call of an adapted layer, or an `Embedding` too small for its ids."""
        for layer, calls in self._done:
            if len(traced.calls_of([layer])) > calls:
                raise ModelError(
                    f"{layers.described(layer)} is called again in a part of the model that cannot be built without "
                    f"it, so fed.adapt cannot see all of its input. {_ALONE}"
                )
            count = layers.id_count(layer)
            for embedding in traced.embeddings_of(layer):
                if count is not None and count > embedding.input_dim:
                    limit = (
                        f"max_tokens={embedding.input_dim}"
                        if isinstance(layer, preprocessing.LOOKUPS)
                        else "fewer bins"
                    )
                    raise ModelError(
                        f"{layers.described(layer)} would give {count:,} ids, but the Embedding {embedding.name!r} has "
                        f"{embedding.input_dim:,} rows. Raise its input_dim to {count}, or give the layer {limit}. To "
                        "size the table from the data, call kf.adapt(layer, clients, column=...) before you build it."
                    )

    def _report(self, pending: Sequence[Any], traced: LayerInputs) -> None:
        """Raises or warns, with the reason why these layers could not be adapted."""
        names = ", ".join(map(layers.described, pending))
        if traced.error is not None:
            raise DataError(
                f"Client {traced.signature.source!r}: the model cannot be traced as far as {names}, where "
                f"{traced.signature}. {gist(traced.error)}. Check the data against the model, or adapt each layer by "
                "itself, with kf.adapt(layer, clients, column=...)."
            ) from traced.error
        if traced.calls_of(pending):
            raise ModelError(
                f"The input of {names} depends on its own output, so it has nothing to start from. {_ALONE}"
            )
        warnings.warn(
            f"fed.adapt left out {names}, which the model does not call for inference. {_ALONE}",
            SettingWarning,
            stacklevel=5,
        )
