"""Keeps dynamic loss scaling from skipping most of a small client's steps.

Keras starts with a large scale, and skips a step and halves the scale whenever the gradients overflow. `model.fit`
loses a few steps once. Every client starts afresh, though, and may have no more than those few steps. Such a client is
run again from a lower scale.
"""

from typing import Any

import tensorflow as tf

from keras_fed import keras_internals

_SKIPPED_SHARE = 0.05  # the share of its steps that a client may lose without being run again


def is_dynamic(optimizer: Any) -> bool:
    return keras_internals.loss_scale_variable(optimizer) is not None


def current(optimizer: Any) -> tf.Tensor:
    return tf.convert_to_tensor(keras_internals.loss_scale_variable(optimizer))


def start_from(optimizer: Any, scale: tf.Tensor) -> None:
    variable = keras_internals.loss_scale_variable(optimizer)
    assert variable is not None
    variable.assign(scale, read_value=False)


def retry(optimizer: Any, began_at: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns, after a client's last step, whether to run the client again and from which scale."""
    scale, steps = current(optimizer), tf.cast(optimizer.inner_optimizer.iterations, began_at.dtype)
    skipped = tf.round(tf.math.log(began_at / scale) / tf.math.log(tf.cast(2, began_at.dtype)))
    return (skipped > _SKIPPED_SHARE * steps) & (began_at > 1), tf.maximum(scale / 4, 1)
