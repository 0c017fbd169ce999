"""Tells a simulated client whose data has NaN or infinity that the model cannot take from one that has diverged."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_fed.client.results import ClientResults, Failure
from keras_fed.compiler import diagnostics
from keras_fed.compiler.program import Program
from keras_fed.data.batching import ClientBatches
from keras_fed.data.columns import Column
from keras_fed.data.inputs import Examples
from keras_fed.errors import DataError

Outcome = tuple[ClientResults, list[Failure]]
_FINALIZING = threading.Lock()  # all threads share the variables in which metrics are finalized


def check(
    group: Sequence[ClientBatches], outcome: Outcome, program: Program, run: Callable[[ClientBatches], Outcome]
) -> None:
    """Raises a `DataError` if a client's update or loss is not finite, but is once the gaps in its data are filled.

    Data is looked at only after such a result, so clean rounds pay nothing, and a model may impute or mask NaN.
    """
    spoilt = _spoilt(outcome, program)
    for batches in group if spoilt else ():
        places = diagnostics.where_not_finite(batches) if batches.client in spoilt else ""
        if places and not _spoilt(run(_filled(batches)), program):
            raise DataError(
                f"Client {batches.client!r}: there is NaN or infinity in {places}, which the model cannot compute "
                "with. Fill in those values or drop those examples, as with clients.map, or let the model replace them."
            )


def _spoilt(outcome: Outcome, program: Program) -> set[Any]:
    """The clients whose update or loss is not finite. Another metric may be, beside a loss that masks the gaps."""
    results, failures = outcome
    found = {failure.client for failure in failures if isinstance(failure.error, FloatingPointError)}
    for number in np.flatnonzero(~np.isfinite(results.metrics).all(axis=1)).tolist():
        with _FINALIZING:
            logs = program.metrics.finalize(results.metrics[number], 1)
        if not np.isfinite(logs.get("loss", np.nan)).all():
            found.add(results.clients[number])
    return found


def _filled(batches: ClientBatches) -> ClientBatches:
    def filled(examples: Examples) -> Examples:
        return examples._replace(columns={name: _without_gaps(column) for name, column in examples.columns.items()})

    distinct = {id(run.examples): run.examples for epoch in batches.epochs for run in epoch}
    whole = {key: filled(examples) for key, examples in distinct.items()}
    epochs = [[run._replace(examples=whole[id(run.examples)]) for run in epoch] for epoch in batches.epochs]
    return dataclasses.replace(batches, epochs=epochs)


def _without_gaps(column: Column) -> Column:
    """Each gap gets a value that its feature has elsewhere, since a fixed one could be out of its range."""
    if column.values.dtype.kind != "f":
        return column
    finite = np.isfinite(column.values)
    largest = np.max(column.values, axis=0, where=finite, initial=-np.inf)
    fill = np.where(np.isfinite(largest), largest, 1).astype(column.values.dtype)
    return dataclasses.replace(column, values=np.where(finite, column.values, fill))
