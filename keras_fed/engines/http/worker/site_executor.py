"""Runs a worker's one client on the store's weights, within what its site has consented to."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from keras_fed.aggregation import Aggregator
from keras_fed.backends.contract import Program
from keras_fed.client import named_arrays, packing
from keras_fed.client.results import Failure
from keras_fed.client.trainer import ClientTrainer, RowSource
from keras_fed.client.trainer_cache import TrainerCache
from keras_fed.core.task import Batching, Task
from keras_fed.core.update import values_of
from keras_fed.data.batches.client_batches import ClientBatches
from keras_fed.data.clients import Clients
from keras_fed.engines.contract import Job, layout
from keras_fed.engines.http.protocol.wire import Message
from keras_fed.engines.http.worker import used_examples
from keras_fed.engines.http.worker.connection import Connection
from keras_fed.engines.http.worker.consent import Consent
from keras_fed.engines.http.worker.other_backend import OtherBackend
from keras_fed.engines.remote import RemoteExecutor, Whole
from keras_fed.errors import EngineError


class SiteExecutor(RemoteExecutor):
    """The runner of a worker. It raises `Declined` before anything that depends on the data has been sent.

    Attributes:
        other_backend: The server's, if that is not the worker's. Like `server`, it is set before each task.
    """

    simulates = False
    other_backend: OtherBackend | None = None

    def __init__(self, cache: TrainerCache, consent: Consent) -> None:
        super().__init__(cache)
        self._consent = consent

    def load(self, task: Task, clients: Clients, ids: Sequence[Any], failures: list[Failure]) -> list[ClientBatches]:
        group = super().load(task, clients, ids, failures)
        for batches in group:
            used = functools.partial(used_examples.count, batches, clients, task.batching, task.round)
            self._consent.check_examples(task.batching, used, functools.partial(self._held, task, clients, ids))
        return group

    def _held(self, task: Task, clients: Clients, ids: Sequence[Any]) -> int:
        """Counts all the site's examples, in one plain pass that the task's settings do not affect."""
        whole, failures = Batching(task.batching.batch_size), list[Failure]()
        group = super().load(dataclasses.replace(task, batching=whole), clients, ids, failures)
        if failures:
            raise failures[0].error
        return sum(used_examples.count(batches, clients, whole, task.round) for batches in group)

    def _trainer(self, group: Sequence[ClientBatches], job: Job) -> ClientTrainer:
        trainer = self._with_weights(group, job.task)
        if job.task.site_transforms:
            self._consent.check_payloads(trainer.plan)
        trainer.check_metrics(job.task, group, _AmongAllRows(job.source, trainer, group))
        return trainer

    def _executing(
        self, trainer: ClientTrainer, group: Sequence[ClientBatches], aggregator: Aggregator, job: Job
    ) -> ClientTrainer:
        trainer = super()._executing(trainer, group, aggregator, job)
        return trainer if self.other_backend is None else self.other_backend.trainer(trainer)


@dataclasses.dataclass
class _AmongAllRows:
    """The `RowSource` for trying out metrics on the first batch.

    It asks the store for all the rows that the task reads, since asking for just one batch's would reveal the ids of a
    few examples.
    """

    source: RowSource
    trainer: ClientTrainer
    group: Sequence[ClientBatches]

    @functools.cached_property
    def _read(self) -> Mapping[int, np.ndarray]:
        """The rows that the whole task reads, by the `id` of each table's variable."""
        weights, tables = self.trainer.plan.weights, self.trainer.reading(self.group).tables
        return {id(weights[i].variable): table.rows for table in tables for i in table.positions}

    def rows(self, variable: Any, rows: np.ndarray) -> np.ndarray:
        asked = np.union1d(rows, self._read[id(variable)])
        return self.source.rows(variable, asked)[np.searchsorted(asked, rows)]

    def squared_norm(self, variable: Any) -> float:
        return self.source.squared_norm(variable)


@dataclasses.dataclass(frozen=True)
class StoreWeights:
    """The task store as the `WeightSource` of one task."""

    connection: Connection
    path: str
    layout: Mapping[str, Any]
    packs_ids: bool
    on_use: Callable[[Sequence[Any]], None]  # is called with variables before they get the server's values
    other_backend: OtherBackend | None = None  # the server's, if that is not the worker's

    def agree(self, program: Program) -> Collection[int]:
        self.on_use(program.plan.variables)
        if self.other_backend is not None:
            return self.other_backend.agree(program)
        if (ours := layout(program)) != self.layout:
            pairs = zip(program.plan.weights, ours["weights"], self.layout["weights"], strict=False)
            what = next(
                (f"weight {w.path!r} is {a} here and {b} there" for w, a, b in pairs if a != b),
                "metrics or other variables differ",
            )
            raise EngineError(
                f"The worker's model trains otherwise than the server's: its {what}. Make and compile it as the "
                "server's, and give its data the same form as other workers'."
            )
        return ()

    def whole(self, held: Mapping[int, str | None]) -> Whole:
        there = {i: i for i in held} if self.other_backend is None else self.other_backend.positions
        here = {str(there[i]): i for i in held if i in there}
        fields: dict[str, Any] = {"held": {key: held[i] for key, i in here.items()}}
        answer = self._ask("weights", Message(fields | ({"whole_tables": True} if self.other_backend else {})))
        return {here[key]: (answer.tensors[key], version) for key, version in answer.field("versions", dict).items()}

    def rows(self, position: int, rows: np.ndarray) -> np.ndarray:
        request = Message({"weight": position}, {"rows": rows.astype(np.int64)})
        if self.packs_ids:
            parts, content = packing.pack(request.tensors)
            request = Message({"weight": position, "parts": parts}, {"packed": np.frombuffer(content, np.uint8)})
        return self._ask("rows", request).tensors["values"]

    def squared_norm(self, position: int) -> float:
        return float(self._ask("rows", Message({"weight": position, "norm": True})).tensors["squared_norm"])

    def payloads(self) -> dict[Any, np.ndarray]:
        arrays = named_arrays.unflatten(self._ask("payloads", Message()).tensors)
        return {key: values_of(array) for key, array in arrays.items()}

    def _ask(self, name: str, message: Message) -> Message:
        return self.connection.call(f"{self.path}/{name}", message) or Message()
