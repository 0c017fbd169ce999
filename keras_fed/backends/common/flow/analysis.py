"""Reports what the ops of a flow graph do with each weight, in the terms of `backends/common/sparsity.py`."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from keras_fed import keras_internals
from keras_fed.backends.common.flow import rows
from keras_fed.backends.common.flow.graph import FlowGraph, Role, Value, ancestors
from keras_fed.backends.common.flow.rows import RowFlow
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.common.sparsity import IdOrigin, RowUses, Table, UnreadGradient, UnreadRows, sort_sums
from keras_fed.errors import ModelError


class FlowAnalysis:
    """The `StepAnalysis` of a flow graph. The `space` of its tables is a `RowFlow`.

    Args:
        step: The backend's trace, which only the backend looks into.
    """

    def __init__(self, graph: FlowGraph, step: Any) -> None:
        self.graph, self.step = graph, step
        self._inputs = {id(variable): value for value, variable in graph.variables.items()}
        self._gradients: dict[int, list[Value]] = {}
        for op, trained in graph.updates.items():
            for weight, gradient in zip(trained, op.inputs, strict=False):
                self._gradients.setdefault(id(weight), []).append(gradient)

    def optimized_variables(self) -> list[Any]:
        return [weight for trained in self.graph.updates.values() for weight in trained]

    def read_only_variables(self) -> list[Any]:
        return [v for v in self.graph.variables.values() if self.uses(v) and not self.assigns(v)]

    def has_gradient(self, variable: Any) -> bool:
        return id(variable) in self._gradients

    def assigns(self, variable: Any) -> bool:
        """Whether the step writes to the variable, other than by leaving it as the optimizer did."""
        if (start := self._inputs.get(id(variable))) is None or (end := self.graph.final.get(start, start)) is start:
            return False
        updates = self.graph.updates.items()
        return not any(w is variable and op.outputs[i] is end for op, trained in updates for i, w in enumerate(trained))

    def changes(self, variable: Any) -> bool:
        counted = any(variable is counter for counter in self.graph.counters.values())
        return counted or self.has_gradient(variable) or self.assigns(variable)

    def uses(self, variable: Any) -> bool:
        if (value := self._inputs.get(id(variable))) is None:
            return False
        returned = [
            *self.graph.outputs.values(),
            *(end for start, end in self.graph.final.items() if start is not value),
        ]
        return any(op.role is not Role.UPDATE for op in value.users) or value in returned or self.assigns(variable)

    def row_uses(self, weight: Any, weights: list[Any]) -> RowUses:
        flow = rows.follow(self.graph, weight, weights)
        whole_use = next(iter(flow.whole_uses), None)
        return RowUses(flow, flow.weights, bool(flow.lookups), bool(flow.loops), flow.written, whole_use)

    def seeds_behind(self, values: Iterable[Value]) -> dict[Value, Value]:
        """Returns the seed generators that these values depend on, now or in a later step, each with its next state."""
        values = list(values)
        states = [value for value, v in self.graph.variables.items() if keras_internals.is_seed_state(v)]
        found: dict[Value, Value] = {}
        while more := ancestors([*values, *found.values()]).intersection(states) - found.keys():
            found.update({state: self.graph.final.get(state, state) for state in states if state in more})
        return found

    def id_origin(self, uses: RowUses) -> IdOrigin:
        return self._origin(uses.space.ids())

    def _origin(self, ids: list[Value]) -> IdOrigin:
        graph, seeds = self.graph, self.seeds_behind(ids)
        sources = ancestors([*ids, *seeds.values()])
        ops = [inner for op in graph.needed(sources) for inner in op.with_inner()]
        return IdOrigin(
            columns=graph.columns(ids),
            variables=[v for value, v in (graph.variables | graph.counters).items() if value in sources - seeds.keys()],
            drawn=bool(seeds) or any(op.role is Role.DRAW for op in ops),
            unseeded_op=next((op.name for op in ops if op.role is Role.UNSEEDED_DRAW), None),
            changing_vocabulary=False,
            unrepeatable_op=next((op.name for op in ops if op.role is Role.UNREPEATABLE), None),
            known_rank=True,
        )

    def unread_rows(self, uses: RowUses) -> UnreadRows:
        flow: RowFlow = uses.space
        in_norm, in_other_sum = sort_sums((flow.forms[op.inputs[0]], op.role is Role.NORM) for op in flow.totals)
        gradients = {
            id(weight): UnreadGradient.of(weight, map(flow.forms.__getitem__, self._gradients[id(weight)]))
            for weight in flow.weights
            if self.has_gradient(weight)
        }
        follows_ids = all(map(flow.is_read, flow.scatters.values()))
        return UnreadRows(gradients, in_norm, in_other_sum, next(iter(flow.opaque), None), follows_ids)

    def densified_inputs(self, sparse: Collection[str]) -> list[str]:
        dense = [op.outputs[0] for op in self.graph.ops if op.role is Role.DENSIFY and op.outputs[0].dtype != "bool"]
        return [name for name in self.graph.columns(dense) if name in sparse]

    def sparse_id_lists(self) -> set[str]:
        graph = self.graph

        def reads_weights(value: Value) -> bool:
            return any("float" in keras_internals.dtype_of(variable).name for variable in graph.sources([value]))

        parts: dict[str, list[Value]] = {}
        for value, name in graph.batch.items():
            parts.setdefault(name, []).append(value)
        values = {found[1]: name for name, found in parts.items() if len(found) == 3}  # indices, values and shape
        lookups = [op.inputs for op in graph.ops if op.role is Role.LOOKUP] if values else []
        ids = [
            i
            for table, i, *_ in lookups
            if reads_weights(table) and not graph.columns([table]) and not reads_weights(i)
        ]
        return {values[value] for value in ancestors(ids) if value in values}

    def other_lookups(self, plan: ModelPlan) -> list[tuple[Any, Value]]:
        """Returns the weight and ids of each lookup that `spaces_for` leaves out, if the data alone gives the ids."""
        found = {id(weight) for table in plan.tables if not table.hidden_ids for weight in table.weights}
        lookups = [op.inputs[:2] for op in self.graph.ops if op.role is Role.LOOKUP]
        result = []
        for table, ids in (*lookups, *self.graph.inner_lookups):
            while table.op and (operands := rows.operands_along(table.op, 0)) and table.op.role is not Role.LOOKUP:
                table = next((value for value, axis in operands if axis == 0), Value((), ""))
            if table in self.graph.variables and id(self.graph.variables[table]) not in found:
                origin = self._origin([ids])
                if origin.columns and not (origin.variables or origin.unseeded_op or origin.unrepeatable_op):
                    result.append((self.graph.variables[table], ids))
        return result

    def spaces_for(self, plan: ModelPlan) -> dict[Table, RowFlow]:
        """Returns the rows of the plan's tables in this trace, which may be of another batch shape than the plan's.

        Tables with hidden ids are left out. Raises a `ModelError` if the plan does not hold for this trace.
        """
        tables, first = [table for table in plan.tables if not table.hidden_ids], plan.analysis
        if first is self or not isinstance(first, FlowAnalysis):
            return {table: table.space for table in tables}
        weights, spaces = [weight.variable for weight in plan.weights], {}
        for weight in plan.weights:
            if plan.training and not weight.changes and self.changes(weight.variable):
                raise _depends_on_shape(weight.variable)
        for table in tables:
            if id(table.weights[0]) not in self._inputs:
                spaces[table] = RowFlow()
                continue
            uses = self.row_uses(table.weights[0], weights)
            if not self._facts(uses, table) <= first._facts(first.row_uses(table.weights[0], weights), table):
                raise _depends_on_shape(table.weights[0])
            spaces[table] = uses.space
        return spaces

    def _facts(self, uses: RowUses, table: Table) -> set[Any]:
        """Returns all that the step does with a table that could stand in the way of its plan."""
        origin, unread = self.id_origin(uses), self.unread_rows(uses)
        flags: list[Any] = [uses.looked_up_in_loop, origin.drawn, origin.unseeded_op, origin.unrepeatable_op]
        facts = {("source", id(variable)) for variable in origin.variables}
        if not table.moves_unread:
            flags += [
                uses.whole_use,
                uses.written,
                unread.in_other_sum,
                unread.opaque_op,
                not unread.gradient_follows_ids,
            ]
            facts |= {("weight", id(weight)) for weight in uses.weights} | {("norm", key) for key in unread.in_norm}
            facts |= {(form.name, key) for key, form in unread.gradients.items() if form is not UnreadGradient.ZERO}
        return facts | {("flag", i) for i, flag in enumerate(flags) if flag}


def _depends_on_shape(variable: Any) -> ModelError:
    return ModelError(
        f"The step treats the weight {keras_internals.path(variable)!r} differently for batches of different shapes, "
        "so no one plan holds for all of them. Remove the branch on the shape, or pass run_eagerly=True."
    )
