"""Refuses to send a large embedding table whole just because a step runs on the plain loop."""

from collections.abc import Callable
from typing import Any

import keras

from keras_fed import backends, keras_internals
from keras_fed.backends.common.plan import ModelPlan, num_bytes
from keras_fed.errors import ModelError

LARGE = 16_000_000  # bytes of a table that is refused
SIZEABLE = 1_000_000  # and of one that is worth tracing the step for each size of batch, if that keeps it sparse


def has_sizeable_weight(model: keras.Model) -> bool:
    return any(num_bytes(weight) >= SIZEABLE for weight in keras_internals.weights(model))


def check(plan: ModelPlan, plan_of_evaluation: Callable[[], ModelPlan | None]) -> None:
    """Raises if a plan for the plain loop has a large table that the user has not asked to be dense.

    Where the step could not be traced, the plan of evaluation tells which weights are tables, if that can be traced.
    """
    asked = plan.config.dense(plan.model)
    large = [weight for i, weight in enumerate(plan.weights) if weight.bytes >= LARGE and i not in asked]
    if not large:
        return
    tables = set(map(id, _tables(plan if plan.analysis else plan_of_evaluation() or plan)))
    for weight in (weight for weight in large if id(weight.variable) in tables):
        is_eager = backends.active().compiler.runs_eagerly(plan.model)
        fix = "Turn run_eagerly off" if is_eager else "Change the step so that this no longer holds"
        raise ModelError(
            f"Every client would get all {weight.bytes / 1e6:,.0f} MB of the table {weight.path!r} in each round, and "
            f"not just the rows that it reads, since {plan.why_plain}. {fix}, or ask for the whole table with "
            'aggregation="dense".'
        )


def _tables(plan: ModelPlan) -> list[Any]:
    """Returns the weights that a compiled step would keep sparse. Without an analysis, it goes by their layers."""
    if plan.analysis is not None:
        return [w for table in plan.tables if not (table.hidden_ids or table.moves_unread) for w in table.weights]
    widths = {spec.shape[-1:] for spec in plan.signature.specs.values() if spec.kind == "sparse"}
    embeddings = [layer for layer in keras_internals.layers(plan.model) if isinstance(layer, keras.layers.Embedding)]
    kernels = [weight.variable for weight in plan.weights if weight.shape[:1] in widths]
    return kernels + [weight for layer in embeddings for weight in layer.weights]
