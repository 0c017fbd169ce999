"""Runs the stock recurrent layers on a CPU in a quicker form, as Keras does on a GPU with cuDNN.

Keras's own loop takes about a hundred small ops per time step, forwards and back, and XLA cannot compile its gradient.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.backends.tensorflow.rewrites import recurrences

_FORMS: dict[type, tuple[Any, Any]] = {
    keras.layers.LSTM: (keras.layers.LSTMCell, recurrences.lstm),
    keras.layers.GRU: (keras.layers.GRUCell, recurrences.gru),
    keras.layers.SimpleRNN: (keras.layers.SimpleRNNCell, recurrences.simple),
}


@contextlib.contextmanager
def in_use(model: keras.Model) -> Iterator[None]:
    """Switches the model's recurrent layers to the quicker forms while its step is traced.

    Those have no second derivative. A custom step or `compute_loss` could ask for one, so it keeps Keras's loop.
    """
    is_stock = not any(keras_internals.overrides(model, name) for name in ("train_step", "test_step", "compute_loss"))
    with contextlib.ExitStack() as patched:
        if keras_internals.KERAS3 and is_stock and not tf.config.get_visible_devices("GPU"):
            for layer in filter(_fits, keras_internals.layers(model)):
                patched.enter_context(
                    keras_internals.attributes(layer, inner_loop=functools.partial(_inner_loop, layer))
                )
        yield


def _fits(layer: Any) -> bool:
    """Returns whether a layer is a stock recurrent layer with settings that a quicker form supports."""
    if type(layer) not in _FORMS or layer.unroll or getattr(layer, "use_cudnn", None) is True:
        return False
    cell: Any = layer.cell
    return (
        type(layer.cell) is _FORMS[type(layer)][0]
        and cell.activation is keras.activations.tanh
        and getattr(cell, "recurrent_activation", keras.activations.sigmoid) is keras.activations.sigmoid
        and getattr(cell, "reset_after", True)
        and cell.compute_dtype == cell.variable_dtype == "float32"
        and not (cell.dropout or cell.recurrent_dropout)
    )


def _inner_loop(layer: Any, sequences: tf.Tensor, initial_state: Any, mask: Any, training: bool = False) -> Any:
    """Replaces `RNN.inner_loop`. Returns the last output, all outputs, and the last states."""
    mask = None if mask is None else tf.nest.flatten(mask)[0]
    if mask is not None and mask.shape.rank != 2:
        return type(layer).inner_loop(layer, sequences, initial_state, mask, training)
    first_states = tf.nest.flatten(initial_state)
    if layer.go_backwards:
        sequences, mask = tf.reverse(sequences, [1]), None if mask is None else tf.reverse(mask, [1])
    if mask is None:
        every = _run(layer, sequences, first_states)
        return every[0][:, -1], every[0], [states[:, -1] for states in every]

    # Each example's real steps go first. A masked step then takes the result of the last real one before it.
    mask = tf.cast(mask, tf.bool)
    order = tf.argsort(tf.cast(~mask, tf.int32), axis=1, stable=True)
    every = _run(layer, tf.gather(sequences, order, batch_dims=1), first_states)
    taken = tf.cumsum(tf.cast(mask, tf.int32), axis=1)

    def after(steps: tf.Tensor, first: tf.Tensor, later: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.concat([first[:, None], later], 1), steps, batch_dims=1)

    states = [after(taken[:, -1], *pair) for pair in zip(first_states, every, strict=True)]
    outputs = after(taken, tf.zeros_like(first_states[0]), every[0])
    if layer.zero_output_for_mask:
        outputs = tf.where(mask[:, :, None], outputs, 0.0)
    return outputs[:, -1], outputs, states


def _run(layer: Any, sequences: tf.Tensor, first_states: list[tf.Tensor]) -> list[tf.Tensor]:
    """Returns each of the cell's states after every time step. The first state is the output."""
    states = _FORMS[type(layer)][1](layer.cell, tf.transpose(sequences, [1, 0, 2]), *first_states)
    by_example = [tf.transpose(state, [1, 0, 2]) for state in states]
    for state in by_example:
        state.set_shape([*sequences.shape[:2], layer.cell.units])
    return by_example
