"""Runs a stock LSTM on a CPU as one op for the whole sequence, as Keras does on a GPU with cuDNN.

Keras's own loop takes about a hundred small ops per time step, forwards and back.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_fed import _backend


@contextlib.contextmanager
def in_use(model: keras.Model) -> Iterator[None]:
    """For tracing. The op has no second derivative, which only a step or a loss of the user's could ask for."""
    is_stock = not any(_backend.overrides(model, name) for name in ("train_step", "test_step", "compute_loss"))
    with contextlib.ExitStack() as patched:
        if _backend.KERAS3 and is_stock and not tf.config.get_visible_devices("GPU"):
            for layer in filter(_fits, _backend.layers(model)):
                patched.enter_context(_backend.attributes(layer, inner_loop=functools.partial(_inner_loop, layer)))
        yield


def _fits(layer: Any) -> bool:
    if type(layer) is not keras.layers.LSTM or layer.unroll or layer.use_cudnn is True:
        return False
    cell = layer.cell
    return (
        type(cell) is keras.layers.LSTMCell
        and (cell.activation, cell.recurrent_activation) == (keras.activations.tanh, keras.activations.sigmoid)
        and cell.compute_dtype == cell.variable_dtype == "float32"
        and not (cell.dropout or cell.recurrent_dropout)
    )


def _inner_loop(layer: Any, sequences: tf.Tensor, initial_state: Any, mask: Any, training: bool = False) -> Any:
    """As `RNN.inner_loop`: the last output, all outputs, and the last states."""
    mask = None if mask is None else tf.nest.flatten(mask)[0]
    if mask is not None and mask.shape.rank != 2:
        return type(layer).inner_loop(layer, sequences, initial_state, mask, training)
    if layer.go_backwards:
        sequences, mask = tf.reverse(sequences, [1]), None if mask is None else tf.reverse(mask, [1])
    if mask is None:
        outputs, carries = _run(layer.cell, sequences, *initial_state)
        return outputs[:, -1], outputs, [outputs[:, -1], carries[:, -1]]

    # Each example's real steps go first. A masked step then takes the result of the last real one before it.
    mask = tf.cast(mask, tf.bool)
    order = tf.argsort(tf.cast(~mask, tf.int32), axis=1, stable=True)
    outputs, carries = _run(layer.cell, tf.gather(sequences, order, batch_dims=1), *initial_state)
    taken = tf.cumsum(tf.cast(mask, tf.int32), axis=1)

    def after(steps: tf.Tensor, first: tf.Tensor, later: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.concat([first[:, None], later], 1), steps, batch_dims=1)

    states = [after(taken[:, -1], *pair) for pair in zip(initial_state, (outputs, carries), strict=True)]
    outputs = after(taken, tf.zeros_like(initial_state[0]), outputs)
    if layer.zero_output_for_mask:
        outputs = tf.where(mask[:, :, None], outputs, 0.0)
    return outputs[:, -1], outputs, states


def _run(cell: Any, sequences: tf.Tensor, output: tf.Tensor, carry: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The output and the carry after each step.

    `BlockLSTMV2` has Keras's order of gates, but TensorFlow gives it the gradient of this op, which is wrong for it.
    """
    no_peepholes = tf.zeros([cell.units])
    results = tf.raw_ops.BlockLSTM(
        seq_len_max=tf.shape(sequences, tf.int64)[1],
        x=tf.transpose(sequences, [1, 0, 2]),
        cs_prev=carry,
        h_prev=output,
        w=_reordered(tf.concat([tf.convert_to_tensor(cell.kernel), tf.convert_to_tensor(cell.recurrent_kernel)], 0)),
        wci=no_peepholes,
        wcf=no_peepholes,
        wco=no_peepholes,
        b=_reordered(tf.convert_to_tensor(cell.bias)) if cell.use_bias else tf.zeros([4 * cell.units]),
        forget_bias=0.0,
        cell_clip=-1.0,
    )
    return tf.transpose(results.h, [1, 0, 2]), tf.transpose(results.cs, [1, 0, 2])


def _reordered(weight: tf.Tensor) -> tf.Tensor:
    entry, forget, candidate, output = tf.split(weight, 4, axis=-1)
    return tf.concat([entry, candidate, forget, output], -1)
