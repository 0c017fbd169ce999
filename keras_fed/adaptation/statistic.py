"""Moved."""

from keras_fed.adaptation.summaries import Arrays  # noqa: F401
