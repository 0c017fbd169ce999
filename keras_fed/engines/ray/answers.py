"""The driver's answers to what its actors ask."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_fed.aggregation.choice import Rules
from keras_fed.client.trainer import ClientTrainer, RowSource
from keras_fed.core.task import Task
from keras_fed.data.clients import Clients
from keras_fed.data.signature import Signature
from keras_fed.engines import remote
from keras_fed.engines.contract import Federation
from keras_fed.engines.ray import cluster
from keras_fed.engines.ray.actor import Question
from keras_fed.errors import DataError, gist


class Answers:
    """What actors can ask of the driver during one task."""

    def __init__(
        self, federation: Federation, task: Task, clients: Clients, source: RowSource, versions: remote.Versions
    ) -> None:
        self._federation, self._task, self._clients = federation, task, clients
        self._source, self._versions = source, versions
        self.worker: ClientTrainer | None = None
        self.adapter: Mapping[str, Any] | None = None

    def to(self, question: Question) -> Any:
        return getattr(self, question.method)(*question.arguments)

    def population(self) -> bytes:
        try:
            return cluster.library().cloudpickle.dumps(self._clients)
        except Exception as error:
            raise not_portable(error) from error

    def choices(self, signature: Signature) -> list[tuple[bool, bool]]:
        plan = self._federation.sites.of(self._task).worker_for(signature, self._task).plan
        return [(plan.recipe.wants_dense(weight.variable), weight.local) for weight in plan.weights]

    def agree(self, signature: Signature, layout: Mapping[str, Any], adapter: Mapping[str, Any]) -> Rules:
        sites = self._federation.sites
        worker = sites.of(self._task).worker_for(signature, self._task)
        if layout != remote.layout(worker) or layout != remote.layout(self.worker or worker):
            raise DataError(
                f"Client {signature.source!r}: where {signature}, other weights are sparse than for other clients. "
                "Give every client's data the same form, sparse or dense."
            )
        sites.adapter.restore(adapter)
        self.worker, self.adapter = worker, adapter
        rules = self._federation.rules_for(self._task, worker.plan)
        return dataclasses.replace(rules, of={i: rule._collector() for i, rule in rules.of.items()})

    def whole(self, held: Mapping[int, str | None]) -> remote.Whole:
        return self._versions.serve(self._variables(), held)

    def rows(self, position: int, rows: np.ndarray) -> np.ndarray:
        return self._source.rows(self._variables()[position], rows)

    def squared_norm(self, position: int) -> float:
        return self._source.squared_norm(self._variables()[position])

    def _variables(self) -> list[Any]:
        assert self.worker is not None
        return self.worker.plan.variables


def not_portable(error: Exception) -> DataError:
    return DataError(
        f"The clients, or the sampler, cannot be sent to Ray's actors ({gist(error)}). Open files, connections and "
        "datasets inside the function that loads a client, not outside it."
    )
