"""Decides whether XLA runs a step, and runs a client's full batches through it, a block of them per call.

The choice depends on the step's ops and never on timing. XLA compiles once per shape, so a block always has room for
the same number of batches, and compact tables are padded to a few capacities. No example is ever padded: a short batch
runs outside XLA, where any shape will do.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.tensorflow.loops import safe_ops
from keras_fed.backends.tensorflow.rewrites import conv_rewrite, recurrences
from keras_fed.backends.tensorflow.sparsity import drawn_ids
from keras_fed.backends.tensorflow.tracing import feeds, randomness, replicas
from keras_fed.backends.tensorflow.tracing.graph import Node

_MAX_NODES, _MAX_NODES_WITH_DRAWS = 1500, 600  # beyond this, compiling takes longer than a short run would gain
_BLOCK_BYTES, _MAX_BATCHES = 2**19, 32  # the limits of one block

TakeStep = Callable[[feeds.BatchTensors, tf.Tensor, list[tf.Tensor]], list[tf.Tensor]]


def obstacle(plan: ModelPlan, nodes: list[Node], forced: bool) -> str | None:
    """Returns why XLA should not run these nodes of the step, or None. With `forced`, speed is not a reason."""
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
    """Returns these nodes without the gathers and scatters whose ids are checked before a client trains."""
    checked = {node for table in plan.tables if not table.hidden_ids for node in table.space.lookups}
    checked |= {node for table in plan.sparse_tables() for node in table.space.scatters}
    return [node for node in nodes if node not in checked or node.type not in safe_ops.SMALL]


def padded(values: tf.Tensor, length: tf.Tensor | int) -> tf.Tensor:
    """Pads `values` with rows of zeros to `length`. Where none are needed, this copies nothing."""
    missing = tf.cast(length, tf.int32) - tf.shape(values)[0]
    return tf.pad(values, [[0, missing], *[[0, 0]] * (values.shape.rank - 1)])


class _InBlock:
    """The `BatchTensors` of batch `number` in a block."""

    def __init__(self, block: Sequence[tf.Tensor | None], shapes: Sequence[tf.TensorShape], number: tf.Tensor) -> None:
        self._block, self._shapes, self._number = block, shapes, number

    def part(self, position: int) -> tf.Tensor:
        shape = self._shapes[position]
        return tf.reshape(tf.slice(self._block[position], [self._number, 0], [1, shape.num_elements()]), shape)

    def shape(self, position: int, dtype: tf.DType) -> tf.Tensor:
        return tf.constant(self._shapes[position].as_list(), dtype)


def run_blocks(
    specs: Sequence[tf.TensorSpec],
    arguments: Sequence[tf.Tensor],
    first: tf.Tensor,
    end: tf.Tensor,
    take_step: TakeStep,
    state: list[tf.Tensor],
) -> list[tf.Tensor]:
    """Runs `state = take_step(batch, number, state)` under XLA for batches `first` to `end`, of fixed `specs`."""
    shapes = [spec.shape for spec in specs]
    sizes = [shape.num_elements() for shape in shapes]
    batch_bytes = sum(
        size * spec.dtype.size for size, spec in zip(sizes, specs, strict=True) if spec.dtype != tf.string
    )
    room = int(np.clip(_BLOCK_BYTES // max(batch_bytes, 1), 1, _MAX_BATCHES))

    def one_block(number: tf.Tensor, state: list[tf.Tensor]) -> list[tf.Tensor]:
        start = first + number * room
        count = tf.minimum(end - start, room)
        batch = feeds.PackedBatch(specs, arguments, start)
        block = [
            None
            if spec.dtype == tf.string
            else tf.reshape(padded(batch.onwards(i, room * size), room * size), [room, size])
            for i, (spec, size) in enumerate(zip(specs, sizes, strict=True))
        ]

        @tf.function(jit_compile=True, autograph=False)
        def steps(state: list[tf.Tensor]) -> list[tf.Tensor]:
            return replicas.repeat(
                0, count, lambda i, state: take_step(_InBlock(block, shapes, i), start + i, state), state
            )

        return steps(state)

    return replicas.repeat(0, (end - first + room - 1) // room, one_block, state)
