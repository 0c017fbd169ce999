"""Moved."""

from keras_fed.backends.common.padding import COUNTED, UNPADDED, layouts, list_inputs, with_layouts  # noqa: F401
