"""The stock recurrent cells over a whole sequence, with as little work as possible for each time step.

Each takes the cell, the inputs with time as their first axis, and the first states. It returns every state after
every step. The inputs' product with the kernel, and the gradients of the weights, are one matrix product for all steps.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

LOOP = "keras_fed_recurrence"  # the name of the loops over time, which XLA can compile


def lstm(cell: Any, inputs: tf.Tensor, output: tf.Tensor, carry: tf.Tensor) -> list[tf.Tensor]:
    """Runs an LSTM as one `BlockLSTM` op. `BlockLSTMV2` has Keras's order of gates, but a wrong gradient."""
    no_peepholes = tf.zeros([cell.units])
    results = tf.raw_ops.BlockLSTM(
        seq_len_max=tf.shape(inputs, tf.int64)[0],
        x=inputs,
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
    return [results.h, results.cs]


def _reordered(weight: tf.Tensor) -> tf.Tensor:
    entry, forget, candidate, output = tf.split(weight, 4, axis=-1)
    return tf.concat([entry, candidate, forget, output], -1)


def simple(cell: Any, inputs: tf.Tensor, first: tf.Tensor) -> list[tf.Tensor]:
    projected = _times(inputs, cell.kernel) + (cell.bias if cell.use_bias else 0.0)
    return [_simple(projected, tf.convert_to_tensor(cell.recurrent_kernel), first)]


@tf.custom_gradient
def _simple(projected: tf.Tensor, kernel: tf.Tensor, first: tf.Tensor) -> Any:
    states = _forwards(lambda state, x: tf.tanh(x + state @ kernel), projected, first)

    def gradient(of_states: tf.Tensor) -> tuple[tf.Tensor, ...]:
        slopes, transposed = 1 - tf.square(states), tf.transpose(kernel)
        totals, of_first = _backwards(lambda total, slope: (total * slope) @ transposed, of_states, slopes)
        return totals * slopes, _of_kernel(_previous(first, states), totals * slopes), of_first

    return states, gradient


def gru(cell: Any, inputs: tf.Tensor, first: tf.Tensor) -> list[tf.Tensor]:
    """Runs a GRU with `reset_after`, which is Keras's default."""
    input_bias, bias = tf.unstack(tf.convert_to_tensor(cell.bias) if cell.use_bias else tf.zeros([2, 3 * cell.units]))
    return [_gru(_times(inputs, cell.kernel) + input_bias, tf.convert_to_tensor(cell.recurrent_kernel), bias, first)]


@tf.custom_gradient
def _gru(projected: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, first: tf.Tensor) -> Any:
    units = kernel.shape[0]
    inputs = tuple(tf.split(projected, [2 * units, units], -1))

    def gates(recurrent: tf.Tensor, to_gates: tf.Tensor, to_candidate: tf.Tensor) -> tuple[tf.Tensor, ...]:
        of_gates, recalled = tf.split(tf.nn.bias_add(recurrent, bias), [2 * units, units], -1)
        keep, reset = tf.split(tf.sigmoid(to_gates + of_gates), 2, -1)
        return keep, reset, recalled, tf.tanh(to_candidate + reset * recalled)

    def step(state: tf.Tensor, x: tuple[tf.Tensor, ...]) -> tf.Tensor:
        keep, _, _, candidate = gates(state @ kernel, *x)
        return candidate + keep * (state - candidate)

    states = _forwards(step, inputs, first)

    def gradient(of_states: tf.Tensor) -> tuple[tf.Tensor, ...]:
        # How a state changes with what goes into each of its gates.
        previous, transposed = _previous(first, states), tf.transpose(kernel)
        keep, reset, recalled, candidate = gates(_times(previous, kernel), *inputs)
        by_candidate = (1 - keep) * (1 - tf.square(candidate))
        by_gates = [(previous - candidate) * keep * (1 - keep), by_candidate * recalled * reset * (1 - reset)]
        by_recurrent = tf.concat([*by_gates, by_candidate * reset], -1)

        def step_back(total: tf.Tensor, slopes: tuple[tf.Tensor, ...]) -> tf.Tensor:
            return total * slopes[0] + (tf.concat([total] * 3, -1) * slopes[1]) @ transposed

        totals, of_first = _backwards(step_back, of_states, (keep, by_recurrent))
        totals = tf.concat([totals] * 3, -1)
        of_projected, of_recurrent = totals * tf.concat([*by_gates, by_candidate], -1), totals * by_recurrent
        return of_projected, _of_kernel(previous, of_recurrent), tf.reduce_sum(of_recurrent, [0, 1]), of_first

    return states, gradient


def _forwards(step: Callable[[tf.Tensor, Any], tf.Tensor], inputs: Any, first: tf.Tensor) -> tf.Tensor:
    def one_step(time: tf.Tensor, state: tf.Tensor, states: tf.TensorArray) -> tuple[Any, ...]:
        state = step(state, _at(inputs, time))
        return time + 1, state, states.write(time, state)

    count = tf.shape(tf.nest.flatten(inputs)[0])[0]
    return _loop(lambda time, *_: time < count, one_step, 0, first, count)[1]


def _backwards(
    step: Callable[[tf.Tensor, Any], tf.Tensor], of_states: tf.Tensor, slopes: Any
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the gradient of each state, including what comes through later states, and that of the first."""

    def one_step(time: tf.Tensor, from_later: tf.Tensor, totals: tf.TensorArray) -> tuple[Any, ...]:
        total = from_later + _at(of_states, time)
        return time - 1, step(total, _at(slopes, time)), totals.write(time, total)

    of_states = tf.convert_to_tensor(of_states)
    count, nothing = tf.shape(of_states)[0], tf.zeros(tf.shape(of_states)[1:])
    return _loop(lambda time, *_: time >= 0, one_step, count - 1, nothing, count)[::-1]


def _loop(goes_on: Any, body: Any, start: Any, state: tf.Tensor, count: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Runs a loop over time. Returns the last state, and all that `body` has collected."""
    shape = tf.TensorShape([None, state.shape[-1]])
    empty = tf.TensorArray(state.dtype, count, element_shape=shape, name=LOOP)
    invariants = tf.TensorShape([]), shape, tf.TensorShape(None)
    first = start, state, empty
    _, state, collected = tf.while_loop(goes_on, body, first, invariants, parallel_iterations=1, name=LOOP)
    return state, collected.stack(LOOP)


def _at(sequences: Any, time: tf.Tensor) -> Any:
    return tf.nest.map_structure(lambda sequence: sequence[time], sequences)


def _previous(first: tf.Tensor, states: tf.Tensor) -> tf.Tensor:
    return tf.concat([first[None], states[:-1]], 0)


def _times(sequence: tf.Tensor, kernel: Any) -> tf.Tensor:
    return tf.tensordot(sequence, tf.convert_to_tensor(kernel), 1)


def _of_kernel(inputs: tf.Tensor, of_products: tf.Tensor) -> tf.Tensor:
    return tf.tensordot(inputs, of_products, [[0, 1], [0, 1]])
