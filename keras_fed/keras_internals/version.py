"""Tells which version of Keras is installed, and which backend it runs on."""

import re

import keras

from keras_fed.errors import ModelError

KERAS3 = int(keras.__version__.split(".")[0]) >= 3
_OLDEST_KERAS3 = (3, 7)  # as in setup.cfg

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
AUTOGRAPH = not KERAS3  # whether `model.fit` converts Python control flow


def require_tensorflow_backend() -> None:
    """Refuses a Keras that runs on another backend, or whose TensorFlow backend is too old."""
    version = tuple(map(int, re.findall(r"\d+", keras.__version__)[:2]))
    if (3, 0) <= version < _OLDEST_KERAS3:
        oldest = ".".join(map(str, _OLDEST_KERAS3))
        raise ModelError(
            f"keras_fed needs Keras {oldest} or later, or Keras 2, but Keras {keras.__version__} is installed. "
            f'Upgrade it: pip install "keras>={oldest}".'
        )
    backend = keras.backend.backend()
    if backend != "tensorflow":
        raise ModelError(
            f"keras_fed needs the TensorFlow backend of Keras, but this process uses {backend!r}. "
            "Set the environment variable KERAS_BACKEND=tensorflow before Keras is imported."
        )
