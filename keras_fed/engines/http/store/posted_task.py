"""The base class of the tasks that a store posts. Their methods run on the threads that serve requests."""

from __future__ import annotations

import dataclasses
import queue
import time
from collections.abc import Mapping
from typing import Any

from keras_fed.engines.http.protocol.adapted_layers import AdaptedLayers
from keras_fed.engines.http.protocol.joining import Introduction
from keras_fed.engines.http.protocol.wire import Declined, Message, malformed


class WorkerFailed(Exception):
    """An error that a worker has reported in place of a result."""


class WorkerLeft(WorkerFailed):
    """The reason why a worker has stopped during a task."""


class PostedTask:
    """A task that has been posted to workers. A subclass serves what its kind needs, and reads its results.

    Args:
        message: The task as all workers get it.

    Attributes:
        results: A queue that gets one (client, result) for each client: what `result` returned, or an exception.
        result_bytes: An upper bound on the size of a valid result.
        afresh: The clients that have lost their state, and have trained without it.
    """

    def __init__(self, message: Message, adapted: AdaptedLayers, result_bytes: int) -> None:
        self._message, self.adapted, self.result_bytes = message, adapted, result_bytes
        self.results: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self.afresh: set[str] = set()
        self.began = time.monotonic()

    @property
    def fields(self) -> Mapping[str, Any]:
        return self._message.fields

    def task(self, client: str, lease: str, worker: Introduction) -> Message:
        """Returns the task's message for one client.

        It has column and class names only where this worker has some too, so another worker's names cannot bloat it.
        """
        names = {place: fixed for place, fixed in self.fields["names"].items() if place in worker.names}
        own = {"lease": lease, "names": names, "adapted": self.adapted.version, **self._own_fields(client, worker)}
        return dataclasses.replace(self._message, fields={**self.fields, **own})

    def result(self, client: str, message: Message) -> Any:
        """Returns a client's decoded result, or the exception that its worker has reported."""
        if (error := message.field("error", str, None)) is None:
            return self._read(client, message)
        kind = Declined if message.field("declined", bool, None) else WorkerFailed
        kind = WorkerLeft if message.field("leaving", bool, None) else kind
        return kind("".join(filter(str.isprintable, error[:500])))

    def weights(self, message: Message) -> Message:
        raise malformed("this task has no weights to fetch")

    def rows(self, client: str, message: Message) -> Message:
        raise malformed("this task has no rows to fetch")

    def payloads(self) -> Message:
        raise malformed("this task has no payloads to fetch")

    def program(self) -> Message:
        raise malformed("this task has no program to fetch")

    def close(self) -> None:
        """Releases what the task holds. It is called once no result can count any more."""

    def _own_fields(self, client: str, worker: Introduction) -> Mapping[str, Any]:
        """Returns the fields of the task that differ from client to client."""
        return {}

    def _read(self, client: str, message: Message) -> Any:
        """Validates and decodes a result. Returns None for a client without examples."""
        raise NotImplementedError
