"""Keeps a client's rows of several embedding tables in one array, end to end.

The optimizer then takes one step for them all, where it would take one per table. That gives the same result, since
the optimizer of a sparse table treats each row by itself.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from keras_fed.backends.common import optimizers
from keras_fed.backends.common.plan import ModelPlan, Table
from keras_fed.backends.contract import CompactTable
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.tensorflow.tracing.graph import is_row_gather
from keras_fed.data.columns import PackedTensor, starts_of
from keras_fed.plumbing import aligned

Bundles = Mapping[Table, Sequence[Table]]  # by its first table, the tables of each bundle


def of(plan: ModelPlan) -> Bundles:
    """Each sparse table is in one bundle, which may have no other."""
    found: dict[Hashable, list[Table]] = {}
    for table in plan.sparse_tables():
        found.setdefault(_treatment(plan, table) if is_plain(plan, table) else table, []).append(table)
    return {tables[0]: tables for tables in found.values()}


def singles(plan: ModelPlan) -> Bundles:
    return {table: [table] for table in plan.sparse_tables()}


def is_plain(plan: ModelPlan, table: Table) -> bool:
    """Whether the step does nothing with the table but look rows up, and hand the optimizer those rows' gradients."""
    assert plan.step is not None
    space, (weight, *others) = table.space, (plan.weights[i] for i in plan.positions(table))
    gradients = plan.step.gradients(weight.variable)
    return (
        not (others or weight.in_algorithm or space.scatters or space.totals or table.needs_norm)
        and all(value.node.type == "ReadVariableOp" for value in space.members)
        and all(is_row_gather(node) and ids.value.dtype.size >= 4 for node, ids in space.lookups.items())
        and all(gradient.indices is not None for gradient in gradients)
        and not (gradients and optimizers.stepping(plan.model.optimizer, weight.variable).clipnorm)
    )


def _treatment(plan: ModelPlan, table: Table) -> Hashable:
    """What must be the same for all tables of a bundle."""
    assert plan.step is not None
    (weight,) = table.weights
    steps = tuple(marker for marker, update in plan.step.updates.items() if any(g.weight is weight for g in update))
    optimizer = optimizers.stepping(plan.model.optimizer, weight) if steps else None
    return tuple(weight.shape[1:]), tf_internals.tf_variable(weight).dtype, steps, id(optimizer), bool(table.shrinks)


class BundledTables:
    """The compact tables of one call, with each bundle as one table under the name of its first.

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
        """The changes of the weights, with a bundle's divided among its tables."""
        divided = dict(changes)
        for first in self._places.keys() & changes.keys():
            divided |= {i: changes[first].take(places, axis=0) for i, places in self._places[first].items()}
        return dict(sorted(divided.items()))


def shifted(ids: PackedTensor, offsets: np.ndarray, client_starts: np.ndarray) -> PackedTensor:
    """With each client's offset added to its ids."""
    per_id = np.repeat(offsets.astype(ids.values.dtype), np.diff(ids.starts()[client_starts]))
    return PackedTensor(ids.values + per_id, ids.shapes)
