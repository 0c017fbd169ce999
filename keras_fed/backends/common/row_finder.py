"""Finds, from batches alone, the rows of each embedding table that clients read, and checks that those rows exist."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_fed.backends.common import diagnostics
from keras_fed.backends.common.plan import ModelPlan, owner
from keras_fed.backends.common.sparsity import Table
from keras_fed.data.batches.packed_batches import PackedBatches
from keras_fed.data.columns import PackedTensor, starts_of
from keras_fed.errors import DataError
from keras_fed.plumbing import sorting

EXACT_UP_TO = {"float32": 2**24, "float16": 2**11, "bfloat16": 2**8}  # where a type starts to skip whole numbers


@dataclasses.dataclass(frozen=True)
class TableReads:
    """The rows of one embedding table that several clients read."""

    rows: np.ndarray  # each client's, sorted
    starts: np.ndarray  # where each client's rows start, and the end
    local: list[PackedTensor]  # per lookup, its ids as positions among the client's rows
    real: np.ndarray | None = None  # False for a row that only our padding reads

    def owners(self) -> np.ndarray:
        """Returns the number of the client that each entry of `rows` belongs to."""
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))


class FoundIds(NamedTuple):
    """The ids that a model computes from some batches. Lookups go by any key that the backend likes.

    Attributes:
        values: For each lookup, and for each tensor of floats that the model turns into ids.
        inputs: The parts of the batches that they were computed from.
    """

    values: dict[Any, PackedTensor]
    inputs: Sequence[PackedTensor]


class RowFinder(abc.ABC):
    """Turns batches into the rows that they read. A backend's subclass runs the part of the step that computes ids.

    Args:
        columns: The columns that batches will be packed with.

    Attributes:
        tables: The tables whose ids can be known before training.
        lookups: The keys of each such table's lookups. The subclass fills it in.
        floats: The keys of the tensors of floats that become ids. The subclass fills it in.
    """

    def __init__(self, plan: ModelPlan, columns: Sequence[str]) -> None:
        self._plan, self._columns = plan, columns
        self.tables = [table for table in plan.tables if not table.hidden_ids]
        self.lookups: dict[Table, list[Any]] = {}
        self.floats: list[Any] = []

    @abc.abstractmethod
    def _ids(self, batches: PackedBatches, replica: int) -> FoundIds:
        """Computes the ids as the clients' steps will, random draws included."""

    @abc.abstractmethod
    def _columns_behind(self, key: Any) -> list[str]:
        """Returns the columns of the data that these ids are computed from."""

    @property
    def has_ids(self) -> bool:
        """Whether `find` has anything to find or to check."""
        return bool(self.tables)

    def find(self, batches: PackedBatches, mark_padding: bool = False, replica: int = 0) -> dict[Table, TableReads]:
        """Returns the rows that each client reads. Calls that run at once each need a `replica` of their own."""
        if not self.has_ids:
            return {}
        found = self._ids(batches, replica)
        self._check(batches, found)
        reads = self._by_table(batches, found)
        if mark_padding and batches.is_padded():
            unpadded = PackedBatches.pack(batches.group, self._plan.signature, self._columns, real_padding=True)
            unpadded = dataclasses.replace(unpadded, first_step=batches.first_step)
            # As a replica of its own, since the next piece goes on with the seed generators of each.
            for table, real in self._by_table(unpadded, self._ids(unpadded, -1 - replica)).items():
                keys = [r.owners() * table.rows + r.rows for r in (reads[table], real)]
                reads[table] = dataclasses.replace(reads[table], real=np.isin(*keys))
        return reads

    def _by_table(self, batches: PackedBatches, found: FoundIds) -> dict[Table, TableReads]:
        """Renumbers each table's ids, once for tables that share them, as one of factors and one of biases often do."""
        done: dict[Any, TableReads] = {}
        reads, client_starts = {}, batches.client_starts()
        for table in self.tables:
            parts = [found.values[key] for key in self.lookups[table]]
            same = tuple((a.dtype, a.shape, a.tobytes()) for part in parts for a in part) if self.tables[1:] else ()
            if same not in done:
                done[same] = _renumber(parts, client_starts, table.rows)
            reads[table] = done[same]
        return reads

    def _check(self, batches: PackedBatches, found: FoundIds) -> None:
        for key in self.floats:
            self._check_exact(batches, key, found.values[key])
        for table, keys in self.lookups.items():
            for key in keys:
                self._check_range(batches, table.weights[0], key, found.values[key], found.inputs)

    def _check_exact(self, batches: PackedBatches, key: Any, part: PackedTensor) -> None:
        """Raises if floats that become ids are too large to tell neighbouring ids apart."""
        limit = EXACT_UP_TO[part.values.dtype.name]
        if (large := np.abs(part.values) >= limit).any():
            at = int(large.argmax())
            raise DataError(
                f"Client {_client_at(batches, part, at)!r}: {self._source(key)} has an id of about "
                f"{float(part.values[at]):.0f} that passes through {part.values.dtype.name}, where whole numbers "
                f"from {limit} on turn into their neighbours. Pass integers, and declare the keras.Input with "
                'dtype="int64".'
            )

    def _check_range(
        self, batches: PackedBatches, weight: Any, key: Any, part: PackedTensor, inputs: Sequence[PackedTensor]
    ) -> None:
        """Raises if the weight has no row for one of these ids, which were computed from the `inputs`."""
        rows = weight.shape[0]
        if not len(part.values) or (part.values.min() >= 0 and part.values.max() < rows):
            return
        at = int(((part.values < 0) | (part.values >= rows)).argmax())
        value = int(part.values[at])
        if value < 0 and any((p.values == value - rows).any() for p in inputs if p.values.dtype.kind in "if"):
            value -= rows  # Keras 3 has counted it from the end
        holder = f"layer {owner(self._plan.model, weight)!r}"
        raise diagnostics.id_out_of_range(_client_at(batches, part, at), self._source(key), value, holder, rows)

    def _source(self, key: Any) -> str:
        return " or ".join(self._columns_behind(key)) or "the model"


def _client_at(batches: PackedBatches, part: PackedTensor, position: int) -> object:
    ends = part.starts()[batches.client_starts()[1:]]
    return batches.group[int(np.searchsorted(ends, position, side="right"))].client


def _renumber(parts: list[PackedTensor], client_starts: np.ndarray, rows: int) -> TableReads:
    clients = np.arange(len(client_starts) - 1)
    owners = np.concatenate([np.repeat(clients, np.diff(part.starts()[client_starts])) for part in parts])
    keys, positions = sorting.unique(owners * rows + np.concatenate([part.values for part in parts]))
    starts = np.searchsorted(keys, np.arange(len(client_starts)) * rows)
    local = positions - starts[owners]
    cuts = starts_of([len(part.values) for part in parts])
    renumbered = [
        PackedTensor(local[cuts[i] : cuts[i + 1]].astype(p.values.dtype), p.shapes) for i, p in enumerate(parts)
    ]
    return TableReads(keys - np.repeat(clients * rows, np.diff(starts)), starts, renumbered)
