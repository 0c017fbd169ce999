"""Decides from the ops of a step whether XLA runs it, so that the choice never depends on timing."""

from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.tensorflow.loops import safe_ops
from keras_fed.backends.tensorflow.rewrites import conv_rewrite, recurrences
from keras_fed.backends.tensorflow.sparsity import drawn_ids
from keras_fed.backends.tensorflow.tracing import randomness
from keras_fed.backends.tensorflow.tracing.graph import Node

_MAX_NODES, _MAX_NODES_WITH_DRAWS = 1500, 600  # beyond this, compiling takes longer than a short run would gain


def obstacle(plan: ModelPlan, nodes: list[Node], forced: bool) -> str | None:
    """Why XLA should not run these nodes of the plan's step. With `forced`, only what could change a result."""
    assert plan.step is not None
    varying = safe_ops.varying(plan.step.graph)
    for node in unchecked(plan, nodes):
        if recurrences.LOOP in node.name:
            continue
        if any(value.dtype.name == "string" for value in node.outputs):
            return "the step works on strings"
        if node.type == "Assert" or node.type.endswith(("While", "If")):
            return f"the step has a loop, a branch or an assertion ({node.name!r})"
        if drawn_ids.draws([node]) and not randomness.same_under_xla(node):
            return "it would draw other random numbers from the same seed"
        picks_by_data = node.type in ("GatherV2", "ResourceGather") and node.inputs[1] in varying
        if not forced and (picks_by_data or not (node.type in safe_ops.SMALL or conv_rewrite.restated(node))):
            return f"it is not known to be faster on {node.type} ops"
        if not safe_ops.under_xla(node, varying):
            return f"it could not compile the {node.type} op {node.name!r} with results that are known to be the same"
    draws = any(node.type.startswith("StatelessRandom") for node in nodes)
    is_large = len(nodes) > (_MAX_NODES_WITH_DRAWS if draws else _MAX_NODES)
    return "the step is large" if is_large and not forced else None


def unchecked(plan: ModelPlan, nodes: list[Node]) -> list[Node]:
    """These nodes, less the gathers and scatters whose ids are checked before a client trains."""
    checked = {node for table in plan.tables if not table.hidden_ids for node in table.space.lookups}
    checked |= {node for table in plan.sparse_tables() for node in table.space.scatters}
    return [node for node in nodes if node not in checked or node.type not in safe_ops.SMALL]
