"""Keeps what a server step will overwrite, so that a round that goes wrong afterwards can be taken back."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_fed import backends
from keras_fed.backends.variables_contract import Tensor
from keras_fed.server.weights import table_memory


class Undo:
    """The earlier values of some variables. Calling it puts them back.

    Attributes:
        possible: False if the step overwrote too much to keep.
    """

    def __init__(self) -> None:
        self.possible = True
        self._whole: list[tuple[Any, Tensor]] = []  # each variable with a snapshot
        self._by_rows: list[tuple[Any, np.ndarray, np.ndarray]] = []  # each variable with some rows and their values
        self._actions: list[Callable[[], Any]] = []

    def keep(self, variable: Any) -> None:
        self._whole.append((variable, backends.active().variables.snapshot(variable)))

    def keep_rows(self, variable: Any, rows: np.ndarray) -> None:
        self._by_rows.append((variable, rows, table_memory.read_rows(variable, rows)))

    def add(self, action: Callable[[], Any]) -> None:
        """Adds a function that restores state outside of variables. It runs after the variables are restored."""
        self._actions.append(action)

    def before_and_after(self) -> Iterator[tuple[Any, np.ndarray, np.ndarray]]:
        """Yields each variable, the values that were kept of it, and the values that are in their place now."""
        variables = backends.active().variables
        for variable, old in self._whole:
            yield variable, variables.view(old), table_memory.current(variable)
        for variable, rows, old in self._by_rows:
            yield variable, old, table_memory.read_rows(variable, rows)

    def __call__(self) -> None:
        variables = backends.active().variables
        for variable, old in self._whole:
            variables.write(variable, old)
        for variable, rows, old in self._by_rows:
            variables.write_rows(variable, rows, old)
        for action in reversed(self._actions):
            action()
