"""Runs the step of the server's optimizer on PyTorch. `Steps` and `server_steps.PureSteps` describe the functions."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import torch

from keras_fed import keras_internals
from keras_fed.backends.common import server_steps
from keras_fed.backends.torch import variables as torch_variables
from keras_fed.backends.variables_contract import Moved

row_gradient, resizable, row_map = server_steps.row_gradient, server_steps.resizable, server_steps.SortedRowMap
on_copies, keep = functools.partial(server_steps.on_copies, sys.modules[__name__]), torch_variables.write


def compile(step: Callable[..., None], moved: Sequence[Moved], state: Sequence[Any], *arguments: Any) -> Callable:
    return server_steps.CompiledStep(sys.modules[__name__], step, moved, state)


class _OnCopies(keras.StatelessScope):
    """Gives each variable a copy of its value when it is first used, since torch's optimizers write to that in place.

    Attributes:
        copies: By the index of the variable.
    """

    def __init__(self, variables: Sequence[Any], values: Sequence[Any]) -> None:
        super().__init__()
        self._indices, self._values = {id(variable): i for i, variable in enumerate(variables)}, values
        self.copies: dict[int, torch.Tensor] = {}

    def get_current_value(self, variable: Any) -> torch.Tensor | None:
        if (index := self._indices.get(id(variable))) is None:
            return None
        if index not in self.copies:
            self.copies[index] = _as_tensor(self._values[index]).clone()
        return self.copies[index]

    def add_update(self, update: tuple[Any, torch.Tensor]) -> None:
        variable, value = update
        copy = self.get_current_value(variable)
        (torch_variables.peek(variable) if copy is None else copy).copy_(value)


def pure(step: Callable[..., None], variables: Sequence[Any], use_xla: bool) -> Callable[..., dict]:
    running = threading.Lock()  # a step sets attributes of the optimizer, and torch has threads of its own

    def run(values: list[Any], *arguments: Any) -> dict[int, torch.Tensor]:
        scope = _OnCopies(variables, values)
        with running, keras_internals.shaped_like(variables, values), scope, torch.no_grad():
            step(*keras.tree.map_structure(_as_tensor, arguments))
        return scope.copies

    return run


def _as_tensor(value: Any) -> Any:
    return torch_variables.tensor(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def capacity(count: int, before: int) -> int:
    return count


def add_rows(tensor: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return tensor.index_add(0, rows, values)


def beside(weights: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()  # Keras keeps all variables on one device
