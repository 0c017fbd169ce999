"""Runs the tasks that go to every client and change no global weight: evaluating, reconstructing, counting readers."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_fed import keras_internals
from keras_fed.backends.common.plan import owner
from keras_fed.client.results import Failure
from keras_fed.core.task import Batching, Task
from keras_fed.data.clients import Clients
from keras_fed.engines.round_result import Details
from keras_fed.errors import DataError, ModelError, RoundError
from keras_fed.server import ownership, reports
from keras_fed.server.reports import Report
from keras_fed.server.server import Server, heat_of


def evaluate(
    server: Server, clients: Clients, batch_size: int, per_client: bool, cohort: Sequence[Any] | None = None
) -> Report:
    """Evaluates the model on the `cohort`, or on all clients."""
    if server.records.on_evaluation is not None:
        server.records.on_evaluation(clients)
    task, clients = server.task(Batching(batch_size), training=False), clients._current()
    return _of_everyone(server, task, clients, cohort or clients._sorted_ids, "An evaluation", Details(per_client))


def reconstruct(server: Server, clients: Clients, batching: Batching) -> Report:
    """Fits each client's local weights afresh while the global weights stay frozen, and keeps them in the state."""
    if not server.config.local:
        raise ModelError("There are no weights to reconstruct. Name them with from_keras(local_weights=...).")
    task = dataclasses.replace(server.task(batching, training=True), reconstructing=True)
    report = _of_everyone(server, task, clients, clients._sorted_ids, "A reconstruction", Details())
    server.state = dataclasses.replace(server.state, clients=server.state.clients.updated(report.result.states))
    return report


def readers(server: Server, clients: Clients) -> list[tuple[str, int, np.ndarray]]:
    """Returns for each table its layer's name, its number of rows, and the number of readers of each row with any."""
    server.start_call()
    failures: list[Failure] = []
    counts = heat_of(server.readings(clients, 32, failures), ["uniform"])["uniform"].rows
    if failures:
        raise RoundError(f"Reading failed for {reports.describe(failures)}.") from failures[0].error
    weights = keras_internals.weights(server.model)
    tables = {id(rows): (owner(server.model, weights[i]), len(rows), rows[rows > 0]) for i, rows in counts.items()}
    return list(tables.values())


def _of_everyone(
    server: Server, task: Task, clients: Clients, cohort: Sequence[Any], what: str, details: Details
) -> Report:
    """Runs a task, and raises if a client fails. Real workers that fail are only left out, with a warning."""
    try:
        result = server.run(task, clients, cohort, details)
    finally:
        server.weights.release()
    counts = {"num_examples": result.num_examples}
    if server.config.local and not task.training:
        counts["num_untrained"] = sum(ownership.untrained(server.state.clients, result.examples))
    if server.runner.has_workers and result.examples:
        reports.warn(what, result.failures)
        counts["num_failed"] = len(result.failures)
    elif result.failures:
        raise RoundError(
            f"{what} covers every client, but it failed for {reports.describe(result.failures)}. Mend or remove them."
        ) from result.failures[0].error
    if not result.examples or result.program is None:
        raise DataError(f"{what} needs examples, but none of the {len(cohort)} clients has any.")
    return Report(result.program, result, counts)
