"""Moved."""

from keras_fed.adaptation.single_layer import adapt  # noqa: F401
