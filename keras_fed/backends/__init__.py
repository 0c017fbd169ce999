"""Turns a Keras model into a program for clients, on the framework that Keras runs on. Not public.

Code above this package calls `backends.active()`, and uses only what `contract.py` describes.
"""

from __future__ import annotations

import functools
import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from keras_fed.backends.contract import Backend


@functools.cache
def active() -> Backend:
    """Returns the backend for this process's Keras, and imports it on first use."""
    import keras

    from keras_fed import keras_internals

    keras_internals.require_supported_keras()
    return importlib.import_module(f"{__name__}.{keras.backend.backend()}.backend").BACKEND
