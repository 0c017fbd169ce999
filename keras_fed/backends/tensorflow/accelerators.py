"""TensorFlow's GPUs. `accelerators_contract.Accelerators` describes the functions."""

import contextlib
import functools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_fed.backends.tensorflow import tf_internals

# cuDNN and cuBLAS report a lack of memory as other kinds of error.
_NO_MEMORY = ("resource_exhausted", "out of memory", "oom when allocating", "alloc_failed", "dst tensor is not init")


def names() -> tuple[str, ...]:
    # Listing logical devices starts TensorFlow's runtime, after which the user cannot configure any.
    has_any = tf.config.get_visible_devices("GPU")
    return tuple(device.name for device in tf.config.list_logical_devices("GPU")) if has_any else ()


def memory() -> int:
    return _memory_of(names())


@functools.cache
def _memory_of(devices: tuple[str, ...]) -> int:
    with tf.compat.v1.Session(graph=tf.Graph()) as session:  # the only public way to a device's limit
        found = session.list_devices()
    return min(device.memory_limit_bytes for device in found if short(device.name) in map(short, devices))


def short(name: str) -> tuple[str, int]:
    """Returns a device's type and number, which are the same however its name is spelt."""
    spec = tf.DeviceSpec.from_string(name)
    return spec.device_type, spec.device_index or 0


def is_out_of_memory(error: BaseException) -> bool:
    said = error.message.lower() if isinstance(error, tf.errors.OpError) else ""
    return isinstance(error, tf.errors.ResourceExhaustedError) or any(words in said for words in _NO_MEMORY)


def beside(tensor: tf.Tensor, variable: Any) -> tf.Tensor:
    with tf.device(tf_internals.tf_variable(variable).handle.device):
        return tf.identity(tensor)


def together(model: keras.Model) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()  # TensorFlow runs each lookup where its table is


def used_by(model: keras.Model) -> tuple[str, ...]:
    """Returns the devices of the model's strategy, or else all GPUs."""
    strategy = tf_internals.strategy(model)
    return names() if strategy is None else tuple(strategy.extended.worker_devices)


class VariableBuffer:
    """An `ExampleBuffer` in a variable. A GPU has no scatter for small integers, so floats hold them, exactly."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, device: str) -> None:
        self._device, self._dtype, self._stored = device, tf.as_dtype(dtype), np.promote_types(dtype, np.float16)
        with tf.device(device), tf_internals.outside_strategy():
            self._held = tf.Variable(tf.zeros(shape, self._stored), trainable=False)

    def write(self, places: np.ndarray, values: np.ndarray) -> None:
        with tf.device(self._device):
            updates = tf.constant(values.astype(self._stored, copy=False))
            tf.raw_ops.ResourceScatterUpdate(resource=self._held.handle, indices=places, updates=updates)

    def take(self, places: np.ndarray) -> tf.Tensor:
        with tf.device(self._device):
            return tf.cast(self._held.sparse_read(places), self._dtype)


def buffer(model: keras.Model, replica: int, shape: tuple[int, ...], dtype: np.dtype) -> VariableBuffer:
    devices = used_by(model)
    return VariableBuffer(shape, dtype, devices[replica % len(devices)])
