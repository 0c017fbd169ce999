"""Runs the step of Keras 3's usual optimizers as one TensorFlow kernel, where Keras takes up to twenty ops."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_fed.keras_internals.optimizers import slots_of
from keras_fed.keras_internals.variables import tf_variable
from keras_fed.keras_internals.version import KERAS3

Slots = dict[str, tf.Variable]
Kernel = Callable[[Any, Any, tf.Variable, Slots, tf.Tensor], None]


def fuse_steps(optimizer: Any) -> None:
    """Makes an unbuilt optimizer use a fused kernel, if there is one. Its results stay the same, up to rounding."""
    if not KERAS3:
        return
    kind, optimizers = type(optimizer), keras.optimizers
    if kind is optimizers.SGD and optimizer.momentum:
        _use(optimizer, _momentum)
    elif kind in (optimizers.Adam, optimizers.AdamW) and not optimizer.amsgrad:
        _use(optimizer, _adam)
    elif kind is optimizers.Adagrad and optimizer.epsilon > 0:
        # Keras adds `epsilon` under the root, and the kernel has none, so the sums of squares start with it.
        optimizer.initial_accumulator_value += optimizer.epsilon
        optimizer.epsilon = 0.0
        _use(optimizer, _adagrad, by_rows=_adagrad_by_rows)


def _use(optimizer: Any, dense: Kernel, by_rows: Kernel | None = None) -> None:
    stock = optimizer.update_step

    def update_step(gradient: Any, variable: Any, rate: Any) -> None:
        held, kernel = tf_variable(variable), by_rows if isinstance(gradient, tf.IndexedSlices) else dense
        if kernel is None or held.dtype not in (tf.float32, tf.float64):
            return stock(gradient, variable, rate)
        kernel(optimizer, tf.cast(gradient, held.dtype), held, slots_of(optimizer, variable), tf.cast(rate, held.dtype))

    vars(optimizer)["update_step"] = update_step


def _momentum(optimizer: Any, gradient: tf.Tensor, weight: tf.Variable, slots: Slots, rate: tf.Tensor) -> None:
    tf.raw_ops.ResourceApplyKerasMomentum(
        var=weight.handle,
        accum=slots["momentums"].handle,
        lr=rate,
        grad=gradient,
        momentum=tf.constant(optimizer.momentum, weight.dtype),
        use_nesterov=optimizer.nesterov,
    )


def _adam(optimizer: Any, gradient: tf.Tensor, weight: tf.Variable, slots: Slots, rate: tf.Tensor) -> None:
    number = functools.partial(tf.constant, dtype=weight.dtype)
    step, beta_1, beta_2 = tf.cast(optimizer.iterations + 1, weight.dtype), optimizer.beta_1, optimizer.beta_2
    tf.raw_ops.ResourceApplyAdam(
        var=weight.handle,
        m=slots["_momentums"].handle,
        v=slots["_velocities"].handle,
        beta1_power=number(beta_1) ** step,
        beta2_power=number(beta_2) ** step,
        lr=rate,
        beta1=number(beta_1),
        beta2=number(beta_2),
        epsilon=number(optimizer.epsilon),
        grad=gradient,
    )


def _adagrad(optimizer: Any, gradient: tf.Tensor, weight: tf.Variable, slots: Slots, rate: tf.Tensor) -> None:
    tf.raw_ops.ResourceApplyAdagrad(var=weight.handle, accum=slots["_accumulators"].handle, lr=rate, grad=gradient)


def _adagrad_by_rows(optimizer: Any, gradient: Any, weight: tf.Variable, slots: Slots, rate: tf.Tensor) -> None:
    """Takes Adagrad's sparse step. Keras's searches the whole table for a zero divisor, in a slow branch."""
    squares, values, rows = slots["_accumulators"], gradient.values, gradient.indices
    squares.scatter_add(tf.IndexedSlices(tf.square(values), rows))
    weight.scatter_sub(tf.IndexedSlices(rate * values / tf.sqrt(tf.gather(squares, rows)), rows))
