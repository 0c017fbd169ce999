"""Finds out whether a simulated client failed because of NaN or infinity in its data, or because it diverged."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_fed.backends.common import diagnostics
from keras_fed.backends.contract import Program
from keras_fed.client.results import ClientResults, Failure
from keras_fed.data.batches.client_batches import ClientBatches
from keras_fed.data.columns import Column
from keras_fed.data.matching.inputs import Examples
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
        if batches.client in spoilt:
            check_failed(batches, program, run)


def check_failed(batches: ClientBatches, program: Program, run: Callable[[ClientBatches], Outcome]) -> None:
    """Raises a `DataError` if a client that has failed succeeds once the NaN and infinities in its data are filled."""
    if not (places := diagnostics.where_not_finite(batches)):
        return
    try:
        outcome = run(batches.with_examples(_filled))
    except Exception:  # so the gaps are not what is wrong
        return
    if not _spoilt(outcome, program):
        raise DataError(
            f"Client {batches.client!r}: there is NaN or infinity in {places}, which the model cannot compute "
            "with. Fill in those values or drop those examples, as with clients.map, or let the model replace them."
        ) from None


def _spoilt(outcome: Outcome, program: Program) -> set[Any]:
    """Returns the clients whose update or loss is not finite. Other metrics are ignored, as a loss may mask NaN."""
    results, failures = outcome
    found = {failure.client for failure in failures if isinstance(failure.error, FloatingPointError)}
    for number in np.flatnonzero(~np.isfinite(results.metrics).all(axis=1)).tolist():
        with _FINALIZING:
            logs = program.metrics.finalize(results.metrics[number], 1)
        if not np.isfinite(logs.get("loss", np.nan)).all():
            found.add(results.clients[number])
    return found


def _filled(examples: Examples) -> Examples:
    return examples._replace(columns={name: _without_gaps(column) for name, column in examples.columns.items()})


def _without_gaps(column: Column) -> Column:
    """Replaces NaN and infinity by the feature's largest finite value, since a constant could be out of its range."""
    if column.values.dtype.kind != "f":
        return column
    finite = np.isfinite(column.values)
    largest = np.max(column.values, axis=0, where=finite, initial=-np.inf)
    fill = np.where(np.isfinite(largest), largest, 1).astype(column.values.dtype)
    return dataclasses.replace(column, values=np.where(finite, column.values, fill))
