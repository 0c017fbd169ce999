"""The `Tracer` with which the common probes try a model on JAX."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras
from jax.extend.core import get_opaque_trace_state

from keras_fed import backends, keras_internals
from keras_fed.backends.common.flow.graph import FlowGraph, Value
from keras_fed.backends.jax.tracing.recording import record as record_jaxpr

compiled, parts, outside, current_trace = jax.jit, jax.tree.leaves, jax.core.eval_context, get_opaque_trace_state


def record(
    function: Callable[[list[Any]], list[Any]], tensors: list[Any], variables: Sequence[Any]
) -> tuple[FlowGraph, list[Value], list[Value]]:
    leaves, structure = jax.tree.flatten([*tensors, *map(backends.active().variables.peek, variables)])
    specs = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
    return record_jaxpr(lambda *given: function(structure.unflatten(given)), specs)


def own_step(model: keras.Model, training: bool, batch: Any) -> None:
    slots = [model.optimizer.variables] if training else []
    groups = model.trainable_variables, model.non_trainable_variables, *slots, model.metrics_variables
    keras_internals.run_step(model, training, batch, tuple([v.value for v in group] for group in groups))
