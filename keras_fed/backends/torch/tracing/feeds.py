"""Turns the arrays of a batch into the inputs of a recorded graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from keras_fed import keras_internals
from keras_fed.backends.common.flow.graph import FlowGraph, Value
from keras_fed.backends.torch import variables
from keras_fed.data.batches.signature import Signature


def by_column(signature: Signature, batch: Any) -> dict[str, torch.Tensor]:
    """Returns the tensors of a batch that is in the form that `train_step` takes."""
    flatten = keras_internals.tree.flatten
    names, parts = ([item for item in flatten(nest) if item is not None] for nest in (signature.structure, batch))
    return {name: part for name, part in zip(names, parts, strict=True) if isinstance(part, torch.Tensor)}


def feeder(
    signature: Signature, graph: FlowGraph, inputs: Sequence[Value], device: torch.device
) -> Callable[..., list]:
    """Returns a function from the arrays of a batch to these inputs of the graph, which may share their memory."""
    columns = [array.column for array in signature.arrays()]
    forms = [(columns.index(graph.batch[v]), v.shape, getattr(torch, v.dtype)) for v in inputs]

    def tensor(array: np.ndarray) -> torch.Tensor:
        is_plain = array.dtype.kind in "bif" and array.flags.writeable
        return torch.from_numpy(array) if is_plain else variables.in_host_memory(array)

    return lambda arrays: [tensor(arrays[i].reshape(shape)).to(device, dtype) for i, shape, dtype in forms]


def has_fixed_shapes(signature: Signature) -> bool:
    """Returns whether all batches of one size have the same shapes."""
    return all(spec.kind == "dense" and not spec.shared and None not in spec.shape for spec in signature.specs.values())


def made_up(signature: Signature, size: int, length: int) -> list[np.ndarray]:
    """Returns the arrays of a batch of zeros. `length` is that of each axis that the signature leaves open."""
    arrays = []
    for spec in signature.specs.values():
        shape = [length if n is None else n for n in spec.of_rows().shape]
        if spec.kind == "sparse":
            arrays += [np.zeros((size, 1 + len(shape)), np.int64), np.zeros(size, spec.dtype), np.array([size, *shape])]
        else:
            arrays.append(np.zeros([*([1, length] if spec.shared else [size]), *shape], spec.dtype))
    return arrays
