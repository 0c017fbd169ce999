"""Reads and writes Keras variables on TensorFlow, without copies."""

from typing import Any

import numpy as np

from keras_fed.backends.tensorflow import tf_internals


def read(variable: Any) -> np.ndarray:
    return tf_internals.view(tf_internals.read(variable))


def write(variable: Any, value: np.ndarray) -> None:
    tf_internals.assign(tf_internals.tf_variable(variable), value)


view, tensor = tf_internals.view, tf_internals.tensor
