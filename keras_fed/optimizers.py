"""Keras optimizers for the server that Keras does not have."""

import types
from collections.abc import Callable, Mapping
from typing import Any

import keras

from keras_fed import keras_internals

# The import hook can load this module while `keras_internals` is half imported, so take only its submodules up here.
from keras_fed.keras_internals import sliced_gradients
from keras_fed.keras_internals.operations import ops
from keras_fed.keras_internals.optimizers import outside_trace

__all__ = ["LazyAdam", "Yogi"]


@keras.saving.register_keras_serializable("keras_fed")
class LazyAdam(keras.optimizers.Adam):
    """Adam that leaves alone the rows of a table that did not move, and their moments.

    Adam moves every row that has momentum, so on the server its cost follows the size of the tables. This costs only
    the rows that moved, and so gives other results on tables. On all other weights it is Adam. Bias correction goes
    by the number of steps, not by how often a row has moved. The server holds the moments of a table of 4 MB or more
    only for the rows that have moved. It takes the arguments of `keras.optimizers.Adam`. As a client's optimizer on
    JAX or PyTorch, where gradients are dense, it is Adam.
    """

    _acts_row_by_row = True
    # The server sets this during its step: by each table's slot index, a function from rows to places in the moments.
    _tables: Mapping[int, Callable[[Any], Any]] = types.MappingProxyType({})

    def add_variable_from_reference(self, *args: Any, **kwargs: Any) -> Any:
        return keras_internals.add_slot(super().add_variable_from_reference, *args, **kwargs)

    def update_step(self, gradient: Any, variable: Any, *learning_rate: Any) -> None:
        index = keras_internals.slot_index(self, variable)
        if sliced_gradients.is_sliced(gradient):
            rows, values = sliced_gradients.summed_rows(gradient)
        elif index in self._tables:  # only on TensorFlow does Keras keep slices, and not where it clips or accumulates
            rows, values = sliced_gradients.nonzero_rows(gradient)
        else:
            super().update_step(gradient, variable, *learning_rate)
            return
        values = _like(variable, values)
        places = self._tables[index](rows) if index in self._tables else rows

        def update(slots: list[Any], rule: Callable[[Any], Any]) -> Any:
            new = rule(sliced_gradients.read_rows(slots[index], places))
            sliced_gradients.assign_rows(slots[index], places, new)
            return new

        momentums, velocities, largest = keras_internals.adam_slots(self)
        momentum = update(momentums, lambda old: old + (values - old) * (1 - self.beta_1))
        velocity = update(velocities, lambda old: old + (ops.square(values) - old) * (1 - self.beta_2))
        if self.amsgrad:
            velocity = update(largest, lambda old: _like(variable, ops.maximum(old, velocity)))
        sliced_gradients.subtract_from_rows(variable, rows, _step(self, learning_rate, variable, momentum, velocity))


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
            with outside_trace():
                for slot in map(keras_internals.storage, keras_internals.adam_slots(self)[1]):
                    slot.assign(ops.ones_like(ops.convert_to_tensor(slot)) * self.initial_accumulator_value)

    def update_step(self, gradient: Any, variable: Any, *learning_rate: Any) -> None:
        gradient = _like(variable, sliced_gradients.as_dense(gradient))
        index, square = keras_internals.slot_index(self, variable), ops.square(gradient)
        momentum, velocity = (keras_internals.storage(slots[index]) for slots in keras_internals.adam_slots(self)[:2])
        momentum.assign_add((gradient - momentum) * (1 - self.beta_1))
        velocity.assign_add((1 - self.beta_2) * ops.sign(square - velocity) * square)
        keras_internals.storage(variable).assign_sub(_step(self, learning_rate, variable, momentum, velocity))

    def get_config(self) -> dict[str, Any]:
        config = {name: value for name, value in super().get_config().items() if name != "amsgrad"}
        return {**config, "initial_accumulator_value": self.initial_accumulator_value}


def _step(optimizer: Any, passed: tuple[Any, ...], variable: Any, momentum: Any, velocity: Any) -> Any:
    """Returns what Adam subtracts from a variable, given its new moments. Only Keras 3 has `passed` a rate."""
    step = _like(variable, optimizer.iterations + 1)
    rate = _like(variable, passed[0] if passed else optimizer.learning_rate)
    rate = rate * _like(variable, ops.sqrt(1 - optimizer.beta_2**step)) / (1 - optimizer.beta_1**step)
    return rate * momentum / (_like(variable, ops.sqrt(velocity)) + optimizer.epsilon)


def _like(variable: Any, value: Any) -> Any:
    """Casts a value to the variable's type. Some of `keras.ops` need that after them, as they lower float64."""
    return ops.cast(value, keras_internals.dtype_of(variable).name)
