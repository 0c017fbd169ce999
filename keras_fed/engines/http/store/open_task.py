"""A task for the model's step while it is open: serves workers their weights and rows, and checks their results."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_fed.backends.contract import Program
from keras_fed.client import named_arrays, packing, validation
from keras_fed.client.packing import Packed
from keras_fed.client.state import NO_STATE, ClientState
from keras_fed.client.trainer import RowSource, TablesByPosition, returned_by_rows
from keras_fed.client.transforms import TransformChain
from keras_fed.engines import remote
from keras_fed.engines.contract import Job
from keras_fed.engines.http.protocol import results, wire
from keras_fed.engines.http.protocol.adapted_layers import AdaptedLayers
from keras_fed.engines.http.protocol.joining import Introduction
from keras_fed.engines.http.protocol.wire import Limits, Message, Refusal, malformed
from keras_fed.engines.http.store.posted_task import PostedTask

if TYPE_CHECKING:
    from keras_fed.engines.http.store.pages.pages import PageTask


class _Over:
    """The `RowSource` of a task that has ended."""

    def rows(self, variable: Any, rows: np.ndarray) -> np.ndarray:
        raise Refusal(409, "stale", "This task is over. Poll for the next.")

    def squared_norm(self, variable: Any) -> float:
        raise Refusal(409, "stale", "This task is over. Poll for the next.")


class OpenTask(PostedTask):
    """A task in which workers run the model's step: to train, to evaluate, or to find the rows that they read."""

    def __init__(
        self,
        message: Message,
        adapted: AdaptedLayers,
        job: Job,
        program: Program,
        needs_rows: Collection[int],
        versions: remote.Versions,
        limits: Limits,
        for_pages: PageTask | None,
    ) -> None:
        self._job, self._plan, self._for_pages = job, program.plan, for_pages
        self._versions, self._limits = versions, limits
        self._source: RowSource = job.source
        expected = validation.expected_update(self._plan, returned_by_rows(self._plan, job.task, needs_rows))
        chain = TransformChain(self._plan, job.task, expected, TablesByPosition(self._plan, job.source))
        self._reader = results.ResultReader(program, chain, limits)
        super().__init__(message, adapted, self._reader.max_bytes + wire.FIELD_BYTES)
        self._asked: dict[str, dict[int, np.ndarray]] = {}  # by client and weight, the rows last asked for
        self._lock = threading.Lock()

    def close(self) -> None:
        self._source = _Over()

    def _own_fields(self, client: str, worker: Introduction) -> Mapping[str, Any]:
        """Returns how long this client trains, which version of its state to start from, and which to keep.

        A worker must keep every version that a checkpoint refers to, since the server may resume from it.
        """
        job, batching = self._job, self._job.task.batching
        versions = [states.get(client, NO_STATE).version for states in (job.states, *job.saved_states)]
        state = {"start": versions[0], "keep": list(dict.fromkeys(filter(None, versions)))}
        fields = {"local_weights": state, "local_steps" if batching.steps else "local_epochs": batching.amount(client)}
        if self._for_pages is not None and worker.page_forms:
            return fields | {
                "page": self._for_pages.fields(client, worker.page_forms[self.fields["data"]], worker.seed)
            }
        return fields

    def program(self) -> Message:
        return super().program() if self._for_pages is None else self._for_pages.program.message

    def weights(self, message: Message) -> Message:
        held, whole = message.field("held", dict), {str(i): i for i in remote.whole_positions(self._plan)}
        if message.field("whole_tables", bool, None):  # the worker's backend cannot keep them sparse
            sparse = {str(i): i for i, weight in enumerate(self._plan.weights) if weight.sparse and str(i) in held}
            for i in sparse.values():
                wire.limit_rows(f"{i}.rows", range(self._plan.weights[i].shape[0]), self._limits.rows)
            whole |= sparse
        if not all(key in whole and isinstance(version, str | None) for key, version in held.items()):
            raise malformed("'held' must map the positions of weights that are not sparse to versions or null")
        with self._lock:
            found = self._versions.serve(self._plan.variables, {whole[key]: version for key, version in held.items()})
        versions = {str(i): version for i, (_, version) in found.items()}
        return Message({"versions": versions}, {str(i): value for i, (value, _) in found.items()})

    def payloads(self) -> Message:
        sent, specs = self._job.task.payloads, self._plan.payloads_by("down")
        return Message({}, {named_arrays.name_of(key): sent[key] for key in specs if key in sent})

    def rows(self, client: str, message: Message) -> Message:
        weights, position = self._plan.weights, message.field("weight", int)
        if position not in range(len(weights)) or not weights[position].sparse:
            raise malformed(f"{position!r:.30} is not the position of a sparse weight")
        weight, arrays = weights[position], message.tensors
        if message.field("norm", bool, None):
            return Message({}, {"squared_norm": np.array(self._source.squared_norm(weight.variable), np.float64)})
        if (parts := message.field("parts", list, None)) is not None:
            with wire.refusing_invalid():
                content = validation.read_array(arrays, "packed", np.uint8, (None,)).tobytes()
                arrays = packing.unpack(Packed(parts, content), {}, 8 * min(self._limits.rows, weight.shape[0]))
        rows = wire.read_rows(arrays, "rows", weight.shape[0], self._limits.rows)
        self._asked.setdefault(client, {})[position] = rows
        return Message({}, {"values": self._source.rows(weight.variable, rows)})

    def _read(self, client: str, message: Message) -> Any:
        """Returns `ClientResults`, or a `Reading` for a "reads" task, or None for a client without examples."""
        asked = self._asked.pop(client, {})
        if not results.examples(message, self._limits):
            return None
        if self._message.fields["kind"] == "reads":
            return results.reading(message, self._plan, self._limits)
        found = self._reader.read(client, message, asked)
        if message.field("lost_state", bool, None):
            self.afresh.add(client)
        version = local_version(message)
        return found if version is None else dataclasses.replace(found, states=[ClientState(version=version)])


def local_version(message: Message) -> str | None:
    """Returns the validated version of the state that a worker has kept, if its message names one."""
    version = message.field("local_version", str, None)
    if version is not None and not (version.isascii() and version.isalnum() and len(version) <= 64):
        raise malformed("'local_version' must be at most 64 letters and digits")
    return version
