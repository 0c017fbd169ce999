"""Checks, while a step runs, its labels and the ids that are not known before.

For an id out of range JAX reads NaN or another row, and for such a label its loss is zero.
"""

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
from keras_fed.backends.jax.tracing.primitives import classes_of

Ranges = Sequence[tuple[int, ...] | int]  # each the shape of a weight that ids go into, or a number of classes


def unchecked_ranges(plan: ModelPlan) -> Ranges:
    """Returns those of the labels, and of weights that are looked up in a branch or a loop, or by learned ids."""
    analysis: Any = plan.analysis
    checked = {ids for flow in analysis.spaces_for(plan).values() for ids in flow.ids()}
    checked |= {ids for _, ids in analysis.other_lookups(plan)}
    ops = [inner for op in analysis.graph.ops for inner in op.with_inner()]
    shapes = {op.inputs[0].shape for op in ops if op.role is Role.LOOKUP and op.inputs[1] not in checked}
    classes = {count for op in ops if (count := classes_of(op.name, op.params))}
    return [*sorted(shapes & {weight.shape for weight in plan.weights if not weight.sparse}), *sorted(classes)]


def none_wrong(ranges: Ranges) -> Any:
    """Returns, for each range, the lowest and the highest number that a client has used before its first step."""
    return jnp.zeros((len(ranges), 2), np.int32) if ranges else None


class CheckingRun(PaddedRun):
    """A `PaddedRun` whose `notes` are the lowest and the highest id or label that it uses in each of `ranges`."""

    ranges: Ranges = ()

    def _rule(self, op: Any) -> Callable[..., Any]:
        rule = super()._rule(op)
        is_lookup = op.primitive.name == "gather" and _must_be_inside(op)
        within = op.invars[0].aval.shape if is_lookup else classes_of(op.primitive.name, op.params)
        if within not in self.ranges:
            return rule

        def noting(op: Any, *inputs: Any) -> Any:
            read, at = self.zeroed(inputs[-1], op.invars[-1].aval.shape).astype(np.int32), self.ranges.index(within)
            self.notes = self.notes.at[at, 0].min(read.min(initial=0)).at[at, 1].max(read.max(initial=0))
            return rule(op, *inputs)

        return noting


def _must_be_inside(op: Any) -> bool:
    """Returns whether a gather picks rows, and does not say what an id out of range reads."""
    numbers, fill = op.params["dimension_numbers"], op.params["fill_value"]
    picks_rows = tuple(numbers.start_index_map) == tuple(numbers.collapsed_slice_dims) == (0,)
    return picks_rows and op.params["mode"] != lax.GatherScatterMode.CLIP and (fill is None or math.isnan(fill))


def check(plan: ModelPlan, ranges: Ranges, clients: Sequence[Any], notes: np.ndarray) -> None:
    """Raises a `DataError` if the notes of any of these clients have an id or a label out of range."""
    limits = [within if isinstance(within, int) else within[0] for within in ranges]
    for number, at, end in np.argwhere((notes < 0) | (notes >= np.array(limits)[:, None]))[:1].tolist():
        client, value, limit = clients[number], int(notes[number, at, end]), limits[at]
        if isinstance(ranges[at], int):
            raise diagnostics.label_out_of_range(client, value, limit)
        names = dict.fromkeys(repr(owner(plan.model, w.variable)) for w in plan.weights if w.shape == ranges[at])
        value -= (end == 0) * limit  # JAX has counted a negative one from the end
        raise diagnostics.id_out_of_range(client, "the model", value, f"layer {' or '.join(names)}", limit)
