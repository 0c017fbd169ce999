"""`fed.adapt`: fits the model's unadapted preprocessing layers, each after those that feed it."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.adaptation import layers, readiness, request
from keras_fed.adaptation.request import Statistics, StatisticsRequest
from keras_fed.backends.common import diagnostics
from keras_fed.backends.tensorflow.probes import layer_inputs
from keras_fed.backends.tensorflow.probes.layer_inputs import LayerInputs
from keras_fed.client.results import Failure
from keras_fed.core.task import Batching
from keras_fed.data.batches.signature import Signature
from keras_fed.data.clients import Clients
from keras_fed.engines.contract import AdaptPass, AdaptResult, Job
from keras_fed.errors import ArgumentError, DataError, ModelError, RoundError, SettingWarning, gist
from keras_fed.keras_internals import preprocessing as backend
from keras_fed.plumbing import checks
from keras_fed.server import reports
from keras_fed.server.server import Server

_BATCH_SIZE = 1024
_ALONE = "Adapt it by itself, with kf.adapt(layer, clients, column=...)."


def adapt(server: Server, clients: Clients, min_clients: int | None) -> None:
    """If this raises, no layer has learnt anything."""
    model = server.model
    if min_clients is None:  # every site gets the vocabulary, so a token of one site alone would leak to the others
        min_clients = 2 if clients._is_elsewhere else 1
    min_clients = checks.whole_number("min_clients", min_clients)
    if not _pending(model) and all(getattr(layer, "built", True) for layer in keras_internals.layers(model)):
        return
    if server.config.privacy is not None and _pending(model):
        raise _not_private()
    try:
        with backends.active().devices.apart(model), layers.undone_on_error(model):
            _Adaptation(server, clients, min_clients).run()
    finally:
        server.weights.release()
        server.weights.version += 1
        keras_internals.forget_traces(model)
        server.start_call()


def _pending(model: Any) -> list[Any]:
    return [layer for layer in layers.adaptable(model) if not layers.is_adapted(layer)]


def _not_private() -> ArgumentError:
    return ArgumentError(
        "With `privacy`, fed.adapt would void the guarantee: vocabularies, moments and bin boundaries have no noise, "
        "and they become part of the model. Adapt the layers on public data, or use Hashing and fixed scales. If you "
        "accept that epsilon does not cover them, call kf.adapt(layer, clients) before from_keras."
    )


class _Adaptation:
    """One call of `fed.adapt`. Each stage makes a pass over the clients for the layers whose input is known by then."""

    def __init__(self, server: Server, clients: Clients, min_clients: int) -> None:
        self._server, self._model, self._clients, self._min_clients = server, server.model, clients, min_clients
        self._done: list[tuple[Any, int]] = []  # each layer that has been adapted, and on how many of its calls

    def run(self) -> None:
        model, signature = self._model, self._form()
        while True:
            layers.complete_spaces(model, [])
            traced = layer_inputs.trace(model, signature)
            self._check(traced)
            if not (ready := self._ready(traced)):
                break
            self._stage(traced, ready)
        if pending := _pending(model):
            self._report(pending, traced)
        if self._server.cache.adapter.declared is None:  # so that it can be saved and exported
            diagnostics.accepts(model, signature)
            self._server.signature = self._server.signature or signature

    def _form(self) -> Signature:
        signature = self._gather(AdaptPass(StatisticsRequest())).signature
        assert signature is not None
        return signature

    def _ready(self, traced: LayerInputs) -> list[Any]:
        pending = _pending(self._model)
        if pending and self._server.config.privacy is not None:
            raise _not_private()
        for layer in pending:
            if layer in traced.hidden:
                raise ModelError(
                    f"{layers.described(layer)} is called inside a branch, a loop or a tf.function, where fed.adapt "
                    f"cannot see its input. {_ALONE}"
                )
        called = [layer for layer in pending if traced.of([layer])]
        if inverted := [
            layer for layer in called if isinstance(layer, layers.LOOKUPS) and backend.lookup_of(layer).invert
        ]:
            raise readiness.error(inverted)
        ready = [layer for layer in called if not traced.is_fed_by(layer, pending)]
        # The others wait for a whole trace if they can, since the rest of the model may call them again.
        return [layer for layer in ready if layer in traced.blocking] or ready

    def _stage(self, traced: LayerInputs, ready: Sequence[Any]) -> None:
        adaptable = layers.adaptable(self._model)

        def gather(asked: StatisticsRequest) -> Statistics:
            variables = traced.weights(traced.of([adaptable[i] for i in asked.positions]))
            statistics = self._gather(AdaptPass(asked, [np.asarray(v.numpy()) for v in variables])).statistics
            assert statistics is not None
            return statistics

        request.fit(adaptable, sorted(map(adaptable.index, ready)), gather, self._min_clients)
        self._server.cache.adapter.note_adapted(ready, traced.signature)
        self._done += [(layer, len(traced.of([layer]))) for layer in ready]

    def _gather(self, survey: AdaptPass) -> AdaptResult:
        server, clients = self._server, self._clients
        server.cache.drop_stale()
        # A `collate` function has nothing to pad if it gets one example at a time.
        task = server.task(Batching(_BATCH_SIZE if clients._collation.collate is None else 1), training=False)
        failures: list[Failure] = []
        gathered = server.front.gather(
            Job(task, clients, clients._sorted_ids, server.weights.reader()), survey, failures
        )
        if failures and not (server.runner.has_workers and gathered.clients):
            raise RoundError(
                f"adapt covers every client, but it failed for {reports.describe(failures)}. Mend or remove them."
            ) from failures[0].error
        if not gathered.clients:
            raise DataError(f"adapt needs examples, but none of the {len(clients)} clients has any.")
        reports.warn("adapt", failures)
        return gathered

    def _check(self, traced: LayerInputs) -> None:
        """Whether the rest of the model goes with what has been adapted so far."""
        for layer, calls in self._done:
            if len(traced.of([layer])) > calls:
                raise ModelError(
                    f"{layers.described(layer)} is called again in a part of the model that cannot be built without "
                    f"it, so fed.adapt cannot see all of its input. {_ALONE}"
                )
            count = layers.id_count(layer)
            for embedding in traced.embeddings_of(layer):
                if count is not None and count > embedding.input_dim:
                    limit = f"max_tokens={embedding.input_dim}" if isinstance(layer, layers.LOOKUPS) else "fewer bins"
                    raise ModelError(
                        f"{layers.described(layer)} would give {count:,} ids, but the Embedding {embedding.name!r} has "
                        f"{embedding.input_dim:,} rows. Raise its input_dim to {count}, or give the layer {limit}. To "
                        "size the table from the data, call kf.adapt(layer, clients, column=...) before you build it."
                    )

    def _report(self, pending: Sequence[Any], traced: LayerInputs) -> None:
        """Says why some layers are left."""
        names = ", ".join(map(layers.described, pending))
        if traced.error is not None:
            raise DataError(
                f"Client {traced.signature.source!r}: the model cannot be traced as far as {names}, where "
                f"{traced.signature}. {gist(traced.error)}. Check the data against the model, or adapt each layer by "
                "itself, with kf.adapt(layer, clients, column=...)."
            ) from traced.error
        if traced.of(pending):
            raise ModelError(
                f"The input of {names} depends on its own output, so it has nothing to start from. {_ALONE}"
            )
        warnings.warn(
            f"fed.adapt left out {names}, which the model does not call for inference. {_ALONE}",
            SettingWarning,
            stacklevel=5,
        )
