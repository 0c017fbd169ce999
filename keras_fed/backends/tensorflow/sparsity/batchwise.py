"""Proves that a tensor is computed example by example, so that how examples are batched does not matter to it."""

import math
from collections.abc import Sequence

from keras_fed.backends.tensorflow.tracing.graph import Node, Output
from keras_fed.backends.tensorflow.tracing.trace import TracedStep

_ELEMENTWISE = {
    *("Cast", "AddV2", "Sub", "Mul", "FloorDiv", "FloorMod", "Maximum", "Minimum", "Abs", "Neg", "SelectV2"),
    *("Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual", "LogicalAnd", "LogicalOr", "LogicalNot"),
    *("AsString", "StringToHashBucketFast", "StringToHashBucketStrong", "LookupTableFindV2", "Bucketize"),
}


def is_per_example(step: TracedStep, values: Sequence[Output]) -> bool:
    batched: set[Output] = set()
    for node in step.graph.ancestors(values):
        if node.outputs[0] in step.batch or batched.intersection(node.inputs):
            if not all(map(_has_batch_axis, node.outputs)) or not (node.type == "Input" or _keeps_apart(node, batched)):
                return False
            batched.update(node.outputs)
    # Sparse and ragged inputs have parts whose first axis is no batch axis.
    columns = step.columns([value.node for value in batched])
    return batched.issuperset(values) and all(list(step.batch.values()).count(name) == 1 for name in columns)


def _has_batch_axis(value: Output) -> bool:
    return bool(value.shape) and value.shape is not None and value.shape[0] is None and None not in value.shape[1:]


def _keeps_apart(node: Node, batched: set[Output]) -> bool:
    result = node.outputs[0].shape or ()
    if node.type in _ELEMENTWISE:
        return all(
            value.shape is not None
            and (len(value.shape) == len(result) if value in batched else len(value.shape) < len(result))
            for value in node.inputs
        )
    if batched.intersection(node.inputs[1:]):
        return False
    if node.type in ("Reshape", "ExpandDims", "Squeeze"):
        return math.prod(filter(None, result)) == math.prod(filter(None, node.inputs[0].shape or ()))
    if node.type == "StridedSlice":
        strides = node.inputs[3].constant()
        whole = node.attr("begin_mask") & node.attr("end_mask") & 1 and strides is not None and strides[0] == 1
        return bool(whole) and not (node.attr("new_axis_mask") | node.attr("shrink_axis_mask")) & 1
    return False
