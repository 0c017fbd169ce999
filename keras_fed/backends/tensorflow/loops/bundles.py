"""Decides from a traced step which sparse tables can share one array. See `common/bundled_tables.py`."""

from __future__ import annotations

from collections.abc import Hashable

from keras_fed.backends.common import optimizers
from keras_fed.backends.common.bundled_tables import Bundles
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.common.sparsity import Table
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.tensorflow.tracing.graph import is_row_gather


def of(plan: ModelPlan) -> Bundles:
    """Groups the plan's sparse tables into bundles. A table that cannot share an array is a bundle by itself."""
    found: dict[Hashable, list[Table]] = {}
    for table in plan.sparse_tables():
        found.setdefault(_treatment(plan, table) if is_plain(plan, table) else table, []).append(table)
    return {tables[0]: tables for tables in found.values()}


def singles(plan: ModelPlan) -> Bundles:
    """Puts each sparse table into a bundle of its own."""
    return {table: [table] for table in plan.sparse_tables()}


def is_plain(plan: ModelPlan, table: Table) -> bool:
    """Returns whether the step only looks rows of the table up, and hands their gradients to the optimizer."""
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
    """Returns what must be the same for all tables of a bundle."""
    assert plan.step is not None
    (weight,) = table.weights
    steps = tuple(marker for marker, update in plan.step.updates.items() if any(g.weight is weight for g in update))
    optimizer = optimizers.stepping(plan.model.optimizer, weight) if steps else None
    return tuple(weight.shape[1:]), tf_internals.tf_variable(weight).dtype, steps, id(optimizer), bool(table.shrinks)
