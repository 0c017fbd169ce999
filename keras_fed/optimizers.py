"""Keras optimizers for the server that Keras does not have."""

from typing import Any

import keras
import tensorflow as tf

from keras_fed import compat

__all__ = ["LazyAdam"]


@keras.saving.register_keras_serializable("keras_fed")
class LazyAdam(keras.optimizers.Adam):
    """Adam that leaves alone the rows of a table that did not move, and their moments.

    Adam moves every row that has momentum, so on the server its cost follows the size of the tables. This costs only
    the rows that moved, and so gives other results on tables. On all other weights it is Adam. Bias correction goes
    by the number of steps, not by how often a row has moved. It takes the arguments of `keras.optimizers.Adam`.
    """

    _acts_row_by_row = True

    def update_step(self, gradient: Any, variable: Any, *learning_rate: Any) -> None:
        if not isinstance(gradient, tf.IndexedSlices):
            super().update_step(gradient, variable, *learning_rate)
            return
        rows, positions = tf.unique(gradient.indices)
        values = tf.cast(tf.math.unsorted_segment_sum(gradient.values, positions, tf.size(rows)), variable.dtype)
        index = compat.slot_index(self, variable)

        def update(slots: list[Any], rule: Any) -> tf.Tensor:
            slot = compat.tf_variable(slots[index])
            new = rule(slot.sparse_read(rows))
            slot.scatter_update(tf.IndexedSlices(new, rows))
            return new

        momentum = update(self._momentums, lambda old: old + (values - old) * (1 - self.beta_1))
        velocity = update(self._velocities, lambda old: old + (tf.square(values) - old) * (1 - self.beta_2))
        if self.amsgrad:
            velocity = update(self._velocity_hats, lambda old: tf.maximum(old, velocity))
        step = tf.cast(self.iterations + 1, variable.dtype)
        rate = tf.cast(learning_rate[0] if learning_rate else self.learning_rate, variable.dtype)
        rate *= tf.sqrt(1 - self.beta_2**step) / (1 - self.beta_1**step)
        change = rate * momentum / (tf.sqrt(velocity) + self.epsilon)
        compat.tf_variable(variable).scatter_sub(tf.IndexedSlices(change, rows))
