"""Which Keras this is."""

import keras

from keras_fed.errors import ModelError

KERAS3 = int(keras.__version__.split(".")[0]) >= 3


AUTOGRAPH = not KERAS3  # whether `model.fit` converts Python control flow


def require_tensorflow_backend() -> None:
    backend = keras.backend.backend()
    if backend != "tensorflow":
        raise ModelError(
            f"keras_fed needs the TensorFlow backend of Keras, but this process uses {backend!r}. "
            "Set the environment variable KERAS_BACKEND=tensorflow before Keras is imported."
        )
