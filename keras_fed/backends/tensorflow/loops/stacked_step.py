"""Writes the model's step for several clients at once. The clients are one more axis of every tensor.

All of them have a batch of the same size, so nothing is padded. TensorFlow's vectorization rewrites the model's ops.
The optimizer needs no rewriting: it treats each number by itself, and gets the clients' weights as one variable.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.backends.common import optimizers
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.tensorflow import devices, tf_internals
from keras_fed.backends.tensorflow.loops import bundles, safe_ops
from keras_fed.backends.tensorflow.loops.step import LocalStep
from keras_fed.backends.tensorflow.rewrites import stacked_forms
from keras_fed.backends.tensorflow.tracing import feeds
from keras_fed.backends.tensorflow.tracing.graph import MARKER, Node, Output, Override

_MAX_BYTES = 2**16  # of a client's dense weights; with more, a step on a CPU is bound by arithmetic and gains nothing
_NEW_VALUE = {
    "AssignVariableOp": lambda old, new: new,
    "AssignAddVariableOp": tf.add,
    "AssignSubVariableOp": tf.subtract,
}

State = dict[int, tf.Tensor]  # by the `id` of a variable that the optimizer does not move: its value for each client


def is_possible(plan: ModelPlan, nodes: Sequence[Node]) -> bool:
    """Returns whether a step with these nodes keeps stacked clients apart, and is small or on an accelerator."""
    step = plan.step
    assert step is not None
    trained = [weight for weight in plan.weights if step.gradients(weight.variable)]
    dense = [weight for weight in plan.weights if not weight.sparse and (weight.changes or weight.local)]
    varying, on_device = safe_ops.varying(step.graph), devices.has_accelerator()
    return (
        not plan.payloads
        and (on_device or sum(weight.bytes for weight in dense) <= _MAX_BYTES)
        and all(safe_ops.in_stacks(node, varying, on_device) for node in nodes)
        and all(stacked_forms.Taps.of(node) for node in nodes if node.type in stacked_forms.CONVOLUTIONS)
        and all(bundles.is_plain(plan, table) for table in plan.sparse_tables())
        and all(_moves_number_by_number(plan, weight) for weight in trained)
        and all(user.type in ("ReadVariableOp", *_NEW_VALUE, "VariableShape") for user in _users(plan, dense))
        and _optimizer_comes_last(plan, trained)
    )


def _moves_number_by_number(plan: ModelPlan, weight: Any) -> bool:
    """Returns whether each number of the weight is updated from its own gradient alone."""
    assert plan.step is not None
    optimizer = optimizers.stepping(plan.model.optimizer, weight.variable)
    return (
        optimizers.is_elementwise(optimizer)
        and not keras_internals.is_loss_scaled(plan.model.optimizer)
        and weight.trained
        and not (weight.in_algorithm or plan.step.assigns(weight.variable))
        and getattr(weight.variable, "constraint", None) is None
        and (weight.sparse or all(g.indices is None for g in plan.step.gradients(weight.variable)))
    )


def _users(plan: ModelPlan, weights: Sequence[Any]) -> list[Node]:
    """Returns the nodes that read or write these weights."""
    assert plan.step is not None
    return [user for weight in weights if (handle := plan.step.handle(weight.variable)) for user in handle.users]


def _optimizer_comes_last(plan: ModelPlan, trained: Sequence[Any]) -> bool:
    """Returns whether the optimizer acts once at most, and the step reads neither its state nor a moved weight."""
    step = plan.step
    assert step is not None
    if not step.updates or step.optimizer is None:
        return True
    first = next(i for i, node in enumerate(step.graph.nodes) if node.type == MARKER)
    state = keras_internals.scalar_state(step.optimizer.optimizer).values()
    later = set(step.graph.nodes[first:])
    return len(step.updates) == 1 and not any(map(step.handle, state)) and later.isdisjoint(_users(plan, trained))


class _OneClient:
    """The `BatchTensors` of one client in a stack."""

    def __init__(self, parts: Sequence[tf.Tensor], number: tf.Tensor) -> None:
        self._parts, self._number = parts, number

    def part(self, position: int) -> tf.Tensor:
        return tf.gather(self._parts[position], self._number)

    def shape(self, position: int, dtype: tf.DType) -> tf.Tensor:
        return tf.shape(self._parts[position], dtype)[1:]


def emit(
    plan: ModelPlan, local: LocalStep, batch: feeds.PackedBatch, seeds: tf.Tensor, number: tf.Tensor, state: State
) -> tuple[State, list[tf.Tensor]]:
    """Writes one step of the clients that have these `seeds`. Returns their new state and the step's fetches."""
    step = plan.step
    assert step is not None
    parts = [batch.part(i) for i in range(len(local.specs))]
    weights = {id(local.variables.of_weight(i)): v.value() for i, v in local.variables.stacked.items()}
    looked_up = {node: tf.gather(variable, parts[place]) for node, (variable, place) in local.row_lookups().items()}
    variables: list[Any] = []  # those that get gradients

    def one_client(
        client: tf.Tensor, pfor_config: Any
    ) -> tuple[State, list[tf.Tensor], list[list[tf.Tensor]], list[tf.Tensor]]:
        held = {key: tf.gather(value, client) for key, value in (weights | state).items()}
        gradients: list[list[tf.Tensor]] = []

        def keep(pairs: list[tuple[Any, Any]]) -> None:
            variables.extend(variable for _, variable in pairs)
            gradients.extend([g.values, g.indices] if isinstance(g, tf.IndexedSlices) else [g] for g, _ in pairs)

        overrides = {node: Override([], functools.partial(tf.gather, rows, client)) for node, rows in looked_up.items()}
        # Vectorized, a segment sum would add to the next client's sums for an id that is too large. Other ops raise.
        verdicts: list[tf.Tensor] = []
        overrides |= safe_ops.guarded((n for n in step.graph.nodes if n.type == "UnsortedSegmentSum"), verdicts)
        overrides |= _without_variables(step.variables, held)
        if devices.has_accelerator():
            overrides |= {node: stacked_forms.convolution(node) for node in _own_convolutions(plan, local.nodes())}
            overrides |= stacked_forms.bitcasts(local.nodes(), client, pfor_config.reduce_concat)
            if plan.config.jit_compile is not False:
                overrides |= stacked_forms.draws(local.nodes(), client, pfor_config.reduce_concat)
        seed = tf.gather(seeds, client)
        fetched = local.emit(_OneClient(parts, client), batch.size, seed, number, replaced=overrides, apply=keep)
        return {key: held[key] for key in state}, fetched, gradients, verdicts

    state, fetched, gradients, verdicts = tf_internals.vectorized(one_client, tf.size(seeds))
    if verdicts:
        safe_ops.assertion(verdicts)
    if gradients:
        local.variables.optimizer.apply_gradients(zip(map(_joined, gradients, variables), variables, strict=True))
    return state, fetched


