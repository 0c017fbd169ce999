"""What a client does with the gradients of a step, under each algorithm. Both loops use this."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_fed import _backend
from keras_fed.algorithms import FedProx, FedSGD
from keras_fed.compiler.config import Recipe

Pairs = list[tuple[Any, Any]]  # (gradient, variable)


class Descent:
    """Args:
        variables: Each variable that is trained, paired with the model's weight that it stands for.

    Attributes:
        state: Variables of its own, all of which `start` sets.
    """

    def __init__(self, recipe: Recipe, variables: Sequence[tuple[Any, Any]]) -> None:
        algorithm = recipe.algorithm
        self._mu, self._one_step = algorithm.mu if isinstance(algorithm, FedProx) else 0, isinstance(algorithm, FedSGD)
        self._variables = [v for v, weight in variables if self._one_step or (self._mu and not recipe.is_local(weight))]
        # FedProx keeps the global weights here, and FedSGD the sum of the gradients.
        self._kept = {
            id(v): tf.Variable(tf.zeros(v.shape, _backend.tf_variable(v).dtype), False) for v in self._variables
        }
        self._examples = tf.Variable(0, False, dtype=tf.int64)
        self.state = [*self._kept.values(), *[self._examples] * self._one_step]

    def start(self) -> None:
        """Once the variables hold what the client starts from."""
        for variable in self._variables:
            value = tf.convert_to_tensor(_backend.tf_variable(variable))
            self._kept[id(variable)].assign(tf.zeros_like(value) if self._one_step else value, read_value=False)
        if self._one_step:
            self._examples.assign(0, read_value=False)

    def step(self, optimizer: Any, apply: Callable[[Pairs], Any], pairs: Pairs, examples: Any) -> None:
        if not self._one_step:
            apply([(self._pulled_back(optimizer, gradient, variable), variable) for gradient, variable in pairs])
            return
        self._examples.assign_add(tf.cast(examples, tf.int64), read_value=False)
        for gradient, variable in pairs:
            total = self._kept[id(variable)]
            if isinstance(gradient, tf.IndexedSlices):
                total.scatter_add(tf.IndexedSlices(gradient.values * tf.cast(examples, total.dtype), gradient.indices))
            else:
                total.assign_add(gradient * tf.cast(examples, total.dtype), read_value=False)

    def finish(self, apply: Callable[[Pairs], Any]) -> None:
        if self._one_step:
            totals = (self._kept[id(variable)] for variable in self._variables)
            means = [total / tf.cast(tf.maximum(self._examples, 1), total.dtype) for total in totals]
            apply(list(zip(means, self._variables, strict=True)))

    def _pulled_back(self, optimizer: Any, gradient: Any, variable: Any) -> Any:
        if id(variable) not in self._kept:
            return gradient
        pull = self._mu * (_backend.tf_variable(variable) - self._kept[id(variable)])
        return tf.convert_to_tensor(gradient) + _backend.scaled_like_gradients(optimizer, pull)
