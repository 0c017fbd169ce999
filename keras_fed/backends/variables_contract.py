"""The part of the backend contract that reads and writes variables."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import keras
import numpy as np


class Variables(Protocol):
    """Reads and writes the variables of a Keras model as NumPy arrays."""

    def read(self, variable: Any) -> np.ndarray:
        """Returns the variable's value, without a copy if possible. The array must not be written to."""

    def write(self, variable: Any, value: np.ndarray) -> None:
        """Sets the variable to a value of its own shape and type. The variable may keep the array's memory."""

    def view(self, tensor: Any) -> np.ndarray:
        """Returns the values of the framework's tensor, without a copy if possible. They must not be written to."""

    def tensor(self, array: np.ndarray) -> Any:
        """Returns a tensor of the framework, which may share the array's memory."""


class Devices(Protocol):
    """Supports models whose variables have a copy on each of several devices. The first copy is the global weight."""

    def of(self, model: keras.Model) -> tuple[str, ...]:
        """Returns the devices to spread clients over, or none if the framework is to choose. Refuses other setups."""

    def scope(self, model: keras.Model) -> contextlib.AbstractContextManager[Any]:
        """Returns a scope in which new variables are placed as the model's are."""

    def apart(self, model: keras.Model) -> contextlib.AbstractContextManager[Any]:
        """Returns a scope in which the model is traced or stepped on the first copy of its variables alone."""

    def mirror(self, variables: Iterable[Any], rows: Mapping[int, np.ndarray] | None = None) -> None:
        """Copies each variable's first copy to the others: only the `rows` listed under its `id`, if any are."""
