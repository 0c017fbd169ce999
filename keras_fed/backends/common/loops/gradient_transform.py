"""Runs an algorithm's methods around the steps that an optimizer takes on a client's variables."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from keras_fed import backends, keras_internals
from keras_fed.algorithms.algorithm import Tensors
from keras_fed.backends.common.loops.algorithm_hooks import AlgorithmHooks
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.core.update import Key
from keras_fed.keras_internals import ops

Pairs = list[tuple[Any, Any]]  # (gradient, variable)


class GradientTransform:
    """The algorithm of a plan, bound to the variables that hold a client's weights. It keeps the carry.

    Args:
        variables: By position, the variable of each weight that the algorithm applies to.

    Attributes:
        ending: As for `AlgorithmHooks`.
        state: The present carry.
    """

    hooks_type = AlgorithmHooks

    def __init__(self, plan: ModelPlan, variables: Mapping[int, Any]) -> None:
        self._hooks, self._variables = self.hooks_type(plan), dict(variables)
        self._positions = {id(variable): i for i, variable in variables.items()}
        self.ending = self._hooks.ending
        self.round: Any = 0
        self.state: Any = {}

    def set_round(self, round_index: int) -> None:
        self.round = round_index

    def start(self, optimizer: Any, payloads: Mapping[Key, Any]) -> None:
        """Calls `begin` with the payloads that come down or stay. The variables must hold their starting values."""
        self._write_carry(self._hooks.begin(self.weights(), payloads, optimizer, self.round), None)

    def step(self, optimizer: Any, apply: Callable[[Pairs], Any], pairs: Pairs, batch_size: Any) -> None:
        """Passes the gradients through the algorithm's `gradients`, and then to `apply`."""
        if self._hooks.changes_gradients:
            given, before = {self._positions[id(v)]: g for g, v in pairs if id(v) in self._positions}, self._carry()
            returned, carry = self._hooks.gradients(given, self.weights(), before, optimizer, self.round, batch_size)
            self._write_carry(carry, before)
            pairs = [(g, v) for g, v in pairs if id(v) not in self._positions] + self._pairs(returned)
        if pairs:
            apply(pairs)

    def last_step(self, optimizer: Any, apply: Callable[[Pairs], Any]) -> None:
        """Applies the algorithm's `last_gradients`, if it has any."""
        if self._hooks.has_last_step:
            like = {i: keras_internals.storage(variable) for i, variable in self._variables.items()}
            if gradients := self._hooks.last_gradients(like, self._carry(), optimizer, self.round):
                apply(self._pairs(gradients))

    def end(self, optimizer: Any, start: Tensors, payloads: Mapping[Key, Any]) -> tuple[Tensors, dict[Key, Any]]:
        """Calls `end`. Returns the `ending` weights' changes since `start`, and the payloads that go up or stay."""
        weights, carry = (self.weights(), self._carry()) if self.ending else ({}, {})
        return self._hooks.end(weights, start, carry, payloads, optimizer, self.round)

    def weights(self) -> Tensors:
        """Returns the variables' values. On PyTorch, a later step changes them."""
        return {i: ops.stop_gradient(variable.value) for i, variable in self._variables.items()}

    def ending_weights(self) -> Tensors:
        """Returns the values of the `ending` weights, for `end` to get as its `start`."""
        return {i: backends.active().variables.snapshot(self._variables[i]) for i in self.ending}

    def _pairs(self, gradients: Tensors) -> Pairs:
        return [(gradient, self._variables[i]) for i, gradient in gradients.items()]

    def _carry(self) -> Any:
        return self.state

    def _write_carry(self, carry: Any, before: Any) -> None:
        """Keeps a new carry. `before` is what `_carry` gave for it, or None for a client's first."""
        self.state = carry
