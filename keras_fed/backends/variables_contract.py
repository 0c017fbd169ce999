"""The part of the backend contract that reads and writes variables."""

from typing import Any, Protocol

import numpy as np


class Variables(Protocol):
    """Reads and writes the variables of a Keras model as NumPy arrays."""

    def read(self, variable: Any) -> np.ndarray:
        """Returns the variable's value, without a copy if possible. The array must not be written to."""

    def write(self, variable: Any, value: np.ndarray) -> None:
        """Sets the variable to a value of its own shape and type. The variable may keep the array's memory."""
