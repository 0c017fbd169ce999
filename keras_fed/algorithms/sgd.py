"""For algorithms that work out a client's mean gradient from how far SGD has moved its weights."""

from typing import Any

import keras
import tensorflow as tf

from keras_fed.algorithms.algorithm import Algorithm, ClientContext
from keras_fed.errors import ArgumentError


def require_sgd(algorithm: Algorithm, optimizer: Any) -> None:
    """For `Algorithm.check`: refuses a client optimizer for which `effective_steps` does not hold."""
    if type(optimizer) is not keras.optimizers.SGD or optimizer.use_ema:
        found = type(optimizer).__name__ + " with use_ema" * bool(getattr(optimizer, "use_ema", False))
        raise ArgumentError(
            f"{type(algorithm).__name__} works out a client's gradient from its steps, which holds only for SGD, with "
            f"or without momentum. The client optimizer is {found}. Use keras.optimizers.SGD on the clients."
        )


def effective_steps(client: ClientContext) -> tf.Tensor:
    """How many steps of plain SGD would go as far as this client's steps went, on a constant gradient. At least 1.

    Without momentum that is the number of steps. FedNova's paper calls it the L1 norm of `a`.
    """
    steps, momentum = tf.cast(client.steps, tf.float64), float(client.optimizer.momentum)
    if momentum == 1:
        total = steps * (steps + 1) / 2
    else:
        total = (steps - momentum * (1 - tf.constant(momentum, tf.float64) ** steps) / (1 - momentum)) / (1 - momentum)
    if client.optimizer.nesterov:
        total = steps + momentum * total
    return tf.cast(tf.maximum(total, 1), tf.float32)
