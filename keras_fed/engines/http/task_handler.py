"""Carries out one task on a worker's model and data."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_fed.aggregation.choice import Rules
from keras_fed.client.data_adapter import DataAdapter
from keras_fed.client.trainer import ClientTrainer, Demands
from keras_fed.client.trainer_cache import Options, Sites, check_metrics
from keras_fed.compiler import diagnostics
from keras_fed.compiler.config import Recipe
from keras_fed.core.task import Batching, Sampler, Task
from keras_fed.data.batching import ClientBatches, full_size
from keras_fed.data.clients import Clients
from keras_fed.engines import remote
from keras_fed.engines.contract import Federation
from keras_fed.engines.http import description, joining, results, tasks
from keras_fed.engines.http.connection import Connection
from keras_fed.engines.http.state_store import ClientStateStore
from keras_fed.engines.http.wire import Message
from keras_fed.engines.outcome import Failure
from keras_fed.errors import DataError, EngineError


class TaskHandler:
    def __init__(
        self, model: keras.Model, data: Mapping[str, Clients | None], sampler: Sampler | None, keeper: ClientStateStore
    ) -> None:
        """`data` has the worker's "data" and "validation_data", each as one client."""
        self._model, self._data, self._sampler, self._keeper = model, data, sampler, keeper
        self._adapter, self._setup = DataAdapter(model), None
        self._set_up(Options(Recipe(), False, False))

    def _set_up(self, options: Options) -> None:
        self._sites = Sites(self._model, options, self._adapter)
        self._outpost = remote.RemoteExecutor(Federation(self._sites, lambda _: Rules(), {}))

    def introduction(self) -> Message:
        """Builds the model on the data, which shows before any round whether the two fit."""
        fields, orders = {}, list[list[str]]()
        for name, training in ("data", True), ("validation_data", False):
            task = Task(training, 0, 0, Batching())
            client_batches = self._schedule(name, "this worker", task)
            signature = self._sites.main.worker([client_batches], task).plan.signature if client_batches else None
            fields[name] = joining.describe(signature)
            orders += filter(
                None, (joining.matrix_columns(own, signature) for own in (self._data[name] or {}).values())
            )
        if orders and orders[0] != orders[-1]:
            raise DataError(
                f"`data` has the columns {orders[0]}, and `validation_data` {orders[-1]}. Give both one order."
            )
        self._empty = not any(fields.values())
        return Message({"model": description.of(self._model), "columns": orders[0] if orders else None, **fields})

    def perform(self, client: str, fields: Mapping[str, Any], connection: Connection) -> Message:
        if self._empty:  # its model has not been checked
            return Message({"examples": 0})
        if fields["setup"] != self._setup:
            self._set_up(tasks.adopt(fields["setup"], self._model))
            self._setup = fields["setup"]
        task, post = tasks.read(fields, self._sampler), self._outpost
        post.line = _Line(connection, f"tasks/{fields['lease']}", fields["layout"])
        self._sites.refresh()
        remote.Rates(self._model).set(fields["rates"])
        if (client_batches := self._schedule(fields["data"], client, task)) is None:
            return Message({"examples": 0})
        worker = post._worker([client_batches], task)
        if fields["kind"] == "reads":
            return results.of_reading(worker.reading([client_batches]))
        variables, local = [weight.variable for weight in worker.plan.weights], fields["local_weights"]
        own = {id(variables[i]): value for i, value in self._keeper.get(local["start"]).items()}
        check_metrics(worker, [client_batches], task, post)
        worker.start_round(task.round, full_size([client_batches], task.batching))
        try:
            updates = worker.run([client_batches], post, Demands(fields["by_readers"]), [own])
        except Exception as error:
            if diagnostics.is_misfit(error):
                raise diagnostics.explain(client_batches, error) from error
            raise
        if task.training and not updates.finite().all():
            raise FloatingPointError("its update is not finite; look for NaN in its data, or lower the learning rate")
        message = results.of_updates(updates)
        if not (task.training and updates.own[0]):
            return message
        after = {
            i: updates.own[0][id(variable)] for i, variable in enumerate(variables) if id(variable) in updates.own[0]
        }
        return dataclasses.replace(
            message, fields={**message.fields, "local_version": self._keeper.put(after, local["keep"])}
        )

    def _schedule(self, name: str, client: str, task: Task) -> ClientBatches | None:
        if (data := self._data[name]) is None:
            return None
        failures: list[Failure] = []
        group = self._outpost.group(task, data._like({client: data[data._ids[0]]}), [client], failures)
        for failure in failures:
            raise failure.error
        return group[0] if group else None


@dataclasses.dataclass(frozen=True)
class _Line:
    connection: Connection
    path: str
    layout: Mapping[str, Any]

    def agree(self, worker: ClientTrainer) -> None:
        if (ours := remote.layout(worker)) != self.layout:
            pairs = zip(worker.plan.weights, ours["weights"], self.layout["weights"], strict=False)
            what = next(
                (f"weight {w.path!r} is {a} here and {b} there" for w, a, b in pairs if a != b),
                "metrics or other variables differ",
            )
            raise EngineError(
                f"The worker's model trains otherwise than the server's: its {what}. Make and compile it as the "
                "server's, and give its data the same form as other workers'."
            )

    def whole(self, held: Mapping[int, str | None]) -> remote.Whole:
        answer = self._ask("weights", Message({"held": {str(i): version for i, version in held.items()}}))
        return {int(i): (answer.tensors[i], version) for i, version in answer.field("versions", dict).items()}

    def rows(self, position: int, rows: np.ndarray) -> np.ndarray:
        return self._ask("rows", Message({"weight": position}, {"rows": rows.astype(np.int64)})).tensors["values"]

    def squared_norm(self, position: int) -> float:
        return float(self._ask("rows", Message({"weight": position, "norm": True})).tensors["squared_norm"])

    def _ask(self, name: str, message: Message) -> Message:
        return self.connection.call(f"{self.path}/{name}", message) or Message()
