"""Keeps what a server step will overwrite, so that a round that goes wrong afterwards can be taken back."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_fed import backends
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.server.weights import table_memory


class Undo:
    """The earlier values of some variables. Calling it puts them back.

    Attributes:
        possible: False if the step was too large to keep what it overwrote.
    """

    def __init__(self) -> None:
        self.possible = True
        self._whole: list[tuple[tf.Variable, tf.Tensor]] = []
        self._by_rows: list[tuple[tf.Variable, np.ndarray, np.ndarray]] = []  # with the rows and their values
        self._actions: list[Callable[[], Any]] = []

    def keep(self, variable: tf.Variable) -> None:
        self._whole.append((variable, tf_internals.read(variable)))

    def keep_rows(self, variable: tf.Variable, rows: np.ndarray) -> None:
        self._by_rows.append((variable, rows, table_memory.read_rows(variable, rows)))

    def add(self, action: Callable[[], Any]) -> None:
        """For state that is not in variables. The action runs once the variables are back."""
        self._actions.append(action)

    def before_and_after(self) -> Iterator[tuple[tf.Variable, np.ndarray, np.ndarray]]:
        """Each variable with what was kept of it, and what stands in that place now."""
        for variable, old in self._whole:
            yield variable, tf_internals.view(old), backends.active().variables.read(variable)
        for variable, rows, old in self._by_rows:
            yield variable, old, table_memory.read_rows(variable, rows)

    def __call__(self) -> None:
        for variable, old in self._whole:
            variable.assign(old)
        for variable, rows, old in self._by_rows:
            variable.scatter_update(tf.IndexedSlices(tf.constant(old), tf.constant(rows)))
        for action in reversed(self._actions):
            action()
