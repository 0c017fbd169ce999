"""Moved."""

from keras_fed.adaptation.layers import check_adapted as check  # noqa: F401
from keras_fed.adaptation.layers import check_moments, hinders_calls  # noqa: F401
