"""The part of the backend contract that keeps a round on GPUs. A backend whose loops never sum or stack needs none."""

import contextlib
from typing import Any, Protocol

import keras
import numpy as np

from keras_fed.backends.variables_contract import Tensor


class ExampleBuffer(Protocol):
    """An array of examples in the memory of one device."""

    def write(self, places: np.ndarray, values: np.ndarray) -> None:
        """Sets the examples at these distinct places. The caller does not change `values` afterwards."""

    def take(self, places: np.ndarray) -> Tensor:
        """Returns a new tensor on the device, with an example for each of the `places`, which may have any shape."""


class Accelerators(Protocol):
    """The GPUs or other accelerators of this machine."""

    def names(self) -> tuple[str, ...]:
        """Returns their names, or none if there is only the CPU. Nothing else decides what counts as an accelerator."""

    def memory(self) -> int:
        """Returns the bytes that the framework may take on each. What is in use does not count, so that runs repeat."""

    def is_out_of_memory(self, error: BaseException) -> bool:
        """Returns whether the error says that a device had too little memory."""

    def beside(self, tensor: Tensor, variable: Any) -> Tensor:
        """Returns the tensor on the device that holds the variable, or its first copy."""

    def together(self, model: keras.Model) -> contextlib.AbstractContextManager[Any]:
        """Returns a scope in which `model.predict` works, and leaves a table in host memory where it is."""

    def buffer(self, model: keras.Model, replica: int, shape: tuple[int, ...], dtype: np.dtype) -> ExampleBuffer:
        """Returns a new buffer on the device on which this replica runs the model's clients."""
