"""How a `tf.data.Dataset` was made from others."""

from collections.abc import Collection
from typing import Any

import tensorflow as tf

_LOOKING_UP = {"GatherV2", "GatherNd", "ResourceGather", "LookupTableFindV2"}  # their second input is the key


def sources(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """The datasets that this one reads, as `ds.prefetch(1)` reads `ds`."""
    return list(dataset._inputs())


def passes_on(dataset: tf.data.Dataset, positions: Collection[int]) -> bool:
    """Whether a dataset yields anything computed from these tensors of its source, other than by looking them up."""
    function: Any = getattr(dataset, "_map_func", None)
    if function is None:
        return True
    graph = function.function.graph
    reached = {graph.inputs[i].name for i in positions}
    for op in graph.get_operations():
        inputs = op.inputs[:1] if op.type in _LOOKING_UP else op.inputs
        if op.type != "Shape" and any(tensor.name in reached for tensor in inputs):
            reached.update(tensor.name for tensor in op.outputs)
    return any(tensor.name in reached for tensor in graph.outputs)
