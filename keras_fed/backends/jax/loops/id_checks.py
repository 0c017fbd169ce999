"""Checks, while a step runs, the ids that are not known before. For one out of range, JAX reads NaN or another row."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from keras_fed.backends.common import diagnostics
from keras_fed.backends.common.flow.graph import Role
from keras_fed.backends.common.plan import ModelPlan, owner
from keras_fed.backends.jax.loops.padded_run import PaddedRun

Shapes = Sequence[tuple[int, ...]]


def unchecked_shapes(plan: ModelPlan) -> Shapes:
    """Returns the shapes of the weights that are looked up in a branch or a loop, or by ids that are learned."""
    analysis: Any = plan.analysis
    checked = {ids for flow in analysis.spaces_for(plan).values() for ids in flow.ids()}
    checked |= {ids for _, ids in analysis.other_lookups(plan)}
    lookups = (inner.inputs for op in analysis.graph.ops for inner in op.with_inner() if inner.role is Role.LOOKUP)
    shapes = {table.shape for table, ids in lookups if ids not in checked}
    return sorted(shapes & {weight.shape for weight in plan.weights if not weight.sparse})


def none_wrong(shapes: Shapes) -> Any:
    """Returns, for each shape, the lowest and the highest id that a client has read before its first step."""
    return jnp.zeros((len(shapes), 2), np.int32) if shapes else None


class CheckingRun(PaddedRun):
    """A `PaddedRun` whose `notes` are the lowest and the highest id that it reads in arrays of each of `shapes`."""

    shapes: Shapes = ()

    def _rule(self, op: Any) -> Callable[..., Any]:
        rule = super()._rule(op)
        if op.primitive.name != "gather" or op.invars[0].aval.shape not in self.shapes or not _must_be_inside(op):
            return rule

        def gather(op: Any, array: Any, ids: Any) -> Any:
            read, at = self.zeroed(ids, op.invars[1].aval.shape).astype(np.int32), self.shapes.index(array.shape)
            self.notes = self.notes.at[at, 0].min(read.min(initial=0)).at[at, 1].max(read.max(initial=0))
            return rule(op, array, ids)

        return gather


def _must_be_inside(op: Any) -> bool:
    """Returns whether a gather picks rows, and does not say what an id out of range reads."""
    numbers, fill = op.params["dimension_numbers"], op.params["fill_value"]
    picks_rows = tuple(numbers.start_index_map) == tuple(numbers.collapsed_slice_dims) == (0,)
    return picks_rows and op.params["mode"] != lax.GatherScatterMode.CLIP and (fill is None or math.isnan(fill))


def check(plan: ModelPlan, shapes: Shapes, clients: Sequence[Any], notes: np.ndarray) -> None:
    """Raises a `DataError` if the notes of any of these clients have an id out of range."""
    rows = np.array([shape[:1] for shape in shapes])
    for number, at, end in np.argwhere((notes < 0) | (notes >= rows))[:1].tolist():
        names = dict.fromkeys(repr(owner(plan.model, w.variable)) for w in plan.weights if w.shape == shapes[at])
        value = int(notes[number, at, end]) - (end == 0) * shapes[at][0]  # JAX has counted a negative one from the end
        raise diagnostics.id_out_of_range(
            clients[number], "the model", value, f"layer {' or '.join(names)}", shapes[at][0]
        )
