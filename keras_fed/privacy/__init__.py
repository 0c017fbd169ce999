"""Differential privacy for whole clients, for `from_keras(privacy=)`. It needs the extra `privacy`."""

from keras_fed.privacy.accountant import noise_multiplier_for
from keras_fed.privacy.gaussian_dp import GaussianDP

__all__ = ["GaussianDP", "noise_multiplier_for"]
