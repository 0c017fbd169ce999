"""What one member adds to each secure sum of a task. Real workers and the simulation share this.

The server never sees a single update, so each member weights and clips its own, as the server's `Recipe` asks.
"""

from __future__ import annotations

import dataclasses
import hashlib
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_fed.aggregation import clipped
from keras_fed.client.named_arrays import name_of
from keras_fed.client.results import ClientResults
from keras_fed.client.rows_read import ByTable
from keras_fed.core.rows import Rows, as_matrix
from keras_fed.core.update import Change, GlobalTables, Key, RowBatch, Update, UpdateBatch, values_of, with_values
from keras_fed.engines.secure import crypto, vectors
from keras_fed.engines.secure.protocol import (
    Violation,
)
from keras_fed.engines.secure.vectors import (
    SumRequest,
    Values,
    VectorLayout,
    layout_of,
    union_name,
    withheld_name,
)
from keras_fed.privacy import clipped_sum, row_selection
from keras_fed.privacy.secret_random import SecretRandom

EXAMPLES, VOTES = "examples", "votes"  # names of parts
_COUNTS = 8  # how many counts of readers a member remembers


class Participant:
    """Computes one member's vector for each sum of one task.

    Args:
        rows: The rows that the member reads, by table.
        values: Computes the member's values when the sum "levels" is requested. That is when a worker trains.
        memory: Lasts between tasks of one kind. For each recent count of readers, by name, it has a digest of the rows
            that the member read then.
        shares: How many members' shares of the noise this one adds. In a simulation, one member adds them all.
    """

    def __init__(
        self, rows: ByTable, values: Callable[[SumRequest], Values], memory: dict[str, bytes], shares: int = 1
    ) -> None:
        self._rows, self._make_values, self._memory, self._shares = rows, values, memory, shares
        self._made: tuple[VectorLayout, Values] | None = None

    def add(self, step: SumRequest, vector: np.ndarray) -> None:
        """Adds this member's part of the requested sum to `vector`, or raises if the request is out of turn.

        The values are computed only once. Other sums can be requested again, when the server abandons one to hide a
        drop-out.
        """
        before = {"changed": self._changed, "count": self._count, "levels": self._levels}
        answer = (before if self._made is None else {"values": self._values}).get(step.name)
        if answer is None:
            raise Violation(f"it asks for the sum {step.name!r:.40} out of turn")
        answer(step, vector)

    def _changed(self, step: SumRequest, vector: np.ndarray) -> None:
        """Adds two flags: whether the rows differ from those in the named count, and whether the union lacks any."""
        unions = ((read.rows, step.arrays.get(union_name(table))) for table, read in self._rows.items())
        vector[0] += self._memory.get(step.fields["count"]) not in (None, self._digest())
        vector[1] += any(union is not None and not np.isin(rows, union).all() for rows, union in unions)

    def _count(self, step: SumRequest, vector: np.ndarray) -> None:
        """Adds 1 for each row that the member reads, and remembers which rows those were."""
        for table, size, apart in step.fields["tables"]:
            if (read := self._rows.get(table)) is not None:
                vector[read.rows] += 1
                if apart:
                    vector[size + read.real] += 1
            vector = vector[size * (1 + apart) :]
        self._memory[step.fields["count"]] = self._digest()
        for name in list(self._memory)[:-_COUNTS]:
            del self._memory[name]

    def _levels(self, step: SumRequest, vector: np.ndarray) -> None:
        """Computes the values, with any noise, and adds the votes for their orders of magnitude."""
        layout, values = layout_of(step), self._make_values(step)
        if self._shares and (noise := step.fields.get("noise")):
            random = SecretRandom(secrets.token_bytes(32))
            deviation = noise["deviation"] * self._shares**0.5
            values = layout.plus(values, noise["parts"], lambda shape: random.normal(shape, deviation))
        self._made = layout, values
        vector += vectors.votes(layout.levels(values))

    def _values(self, step: SumRequest, vector: np.ndarray) -> None:
        """Adds the values in fixed point, at the scales that the group has found."""
        assert self._made is not None
        (layout, values), levels = self._made, step.arrays["levels"]
        if (layout.levels(values) > levels).any():
            raise Violation("this member's values would overflow at the scale that it gives")
        withheld = {p.name: at for p in layout.parts if (at := step.arrays.get(withheld_name(p.name))) is not None}
        layout.add(vector, values, levels, withheld)

    def _digest(self) -> bytes:
        digest = hashlib.sha256()
        for table, read in sorted(self._rows.items()):
            for array in np.array([table, len(read.rows), len(read.real)]), read.rows, read.real:
                digest.update(np.asarray(array, np.int64).tobytes())
        return digest.digest()


class OutsideUnion(Exception):
    """A member's update has a row that is not in its group's union."""


def metric(number: int) -> str:
    """Returns the name of the part that holds the state of one metric."""
    return f"metrics.{number}"


def payload(key: Key) -> str:
    """Returns the name of the part that holds one payload."""
    return f"payload.{name_of(key)}"


def of_results(results: ClientResults, step: SumRequest, tables: GlobalTables) -> dict[Any, Values | OutsideUnion]:
    """Returns each client's values, weighted and clipped as the `Recipe` asks in the request for "levels"."""
    parts = {part.name: part for part in layout_of(step).parts}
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
    """Returns the updates with each change to these tables moved at random, by at most half its weight's last bit.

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
        stream = crypto.key_stream(digest.digest())
        moved[client] = Update({i: _with_noise(update[i], i, tables, stream) for i in positions})
    changes = UpdateBatch.of(moved, results.updates.examples).changes
    return dataclasses.replace(results.updates, changes={**results.updates.changes, **changes})


def _with_noise(change: Change, position: int, tables: GlobalTables, stream: Any) -> Change:
    """Returns one table's dithered change in float64. Entries that have not moved stay zero."""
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
    """Returns the clipped updates, and each client's vote for `AdaptiveClip`.

    Rows that are not `taking_part` are dropped first, so they do not count in the norm.
    """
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
    """Returns an error for each client whose update has a row outside the union."""
    found = {}
    for position, table in step.fields["tables"]:
        change = updates.changes[position]
        assert isinstance(change, RowBatch)
        missing = change.per_client(~np.isin(change.rows, step.arrays[union_name(table)]))
        for number in np.flatnonzero(missing).tolist():
            found[updates.clients[number]] = OutsideUnion(
                "an update transform moved rows that the client did not read, for which a secure sum has no place"
            )
    return found


def scores(table: int) -> str:
    """Returns the name of the part that holds one table's scores for `RowSelection`."""
    return f"scores.{table}"


def of_reading(rows: ByTable, step: SumRequest) -> Values:
    """Returns a member's scores for `RowSelection`. The request names each table's first candidate row."""
    places = {table: rows[table].real - first for table, first in step.fields["candidates"] if table in rows}
    places = {table: at[at >= 0] for table, at in places.items()}
    score = row_selection.coarse_score(sum(map(len, places.values())))
    return {scores(table): Rows(at, np.full(len(at), score)) for table, at in places.items()}
