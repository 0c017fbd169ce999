"""Moved."""

from keras_fed.adaptation.request import Summarizer  # noqa: F401
