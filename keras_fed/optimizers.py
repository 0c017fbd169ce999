"""Keras optimizers for the server that Keras does not have."""

import types
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from keras_fed import keras_internals

__all__ = ["LazyAdam", "Yogi"]


@keras.saving.register_keras_serializable("keras_fed")
class LazyAdam(keras.optimizers.Adam):
    """Adam that leaves alone the rows of a table that did not move, and their moments.

    Adam moves every row that has momentum, so on the server its cost follows the size of the tables. This costs only
    the rows that moved, and so gives other results on tables. On all other weights it is Adam. Bias correction goes
    by the number of steps, not by how often a row has moved. The server holds the moments of a table of 4 MB or more
    only for the rows that have moved. It takes the arguments of `keras.optimizers.Adam`.
    """

    _acts_row_by_row = True
    # By slot index, the server's tables, each with a function from rows to their places in the moments.
    _tables: Mapping[int, Callable[[tf.Tensor], tf.Tensor]] = types.MappingProxyType({})

    def add_variable_from_reference(self, *args: Any, **kwargs: Any) -> Any:
        return keras_internals.add_slot(super().add_variable_from_reference, *args, **kwargs)

    def update_step(self, gradient: Any, variable: Any, *learning_rate: Any) -> None:
        index = keras_internals.slot_index(self, variable)
        if index in self._tables and not isinstance(gradient, tf.IndexedSlices):
            # Keras makes a gradient dense where it clips or accumulates it.
            moved = tf.where(tf.reduce_any(gradient != 0, list(range(1, len(variable.shape)))))[:, 0]
            gradient = tf.IndexedSlices(tf.gather(gradient, moved), moved)
        if not isinstance(gradient, tf.IndexedSlices):
            super().update_step(gradient, variable, *learning_rate)
            return
        rows, positions = tf.unique(gradient.indices)
        values = tf.cast(tf.math.unsorted_segment_sum(gradient.values, positions, tf.size(rows)), variable.dtype)
        places = self._tables.get(index, tf.identity)(rows)

        def update(slots: list[Any], rule: Any) -> tf.Tensor:
            slot = keras_internals.storage(slots[index])
            new = rule(slot.sparse_read(places))
            slot.scatter_update(tf.IndexedSlices(new, places))
            return new

        momentums, velocities, largest = keras_internals.adam_slots(self)
        momentum = update(momentums, lambda old: old + (values - old) * (1 - self.beta_1))
        velocity = update(velocities, lambda old: old + (tf.square(values) - old) * (1 - self.beta_2))
        if self.amsgrad:
            velocity = update(largest, lambda old: tf.maximum(old, velocity))
        change = _corrected_rate(self, learning_rate, variable.dtype) * momentum / (tf.sqrt(velocity) + self.epsilon)
        keras_internals.storage(variable).scatter_sub(tf.IndexedSlices(change, rows))


@keras.saving.register_keras_serializable("keras_fed")
class Yogi(keras.optimizers.Adam):
    """Adam whose second moment moves by steps of bounded size: `v += (1 - beta_2) * sign(g^2 - v) * g^2`.

    On the server it is FedYogi. The defaults and the bias correction are those of TensorFlow Federated. It also takes
    the arguments that all Keras optimizers take.
    """

    _acts_row_by_row = True

    def __init__(
        self,
        learning_rate: Any = 0.01,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-3,
        initial_accumulator_value: float = 1e-6,
        name: str = "yogi",
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, beta_1, beta_2, epsilon, False, name=name, **kwargs)
        self.initial_accumulator_value = initial_accumulator_value

    def build(self, variables: Any) -> None:
        if not keras_internals.is_built(self):
            super().build(variables)
            with tf.init_scope():
                for slot in map(keras_internals.storage, keras_internals.adam_slots(self)[1]):
                    slot.assign(tf.ones_like(slot) * self.initial_accumulator_value)

    def update_step(self, gradient: Any, variable: Any, *learning_rate: Any) -> None:
        gradient, index = (
            tf.cast(tf.convert_to_tensor(gradient), variable.dtype),
            keras_internals.slot_index(self, variable),
        )
        momentum, velocity = (keras_internals.storage(slots[index]) for slots in keras_internals.adam_slots(self)[:2])
        momentum.assign_add((gradient - momentum) * (1 - self.beta_1))
        velocity.assign_add((1 - self.beta_2) * tf.sign(tf.square(gradient) - velocity) * tf.square(gradient))
        rate = _corrected_rate(self, learning_rate, variable.dtype)
        keras_internals.storage(variable).assign_sub(rate * momentum / (tf.sqrt(velocity) + self.epsilon))

    def get_config(self) -> dict[str, Any]:
        config = {name: value for name, value in super().get_config().items() if name != "amsgrad"}
        return {**config, "initial_accumulator_value": self.initial_accumulator_value}


def _corrected_rate(optimizer: Any, passed: tuple[Any, ...], dtype: Any) -> tf.Tensor:
    """The rate, which only Keras 3 passes to a step, with Adam's correction of bias."""
    step, rate = (
        tf.cast(optimizer.iterations + 1, dtype),
        tf.cast(passed[0] if passed else optimizer.learning_rate, dtype),
    )
    return rate * tf.sqrt(1 - optimizer.beta_2**step) / (1 - optimizer.beta_1**step)
