"""The `Tracer` with which the common probes try a model on PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch
from torch.utils._python_dispatch import _disable_current_modes

from keras_fed import backends, keras_internals
from keras_fed.backends.common.flow.graph import FlowGraph, Role, Value
from keras_fed.backends.torch.tracing.recorder import Recorder

outside = _disable_current_modes


def record(
    function: Callable[[list[Any]], list[Any]], tensors: list[Any], variables: Sequence[Any]
) -> tuple[FlowGraph, list[Value], list[Value]]:
    recorder = Recorder(variables)
    inputs = [*map(recorder.input, tensors), *recorder.graph.variables]
    with recorder.recording(), torch.no_grad():
        outputs = function([*tensors, *map(backends.active().variables.peek, variables)])
    for op in recorder.graph.ops:
        if op.name == "Python" or op in recorder.branches:  # the graph does not know what that code does
            op.role = Role.UNREPEATABLE
    return recorder.graph, inputs, list(map(recorder.value, outputs))


def compiled(function: Callable[[list[Any]], list[Any]]) -> Callable[[list[Any]], list[Any]]:
    return torch.no_grad()(function)


def parts(tensor: Any) -> list[Any]:
    return [tensor]


def current_trace() -> None:
    """Returns the same everywhere, since branches and loops run in Python."""


def own_step(model: keras.Model, training: bool, batch: Any) -> None:
    keras_internals.run_step(model, training, batch)  # without gradients, a training step fails at `backward`
