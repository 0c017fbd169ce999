"""Tells which version of Keras is installed, and which backend it runs on."""

import re

import keras

from keras_fed.errors import ModelError

KERAS3 = int(keras.__version__.split(".")[0]) >= 3
_OLDEST_KERAS3 = {"tensorflow": (3, 7), "jax": (3, 16), "torch": (3, 16)}  # by backend, as in setup.cfg

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
AUTOGRAPH = not KERAS3  # whether `model.fit` converts Python control flow


def require_supported_keras() -> None:
    """Refuses a backend, a release or a mode of Keras that keras_fed does not run on."""
    backend = keras.backend.backend()
    if backend not in _OLDEST_KERAS3:
        raise ModelError(
            f"keras_fed runs on the TensorFlow, JAX and PyTorch backends of Keras, but this process uses {backend!r}. "
            "Set the environment variable KERAS_BACKEND=tensorflow, jax or torch before Keras is imported."
        )
    version = tuple(map(int, re.findall(r"\d+", keras.__version__)[:2]))
    if (3, 0) <= version < _OLDEST_KERAS3[backend]:
        oldest = ".".join(map(str, _OLDEST_KERAS3[backend]))
        needed = f"{oldest} or later" + (", or Keras 2," if backend == "tensorflow" else f" on the {backend} backend,")
        raise ModelError(
            f"keras_fed needs Keras {needed} but Keras {keras.__version__} is installed. "
            f'Upgrade it: pip install "keras>={oldest}".'
        )
    if backend == "jax" and keras.config.is_nnx_enabled():
        raise ModelError(
            "keras_fed does not run in Keras's NNX mode, in which Flax holds the variables. Unset the environment "
            'variable KERAS_NNX_ENABLED, and "nnx_enabled" in ~/.keras/keras.json, before Keras is imported.'
        )
    if backend == "jax" and (mode := keras.config.x64_mode()) != "off":
        raise ModelError(
            f"On JAX, keras_fed does not run in Keras's x64 mode {mode!r}, since its compiled steps would cut 64-bit "
            'values to 32 bits. Call keras.config.set_x64_mode("off") before building the model, or use TensorFlow.'
        )


def require_tensorflow_backend(feature: str, fix: str = "") -> None:
    """Refuses a feature that only the TensorFlow backend has, unless Keras runs on that."""
    if not ON_TENSORFLOW:
        raise ModelError(
            f"{feature} needs the TensorFlow backend of Keras, but this process uses {keras.backend.backend()!r}. "
            f"Set the environment variable KERAS_BACKEND=tensorflow before Keras is imported. {fix}".strip()
        )
