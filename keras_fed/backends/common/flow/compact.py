"""Runs a flow graph on compact tables, which hold only the rows that one client reads."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keras_fed.backends.common.flow.graph import FlowGraph, Op, Value
from keras_fed.backends.common.flow.rows import RowFlow
from keras_fed.backends.common.sparsity import Table
from keras_fed.keras_internals import ops

# Runs an op on its inputs. If the last argument is not None, it is an axis of the outputs and the size that this axis
# now has, which an op with a shape among its parameters must be told.
Run = Callable[[Op, list[Any], tuple[int, Any] | None], Sequence[Any]]


def is_regrouped(table: Table, flow: RowFlow) -> bool:
    """Whether a trace has other lookups than the plan's, as one of an unrolled loop has for another length.

    The row finder then gives all its ids end to end in the place of the plan's first lookup, and leaves the rest empty.
    """
    return [len(ids.shape) for ids in flow.ids()] != [len(ids.shape) for ids in table.space.ids()]


class CompactGraph:
    """The ops that give the `wanted` values when each lookup is handed its ids as positions in a compact table.

    Args:
        spaces: The sparse tables, as `FlowAnalysis.spaces_for` finds them in this graph.

    Attributes:
        inputs: The inputs of the graph that these ops read.
    """

    def __init__(self, graph: FlowGraph, spaces: Mapping[Table, RowFlow], wanted: Sequence[Value]) -> None:
        self._spaces, self._wanted = {table: flow for table, flow in spaces.items() if flow.inputs}, wanted
        flows = self._spaces.values()
        self._by_ids = {op: flow for flow in flows for op in (*flow.lookups, *flow.scatters)}
        self._members = {value: flow for flow in flows for value in flow.members}
        self._guarded = {value for flow in flows for value in flow.may_not_be_finite()}
        live, self._ops = set(wanted), []
        for op in reversed(graph.ops):
            if op in graph.updates or op.has_effect or not live.isdisjoint(op.outputs):
                self._ops.append(op)
                live.update(value for i, value in enumerate(op.inputs) if i != 1 or op not in self._by_ids)
        self._ops.reverse()
        self.inputs = {value for value in live if value.op is None and value.constant is None}

    def __call__(self, given: Mapping[Value, Any], local: Mapping[Table, Sequence[Any]], run: Run) -> list[Any]:
        """Returns the wanted values. `local` has each lookup's ids, flat or not, as the row finder gives them."""
        known = dict(given)
        counts = {flow: given[flow.inputs[0]].shape[0] for flow in self._spaces.values()}
        positions = {flow: _by_lookup(table, flow, local[table]) for table, flow in self._spaces.items()}

        def read(value: Value) -> Any:
            return known[value] if value.constant is None else value.constant

        def renumbered(ids: Value, flow: RowFlow) -> Any:
            if ids in positions[flow] or ids.op is None:
                return positions[flow][ids]
            return run(ids.op, [renumbered(value, flow) for value in ids.op.inputs], None)[ids.op.outputs.index(ids)]

        for op in self._ops:
            by_ids, flow = self._by_ids.get(op), self._members.get(op.outputs[0]) if op.outputs else None
            inputs = [renumbered(v, by_ids) if by_ids and i == 1 else read(v) for i, v in enumerate(op.inputs)]
            results = run(op, inputs, (flow.members[op.outputs[0]], counts[flow]) if flow else None)
            known.update(zip(op.outputs, results, strict=True))
            for value in self._guarded.intersection(op.outputs) if flow else ():
                flow = self._members[value]
                known[value] = _zero_unread(known[value], flow.members[value], list(positions[flow].values()))
        return list(map(read, self._wanted))


def _by_lookup(table: Table, flow: RowFlow, local: Sequence[Any]) -> dict[Value, Any]:
    if is_regrouped(table, flow):
        rest, local = local[0].reshape(-1), []
        for ids in flow.ids():
            local, rest = [*local, rest[: math.prod(ids.shape)]], rest[math.prod(ids.shape) :]
    return {ids: part.reshape(ids.shape) for ids, part in zip(flow.ids(), local, strict=True)}


def _zero_unread(rows: Any, axis: int, positions: list[Any]) -> Any:
    """Sets the rows that this batch does not read to zero. No result depends on them, provided they are finite."""
    reads = ops.zeros((rows.shape[axis],), "int32")
    for ids in positions:
        reads = ops.scatter_update(reads, ids.reshape(-1, 1), ops.ones_like(ids.reshape(-1), "int32"))
    shape = [-1 if i == axis else 1 for i in range(len(rows.shape))]
    return ops.where(reads.reshape(shape) > 0, rows, ops.zeros_like(rows))
