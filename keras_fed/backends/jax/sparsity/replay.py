"""Replays a traced step on compact tables, which hold only the rows that one client reads."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from keras_fed.backends.common.flow.compact import CompactGraph, is_regrouped
from keras_fed.backends.common.flow.graph import Op
from keras_fed.backends.common.flow.rows import RowFlow
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.common.sparsity import Table
from keras_fed.backends.jax.tracing import primitives
from keras_fed.backends.jax.tracing.recording import spec_of
from keras_fed.backends.jax.tracing.trace import JaxprStep

Arrays = dict[int, Any]  # by the `id` of a variable
# Takes gradients and the present values of their weights. Returns the new values, and the optimizer's counters by name.
Update = Callable[[Arrays, Arrays], tuple[Arrays, Mapping[str, Any]]]


class CompactStep:
    """A step as a pure function, in which the plan's sparse tables may have any number of rows.

    Args:
        step: The plan's step, or one that its `for_shapes` gave.

    Attributes:
        id_specs: For each sparse table, the ids of each lookup, in the order of `CompactTable.local`.
    """

    def __init__(self, step: JaxprStep, plan: ModelPlan) -> None:
        self.step, graph = step, step.graph
        spaces = {table: flow for table, flow in step.analysis.spaces_for(plan).items() if not table.why_dense}
        self._compact = CompactGraph(graph, spaces, [*graph.final.values(), *graph.outputs.values()])
        self.id_specs = {table: _id_specs(table, flow) for table, flow in spaces.items()}

    def __call__(
        self,
        values: Arrays,
        counters: Mapping[str, Any],
        parts: Sequence[Any],
        ids: Mapping[Table, Sequence[Any]],
        update: Update,
    ) -> tuple[Arrays, dict[str, Any]]:
        """Returns the values of the variables after the step, and its logs. `update` acts for the optimizer."""
        step, graph = self.step, self.step.graph
        given = dict(zip(graph.batch, parts, strict=True))
        given |= {value: values[id(v)] for value, v in graph.variables.items() if id(v) in values}
        given |= dict(zip(graph.counters, self._counters(counters), strict=True))

        def run(op: Op, inputs: list[Any], resized: tuple[int, Any] | None) -> Sequence[Any]:
            if op not in graph.updates:
                return primitives.run(op, inputs, resized)
            keys = list(map(id, graph.updates[op]))
            new, after = update(
                dict(zip(keys, inputs, strict=False)), dict(zip(keys, inputs[len(keys) :], strict=False))
            )
            return [*map(new.__getitem__, keys), *self._counters(after)]

        results = iter(self._compact(given, ids, run))
        after = {id(graph.variables[start]): next(results) for start in graph.final}
        return {**values, **after}, dict(zip(step.logs, results, strict=True))

    def _counters(self, given: Mapping[str, Any]) -> list[Any]:
        """Returns a value for each counter of the step. One that the client's optimizer lacks stays as it began."""
        return [given.get(name, counter.value) for name, counter in self.step.counters.items()]


def _id_specs(table: Table, flow: RowFlow) -> list[jax.ShapeDtypeStruct]:
    if not is_regrouped(table, flow):
        return list(map(spec_of, flow.ids()))
    counts = [sum(math.prod(ids.shape) for ids in flow.ids()), *[0] * len(table.space.ids())]
    return [
        jax.ShapeDtypeStruct((count, *[1] * (len(ids.shape) - 1)), ids.dtype)
        for count, ids in zip(counts, table.space.ids(), strict=False)
    ]
