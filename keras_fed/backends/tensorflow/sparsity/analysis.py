"""Reports what the ops of a traced step do with each weight, in the terms of `backends/common/sparsity.py`."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any

import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.backends.common.sparsity import IdOrigin, OpName, RowUses, UnreadGradient, UnreadRows, sort_sums
from keras_fed.backends.tensorflow.sparsity import drawn_ids, row_analysis
from keras_fed.backends.tensorflow.sparsity.row_analysis import Ids, RowSpace
from keras_fed.backends.tensorflow.tracing.graph import Node, Output, is_row_gather
from keras_fed.backends.tensorflow.tracing.trace import TracedStep


@dataclasses.dataclass(eq=False)
class GraphAnalysis:
    """The `StepAnalysis` of a TensorFlow graph."""

    step: TracedStep

    def optimized_variables(self) -> list[Any]:
        return [gradient.weight for update in self.step.updates.values() for gradient in update]

    def read_only_variables(self) -> list[Any]:
        step = self.step
        state = keras_internals.optimizer_variables(step.optimizer.optimizer) if step.optimizer else ()
        of_optimizer = {id(keras_internals.storage(variable)) for variable in state}
        return [v for v in step.variables.values() if not step.assigns(v) and id(v) not in of_optimizer]

    def has_gradient(self, variable: Any) -> bool:
        return bool(self.step.gradients(variable))

    def changes(self, variable: Any) -> bool:
        return self.step.changes(variable)

    def uses(self, variable: Any) -> bool:
        handle = self.step.handle(variable)
        return handle is not None and bool(handle.users)

    def row_uses(self, weight: Any, weights: list[Any]) -> RowUses:
        space = row_analysis.explore(self.step, weight, weights)
        handles = [handle for handle in map(self.step.handle, space.weights) if handle]
        uses = space.whole_uses
        writes = [node for node in uses if node.type.startswith(("Assign", "Resource")) and node.has_effect]
        loops = [node for node in uses for h in handles if h in node.inputs and row_analysis.looks_up_inside(node, h)]
        others = [node for node in uses if node not in writes and node not in loops]
        others.sort(key=lambda node: "gradient" in node.name)  # users know the ops of the forward pass
        return RowUses(space, space.weights, bool(space.lookups), bool(loops), bool(writes), _first(others))

    def id_origin(self, uses: RowUses) -> IdOrigin:
        step, ids = self.step, [ids.value for ids in uses.space.ids()]
        ancestors, sources = step.graph.ancestors(ids), drawn_ids.sources(step, ids)
        inputs = [node.outputs[0] for node in sources if node.type == "Input"]
        # Loops and branches count as stateful even where they only assert something.
        effects = [
            n for n in sources if n.has_effect and not (n.type.endswith(("While", "If")) or drawn_ids.draws([n]))
        ]
        unrepeatable = [node.type for node in effects if node not in drawn_ids.advances(step, sources)]
        unrepeatable += [kind for kind in drawn_ids.op_types(sources) if "PyFunc" in kind or kind == "Timestamp"]
        return IdOrigin(
            columns=step.columns(ancestors),
            variables=[
                step.variables[v] for v in inputs if v in step.variables and not drawn_ids.is_seed_state(step, v)
            ],
            drawn=bool(drawn_ids.draws(ancestors)),
            unseeded_op=min(drawn_ids.unrepeatable(sources), default=None),
            changing_vocabulary=any(u.type.startswith("LookupTable") and u.has_effect for v in inputs for u in v.users),
            unrepeatable_op=next(iter(unrepeatable), None),
            known_rank=all(value.shape is not None for value in ids),
        )

    def unread_rows(self, uses: RowUses) -> UnreadRows:
        step, space = self.step, uses.space
        in_norm, in_other_sum = sort_sums((space.members[n.inputs[0]], n.type == "L2Loss") for n in space.totals)
        gradients = {id(w): self._unread_gradient(space, w) for w in space.weights if step.gradients(w)}
        sliced = [Ids(g.indices) for weight in space.weights for g in step.gradients(weight) if g.indices is not None]
        follows_ids = all(map(space.is_read, [*space.scatters.values(), *sliced]))
        return UnreadRows(gradients, in_norm, in_other_sum, _first(space.opaque), follows_ids)

    def _unread_gradient(self, space: RowSpace, weight: Any) -> UnreadGradient:
        dense = (gradient.values for gradient in self.step.gradients(weight) if gradient.indices is None)
        return UnreadGradient.of(weight, map(space.members.__getitem__, dense))

    def densified_inputs(self, sparse: Collection[str]) -> list[str]:
        step, found = self.step, []
        for node in step.graph.nodes:
            if node.type in ("SparseToDense", "SparseTensorDenseAdd") and node.outputs[0].dtype != tf.bool:
                found += [name for name in step.columns(step.graph.ancestors(node.inputs[:1])) if name in sparse]
        return list(dict.fromkeys(found))

    def sparse_id_lists(self) -> set[str]:
        step = self.step

        def reads_weights(nodes: list[Node]) -> bool:
            variables = (step.variables.get(node.outputs[0]) for node in nodes if node.type == "Input")
            return any(variable is not None and variable.dtype.is_floating for variable in variables)

        parts: dict[str, list[Output]] = {}
        for value, name in step.batch.items():
            parts.setdefault(name, []).append(value)
        values = {found[1].node: name for name, found in parts.items() if len(found) == 3}  # indices, values and shape
        names: set[str] = set()
        for node in step.graph.nodes:
            if is_row_gather(node) or node.type in row_analysis.SEGMENT_READS:
                table, ids = (step.graph.ancestors([value]) for value in node.inputs[:2])
                if reads_weights(table) and not step.columns(table) and not reads_weights(ids):
                    names.update(values[source] for source in ids if source in values)
        return names


def _first(nodes: list[Node]) -> OpName | None:
    return OpName(nodes[0].name, nodes[0].type) if nodes else None
