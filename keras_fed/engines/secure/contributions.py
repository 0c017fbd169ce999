"""The members' side of a sum of results: what the server's aggregator would do to one update, done on the client."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_fed.aggregation import clipped
from keras_fed.client.named_arrays import name_of
from keras_fed.client.results import ClientResults
from keras_fed.client.rows_read import ByTable
from keras_fed.core.rows import Rows, as_matrix
from keras_fed.core.update import Change, GlobalTables, Key, RowBatch, Update, UpdateBatch, values_of, with_values
from keras_fed.engines.secure import sums
from keras_fed.engines.secure.members import SumRequest
from keras_fed.engines.secure.protocol import primitives
from keras_fed.engines.secure.protocol.layout import Values
from keras_fed.privacy import clipped_sum, row_selection

EXAMPLES, VOTES = "examples", "votes"


class OutsideUnion(Exception):
    """A member's update has a row that it did not count itself as reading."""


def metric(number: int) -> str:
    return f"metrics.{number}"


def payload(key: Key) -> str:
    return f"payload.{name_of(key)}"


def of_results(results: ClientResults, step: SumRequest, tables: GlobalTables) -> dict[Any, Values | OutsideUnion]:
    """By client, as the `Recipe` in the step "levels" asks."""
    parts = {part.name: part for part in sums.layout_of(step).parts}
    taking_part = {
        i: rows for i in results.updates.changes if isinstance(i, int) and (rows := parts[name_of(i)].rows) is not None
    }
    updates = _dithered(results, step.fields["dithered"], tables)
    updates, votes = _clipped(updates, taking_part, step.fields, tables)
    sizes = [part.shape[0] for name, part in parts.items() if name.startswith(metric(0)[:-1])]
    metrics = np.split(results.metrics, np.cumsum(sizes, dtype=int), axis=1)[:-1]

    found: dict[Any, Values | OutsideUnion] = {}
    for number, (client, update) in enumerate(updates.split().items()):
        examples = float(updates.examples[number])
        values: dict[str, Change] = {name_of(key): change for key, change in update.items()}
        values |= {payload(key): each[number, ...] for key, each in results.payloads.items()}
        for name in step.fields["weighted"]:
            values[name] = with_values(values[name], np.multiply(values_of(values[name]), examples, dtype=np.float64))
        values |= {metric(i): each[number] for i, each in enumerate(metrics)}
        found[client] = values | {EXAMPLES: np.array(examples), VOTES: np.array(votes[number])}
    return found | _outside(results.updates, step)


def _dithered(results: ClientResults, positions: Sequence[int], tables: GlobalTables) -> UpdateBatch:
    """With each change to these tables moved at random, by at most half of its weight's last bit.

    A change is a whole multiple of that bit. Times a client's example count or clipping factor, all entries of its lone
    rows would have that number as a common divisor, which the server could read off the sum. The noise derives from
    the client's whole result, which the server does not have, so that a run can be repeated.
    """
    if not positions:
        return results.updates
    moved = {}
    for (client, update), metrics in zip(results.updates.split().items(), results.metrics, strict=True):
        digest = hashlib.sha256(metrics.tobytes())
        for change in update.values():
            digest.update(values_of(change).tobytes())
        stream = primitives.key_stream(digest.digest())
        moved[client] = Update({i: _with_noise(update[i], i, tables, stream) for i in positions})
    changes = UpdateBatch.of(moved, results.updates.examples).changes
    return dataclasses.replace(results.updates, changes={**results.updates.changes, **changes})


def _with_noise(change: Change, position: int, tables: GlobalTables, stream: Any) -> Change:
    """In float64. What has not moved stays zero."""
    values = values_of(change)
    noisy, at = values.astype(np.float64), np.flatnonzero(as_matrix(values).any(axis=1))
    if len(at):
        moved, before = values[at], tables.rows(position, change.rows[at] if isinstance(change, Rows) else at)
        last_bit = np.spacing(np.abs(before).astype(moved.dtype) + np.abs(moved)) * (moved != 0)
        noisy[at] += last_bit * (np.frombuffer(stream.update(bytes(4 * moved.size)), "<i4") / 2**32).reshape(
            moved.shape
        )
    return with_values(change, noisy)


def _clipped(
    updates: UpdateBatch, taking_part: Mapping[int, np.ndarray], fields: Mapping[str, Any], tables: GlobalTables
) -> tuple[UpdateBatch, np.ndarray]:
    """Without the rows that take no part, which therefore do not count in the norm. Also the votes of `ClippedSum`."""
    changes = dict(updates.changes)
    for i, rows in taking_part.items():
        changes[i] = clipped_sum.only_rows(rows, changes[i])
    updates = dataclasses.replace(updates, changes=changes)
    for norm, positions in fields["clips"]:
        updates = clipped.clip(updates, norm, positions, tables)
    if (private := fields["private"]) is None:
        return updates, np.zeros(len(updates.clients))
    selected = {i: taking_part[i] for i in private["selected"] if i in taking_part}
    clipper = clipped_sum.ClippedSum(private["norm"], selected, dict(private["squared_norms"]))
    return clipper.contributions(updates, tables)


def _outside(updates: UpdateBatch, step: SumRequest) -> dict[Any, OutsideUnion]:
    found = {}
    for position, table in step.fields["tables"]:
        change = updates.changes[position]
        assert isinstance(change, RowBatch)
        missing = change.per_client(~np.isin(change.rows, step.arrays[sums.union_name(table)]))
        for number in np.flatnonzero(missing).tolist():
            found[updates.clients[number]] = OutsideUnion(
                "an update transform moved rows that the client did not read, for which a secure sum has no place"
            )
    return found


def scores(table: int) -> str:
    return f"scores.{table}"


def of_reading(rows: ByTable, step: SumRequest) -> Values:
    """A member's scores for `RowSelection`. `candidates` has a table, and the first of its rows that are judged."""
    places = {table: rows[table].real - first for table, first in step.fields["candidates"] if table in rows}
    places = {table: at[at >= 0] for table, at in places.items()}
    score = row_selection.coarse_score(sum(map(len, places.values())))
    return {scores(table): Rows(at, np.full(len(at), score)) for table, at in places.items()}
