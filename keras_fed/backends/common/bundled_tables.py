"""Keeps a client's rows of several embedding tables in one array, end to end. Such tables are a *bundle*.

The optimizer then takes one step for them all, where it would take one per table. That gives the same result, since
the optimizer of a sparse table treats each row by itself. Each backend decides which tables can share a bundle.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from keras_fed.backends.common.sparsity import Table
from keras_fed.backends.contract import CompactTable
from keras_fed.data.columns import PackedTensor, starts_of
from keras_fed.plumbing import aligned

Bundles = Mapping[Table, Sequence[Table]]  # the tables of each bundle, by its first table

_SMALLEST_LEVEL, _GROWTH = 64, 4  # a padded table has room for the ids of 64, 256, 1024, ... examples


class BundledTables:
    """The compact tables of one call, with each bundle joined into one table under the key of its first.

    Args:
        client_starts: The first batch of each client, and the end.
    """

    def __init__(self, bundles: Bundles, tables: Mapping[Table, CompactTable], client_starts: np.ndarray) -> None:
        self._places: dict[int, dict[int, np.ndarray]] = {}  # by first weight and by weight: where its rows went
        self.tables = {
            first: self._join([tables[table] for table in bundle], client_starts) if bundle[1:] else tables[first]
            for first, bundle in bundles.items()
        }

    def _join(self, members: Sequence[CompactTable], client_starts: np.ndarray) -> CompactTable:
        counts = np.diff([member.starts for member in members])  # by table and client
        offsets, starts = counts.cumsum(axis=0) - counts, starts_of(counts.sum(axis=0))
        ((first, like),) = members[0].values.items()
        joined = aligned.shareable((starts[-1], *like.shape[1:]), like.dtype)
        local, places = [], self._places.setdefault(first, {})
        for member, count, offset in zip(members, counts, offsets, strict=True):
            ((position, values),) = member.values.items()
            places[position] = np.arange(len(values)) + np.repeat(starts[:-1] + offset - member.starts[:-1], count)
            joined[places[position]] = values
            local += [shifted(part, offset, client_starts) for part in member.local]
        return CompactTable(starts, local, {first: joined}, members[0].rows[:0])

    def split(self, changes: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
        """Returns the changes of the weights, with each bundle's change divided among its tables."""
        divided = dict(changes)
        for first in self._places.keys() & changes.keys():
            divided |= {i: changes[first].take(places, axis=0) for i, places in self._places[first].items()}
        return dict(sorted(divided.items()))


def shifted(ids: PackedTensor, offsets: np.ndarray, client_starts: np.ndarray) -> PackedTensor:
    """Returns the ids with each client's offset added to them."""
    per_id = np.repeat(offsets.astype(ids.values.dtype), np.diff(ids.starts()[client_starts]))
    return PackedTensor(ids.values + per_id, ids.shapes)


def capacities(
    rows: Mapping[Table, np.ndarray], ids_per_example: Mapping[Table, float], bundles: Bundles
) -> list[np.ndarray]:
    """Returns, for each bundle, the number of rows to which each client's copy is padded.

    XLA compiles once per shape, so there are only a few capacities, and a client has the same level for all tables.
    """
    examples = functools.reduce(np.maximum, (n / ids_per_example[t] for t, n in rows.items()), np.ones(1))
    level = _SMALLEST_LEVEL * _GROWTH ** np.maximum(np.ceil(np.log2(examples / _SMALLEST_LEVEL) / np.log2(_GROWTH)), 0)
    most = {first: sum(table.rows + 1 for table in bundle) for first, bundle in bundles.items()}
    room = {table: np.minimum(np.ceil(level * ids_per_example[table]), most[table]) for table in rows}
    return [np.maximum(room[table], count).astype(np.int64) for table, count in rows.items()]