def _own_convolutions(plan: ModelPlan, nodes: Sequence[Node]) -> list[Node]:
    """Returns the convolutions for which each client has its own kernel. One that all share is vectorized as it is."""
    assert plan.step is not None
    graph, reads = (
        plan.step.graph,
        set(_users(plan, [weight for weight in plan.weights if weight.changes or weight.local])),
    )
    return [
        node
        for node in nodes
        if node.type in stacked_forms.CONVOLUTIONS
        and (node.type == "Conv2DBackpropFilter" or not reads.isdisjoint(graph.ancestors(node.inputs[1:2])))
    ]


def _without_variables(variables: Mapping[Output, tf.Variable], held: State) -> dict[Node, Override]:
    """Returns replacements that send the reads and writes of the variables in `held` to that dict."""

    def write(kind: str, key: int, value: tf.Tensor) -> list[tf.Tensor]:
        held[key] = _NEW_VALUE[kind](held[key], value)
        return []

    overrides = {}
    for handle, variable in variables.items():
        for node in handle.users if id(variable) in held else ():
            if node.type == "ReadVariableOp":
                overrides[node] = Override([], functools.partial(held.get, id(variable)))
            elif node.type != "VariableShape":
                overrides[node] = Override(node.inputs[1:], functools.partial(write, node.type, id(variable)))
    return overrides


def _joined(gradient: list[tf.Tensor], variable: Any) -> Any:
    """Returns the gradient of a stack. A table's needs no offsets, since ids count on from one client to the next."""
    if len(gradient) == 1:
        return gradient[0]
    held, (values, ids) = tf_internals.tf_variable(variable), gradient
    shape = tf.raw_ops.VariableShape(input=held.handle, out_type=ids.dtype)
    return tf.IndexedSlices(tf.reshape(values, [-1, *held.shape[1:]]), tf.reshape(ids, [-1]), shape)
