"""Connects `fed.adapt` to a run's engine and caches. The work itself is in `adaptation/passes.py`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from keras_fed import backends, keras_internals
from keras_fed.adaptation import layers, passes
from keras_fed.adaptation.request import Statistics, StatisticsRequest
from keras_fed.client.results import Failure
from keras_fed.core.task import Batching
from keras_fed.data.batches.signature import Signature
from keras_fed.data.clients import Clients
from keras_fed.engines.contract import AdaptPass, AdaptResult, Job
from keras_fed.errors import DataError, RoundError
from keras_fed.plumbing import checks
from keras_fed.server import reports
from keras_fed.server.server import Server

_BATCH_SIZE = 1024


def adapt(server: Server, clients: Clients, min_clients: int | None) -> None:
    """Adapts the model's unadapted layers. If this raises, no layer has learnt anything."""
    model, is_private = server.model, server.config.privacy is not None
    if min_clients is None:  # every site gets the vocabulary, so a token of one site alone would leak to the others
        min_clients = 2 if clients._is_elsewhere else 1
    min_clients = checks.whole_number("min_clients", min_clients)
    if not passes.has_work(model, is_private):
        return
    try:
        with server.weights.adapting(), backends.active().devices.apart(model), layers.undone_on_error(model):
            signature = passes.Adaptation(model, _RunClients(server, clients), min_clients, is_private).run()
            if server.cache.adapter.declared is None:  # builds the model, so that it can be saved and exported
                backends.active().compiler.accepts(model, signature)
                server.signature = server.signature or signature
    finally:
        keras_internals.forget_traces(model)
        server.start_call()


class _RunClients:
    """The clients of a run, as `passes.PassRunner` describes them."""

    def __init__(self, server: Server, clients: Clients) -> None:
        self._server, self._clients = server, clients

    def signature(self) -> Signature:
        signature = self._gather(AdaptPass(StatisticsRequest())).signature
        assert signature is not None
        return signature

    def statistics(self, request: StatisticsRequest, weights: Sequence[Any]) -> Statistics:
        statistics = self._gather(AdaptPass(request, list(map(self._server.weights.read, weights)))).statistics
        assert statistics is not None
        return statistics

    def note_adapted(self, adapted: Sequence[Any], signature: Signature) -> None:
        self._server.cache.adapter.note_adapted(adapted, signature)

    def _gather(self, adapt_pass: AdaptPass) -> AdaptResult:
        server, clients = self._server, self._clients
        server.cache.drop_stale()
        # A `collate` function has nothing to pad if it gets one example at a time.
        task = server.task(Batching(_BATCH_SIZE if clients._collation.collate is None else 1), training=False)
        failures: list[Failure] = []
        gathered = server.front.gather(
            Job(task, clients, clients._sorted_ids, server.weights.reader()), adapt_pass, failures
        )
        if failures and not (server.runner.has_workers and gathered.clients):
            raise RoundError(
                f"adapt covers every client, but it failed for {reports.describe(failures)}. Mend or remove them."
            ) from failures[0].error
        if not gathered.clients:
            raise DataError(f"adapt needs examples, but none of the {len(clients)} clients has any.")
        reports.warn("adapt", failures)
        return gathered
