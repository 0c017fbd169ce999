"""One task of the server's while workers are at it: serves their weights and rows, and checks their results."""

from __future__ import annotations

import dataclasses
import queue
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from keras_fed.aggregation.choice import Rules
from keras_fed.client.own import HELD
from keras_fed.client.trainer import ClientTrainer, RowSource
from keras_fed.engines import remote
from keras_fed.engines.http import results, wire
from keras_fed.engines.http.limits import Limits
from keras_fed.engines.http.wire import Message, Refusal, malformed


class WorkerFailed(Exception):
    """What a worker has reported in place of a result."""


class WorkerLeft(WorkerFailed):
    """And it has stopped."""


class _Over:
    def rows(self, variable: Any, rows: np.ndarray) -> np.ndarray:
        raise Refusal(409, "stale", "This task is over. Poll for the next.")

    def squared_norm(self, variable: Any) -> float:
        raise Refusal(409, "stale", "This task is over. Poll for the next.")


@dataclasses.dataclass
class OpenTask:
    fields: Mapping[str, Any]
    local_state: Callable[[str], Mapping[str, Any]]  # which of its versions of local weights a client is to use
    worker: ClientTrainer
    rules: Rules
    source: RowSource
    versions: remote.Versions
    limits: Limits

    def __post_init__(self) -> None:
        self.results: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self.result_bytes = results.largest(self.worker) + wire.FIELD_BYTES
        self._served: dict[str, dict[Any, int]] = {}  # rows by client and table
        self._lock = threading.Lock()

    def close(self) -> None:
        """Lets go of the tables, which the server would otherwise have to copy in order to move them."""
        self.source = _Over()

    def task(self, client: str) -> dict[str, Any]:
        return {**self.fields, "local_weights": self.local_state(client)}

    def weights(self, message: Message) -> Message:
        plan, held = self.worker.plan, message.field("held", dict)
        whole = {str(i): i for i in remote.whole_positions(plan)}
        if not all(key in whole and isinstance(version, str | None) for key, version in held.items()):
            raise malformed("'held' must map the positions of weights that are not sparse to versions or null")
        with self._lock:
            found = self.versions.serve(plan.variables, {whole[key]: own for key, own in held.items()})
        versions = {str(i): version for i, (_, version) in found.items()}
        return Message({"versions": versions}, {str(i): value for i, (value, _) in found.items()})

    def rows(self, client: str, message: Message) -> Message:
        weights, position = self.worker.plan.weights, message.field("weight", int)
        if position not in range(len(weights)) or not weights[position].sparse:
            raise malformed(f"{position!r:.30} is not the position of a sparse weight")
        weight = weights[position]
        if message.field("norm", bool, None):
            return Message({}, {"squared_norm": np.array(self.source.squared_norm(weight.variable), np.float64)})
        rows = message.rows("rows", weight.shape[0], self.limits.rows)
        self._served.setdefault(client, {})[weight.table] = len(rows)
        return Message({}, {"values": self.source.rows(weight.variable, rows)})

    def result(self, client: str, message: Message) -> Any:
        """`Updates`, a `Reading`, an exception, or None for a client without examples."""
        if (error := message.field("error", str, None)) is not None:
            kind = WorkerLeft if message.field("leaving", bool, None) else WorkerFailed
            return kind("".join(filter(str.isprintable, error[:500])))
        if not results.examples(message, self.limits):
            return None
        if self.fields["kind"] == "reads":
            return results.reading(message, self.worker.plan, self.limits)
        updates = results.updates(
            client, message, self.worker, self.rules.demands, self.limits, self._served.get(client, {})
        )
        if (version := message.field("local_version", str, None)) is not None:
            if not (version.isascii() and version.isalnum() and len(version) <= 64):
                raise malformed("'local_version' must be at most 64 letters and digits")
            updates.own[0][HELD] = np.array(version)
        return self.worker.clipped(updates, self.rules.demands, self.source)  # here, since a worker might not
