"""Callbacks that know about federations. Keras's own work too: to them, a round is an epoch of one batch."""

from keras_fed.callbacks.callback import Callback
from keras_fed.callbacks.callback import MetricsContext as Context
from keras_fed.callbacks.checkpoint import Checkpoint
from keras_fed.callbacks.metrics_transform import MetricsTransform

__all__ = ["Callback", "Checkpoint", "Context", "MetricsTransform"]
