"""Refuses to send a large table whole just because a step runs on the plain loop."""

import contextlib
from typing import Any

import keras

from keras_fed import keras_internals
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.tensorflow.loops.plain_loop import runs_eagerly
from keras_fed.backends.tensorflow.sparsity import analysis
from keras_fed.backends.tensorflow.tracing import trace
from keras_fed.errors import ModelError

LARGE = 16_000_000  # bytes of a table that is refused
SIZEABLE = 1_000_000  # and of one that is worth tracing the step for each size of batch, if that keeps it sparse


def has_sizeable_weight(model: keras.Model) -> bool:
    variables = map(keras_internals.storage, keras_internals.weights(model))
    return any(variable.shape.num_elements() * variable.dtype.size >= SIZEABLE for variable in variables)


def check(plan: ModelPlan) -> None:
    """Raises if a plan for the plain loop has a large table that the user has not asked to be dense."""
    asked = plan.config.dense(plan.model)
    large = [weight for i, weight in enumerate(plan.weights) if weight.bytes >= LARGE and i not in asked]
    tables = set(map(id, _tables(plan))) if large else set()
    for weight in (weight for weight in large if id(weight.variable) in tables):
        fix = "Turn run_eagerly off" if runs_eagerly(plan.model) else "Change the step so that this no longer holds"
        raise ModelError(
            f"Every client would get all {weight.bytes / 1e6:,.0f} MB of the table {weight.path!r} in each round, and "
            f"not just the rows that it reads, since {plan.why_plain}. {fix}, or ask for the whole table with "
            'aggregation="dense".'
        )


def _tables(plan: ModelPlan) -> list[Any]:
    """The weights that a compiled step would keep sparse. Without a trace of the step, that of evaluation tells."""
    model, signature = plan.model, plan.signature
    if plan.step is None:
        with contextlib.suppress(trace.Untraceable):
            plan = analysis.from_step(model, signature, trace.trace(model, signature, False, bool), False, plan.config)
    if plan.step is not None:
        return [w for table in plan.tables if not (table.hidden_ids or table.moves_unread) for w in table.weights]
    widths = {spec.shape[-1:] for spec in signature.specs.values() if spec.kind == "sparse"}
    embeddings = [layer for layer in keras_internals.layers(model) if isinstance(layer, keras.layers.Embedding)]
    kernels = [weight.variable for weight in plan.weights if weight.shape[:1] in widths]
    return kernels + [weight for layer in embeddings for weight in layer.weights]
