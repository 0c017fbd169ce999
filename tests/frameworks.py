"""Tells tests which backend Keras runs on, and lets those that are about one framework skip on the others."""

import os

import keras
import pytest

BACKEND = keras.backend.backend()


def only_on(*backends):
    """Returns a mark for a test, or a case of one, that is about these backends."""
    return pytest.mark.skipif(BACKEND not in backends, reason=f"this is about {' and '.join(backends)}")


class _SkippingTensorFlow:
    """Skips the test that uses it. A module that uses it on import fails, so that its other tests are not lost."""

    def __getattr__(self, name):
        if name.startswith("_") or "PYTEST_CURRENT_TEST" not in os.environ:
            raise AttributeError(f"tf.{name} is used outside a test, on the {BACKEND} backend")
        pytest.skip("this is about tensorflow")


if BACKEND == "tensorflow":
    import tensorflow as tf
else:
    tf = _SkippingTensorFlow()
