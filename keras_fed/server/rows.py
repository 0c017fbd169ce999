"""Serves rows of the global tables, which are the model's own variables."""

import threading
from typing import Any

import numpy as np
import tensorflow as tf

from keras_fed import compat


class GlobalRows:
    """Valid while the weights do not change."""

    def __init__(self) -> None:
        self._norms: dict[int, float] = {}
        self._lock = threading.Lock()

    def rows(self, variable: Any, rows: np.ndarray) -> tf.Tensor:
        return tf.raw_ops.GatherV2(params=read(variable), indices=rows, axis=0)

    def squared_norm(self, variable: Any) -> float:
        with self._lock:
            if id(variable) not in self._norms:
                flat = compat.view(read(variable)).reshape(-1)
                pieces = (flat[start : start + 2**16] for start in range(0, len(flat), 2**16))
                self._norms[id(variable)] = sum(float(piece @ piece) for piece in pieces)
            return self._norms[id(variable)]


def read(variable: Any) -> tf.Tensor:
    """The variable's value without a copy. While the result is held, a write to the variable makes one."""
    source = compat.tf_variable(variable)
    compat.allow_cheap_reads(source)
    return tf.raw_ops.ReadVariableOp(resource=source.handle, dtype=source.dtype)
