"""Keeps dynamic loss scaling from skipping most of a small client's steps.

Keras starts with a large scale, and skips a step and halves the scale whenever the gradients overflow. `model.fit`
loses a few steps once. Every client starts afresh, though, and may have no more than those few steps. Such a client is
run again from a lower scale.
"""

from typing import Any

from keras_fed import keras_internals
from keras_fed.keras_internals import ops

_STEPS_PER_SKIP = 20  # a client may lose one step in this many without being run again


def is_dynamic(optimizer: Any) -> bool:
    return keras_internals.loss_scale_variable(optimizer) is not None


def current(optimizer: Any) -> Any:
    """Returns the scale as a tensor that later steps leave as it is."""
    return keras_internals.loss_scale_variable(optimizer) * 1


def start_from(optimizer: Any, scale: Any) -> None:
    keras_internals.loss_scale_variable(optimizer).assign(scale)


def retry(optimizer: Any, began_at: Any) -> tuple[Any, Any]:
    """Returns, after a client's last step, whether to run the client again and from which scale."""
    scale, steps = current(optimizer), ops.cast(optimizer.inner_optimizer.iterations, began_at.dtype)
    lowest = began_at * 0.5 ** (steps // _STEPS_PER_SKIP)  # each skipped step has halved the scale
    return (scale < 0.75 * lowest) & (began_at > 1), ops.maximum(scale / 4, 1)
