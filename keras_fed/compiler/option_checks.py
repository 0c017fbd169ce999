"""Says so, by name, where a setting of an optimizer would do nothing or do harm."""

import warnings

import keras

from keras_fed import _backend
from keras_fed.compiler import optimizers
from keras_fed.errors import SettingWarning


def check_client_optimizer(model: keras.Model) -> None:
    """To be called at the start of each fit, since the model may have been compiled again."""
    for optimizer in optimizers.all_stepping(model.optimizer, _backend.weights(model)):
        if isinstance(optimizer, keras.optimizers.Ftrl):
            warnings.warn(
                "Ftrl computes the weights from its own state, which on a client is fresh in every round, so it "
                "discards the global weights. Use another client optimizer.",
                SettingWarning,
                stacklevel=2,
            )
