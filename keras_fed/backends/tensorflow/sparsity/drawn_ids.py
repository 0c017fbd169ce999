"""Follows ids that the model draws at random, such as sampled negatives.

Every draw follows from the client's seed and the number of the batch. So the half of a step that finds ids can draw
the same numbers ahead of training, if it also advances the seed generators as the step will.
"""

from __future__ import annotations

from collections.abc import Iterable

from keras_fed import keras_internals
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.tensorflow.tracing import stateless_ops
from keras_fed.backends.tensorflow.tracing.graph import Node, Output
from keras_fed.backends.tensorflow.tracing.trace import TracedStep

_RANDOM_WORDS = ("Random", "Sampler", "Multinomial", "TruncatedNormal")


def sources(step: TracedStep, values: Iterable[Output]) -> list[Node]:
    """Returns the nodes that these values depend on, in this step or, through a seed generator, in earlier ones."""
    roots = {value.node for value in values}
    while True:
        nodes = step.graph.needed(roots)
        if roots.issuperset(writes := advances(step, nodes)):
            return nodes
        roots.update(writes)


def advances(step: TracedStep, nodes: Iterable[Node]) -> list[Node]:
    """Returns every write to a seed generator that these nodes read."""
    handles = [node.outputs[0] for node in nodes if node.type == "Input" and is_seed_state(step, node.outputs[0])]
    return [user for handle in handles for user in handle.users if user.writes(handle)]


def is_seed_state(step: TracedStep, value: Output) -> bool:
    return value in step.variables and keras_internals.is_seed_state(step.variables[value])


def op_types(nodes: Iterable[Node]) -> set[str]:
    """Returns the types of the nodes, and of the ops inside those that are loops and branches."""
    return {kind for n in nodes for kind in (n.type, *(() if n.op is None else tf_internals.op_types_inside(n.op)))}


def draws(nodes: Iterable[Node]) -> set[str]:
    return {kind for kind in op_types(nodes) if any(word in kind for word in _RANDOM_WORDS)}


def unrepeatable(nodes: Iterable[Node]) -> set[str]:
    """Returns the types of the random ops that do not follow from a seed."""
    return {kind for kind in draws(nodes) if not kind.startswith("Stateless") and kind not in stateless_ops.FORMS}
