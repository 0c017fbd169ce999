"""Keeps what a server step will overwrite, so that a round that goes wrong afterwards can be taken back."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_fed import _backend
from keras_fed.server import weight_store


class Undo:
    def __init__(self) -> None:
        self.possible = True
        self._actions: list[Callable[[], Any]] = []

    def keep(self, variable: tf.Variable) -> None:
        self._actions.append(functools.partial(variable.assign, _backend.read(variable)))

    def keep_rows(self, variable: tf.Variable, rows: np.ndarray) -> None:
        old = weight_store.GlobalRows().rows(variable, rows)
        self._actions.append(lambda: variable.scatter_update(tf.IndexedSlices(tf.constant(old), tf.constant(rows))))

    def __call__(self) -> None:
        for action in self._actions:
            action()
