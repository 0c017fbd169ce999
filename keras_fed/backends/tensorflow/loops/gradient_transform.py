"""Keeps an algorithm's carry and the round's number in variables, so that traced functions can share them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from keras_fed.algorithms.algorithm import Tensors
from keras_fed.backends.common.loops.algorithm_hooks import AlgorithmHooks
from keras_fed.backends.common.loops.gradient_transform import GradientTransform
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.tensorflow import tf_internals


class _GraphHooks(AlgorithmHooks):
    """The hooks for gradients that may be `tf.IndexedSlices`, and for shapes that are known only at run time."""

    def _tensor(self, value: Any, dtype: Any = None) -> tf.Tensor:
        return tf.convert_to_tensor(value, dtype)

    def _cast(self, value: Any, dtype: str, shape: Any) -> tf.Tensor:
        return tf.ensure_shape(tf.cast(value, dtype), shape)


class GraphTransform(GradientTransform):
    """The `GradientTransform` of TensorFlow's loops.

    Attributes:
        carry: The variables that hold the algorithm's carry, once `build` or `start` has made them.
    """

    hooks_type = _GraphHooks

    def __init__(self, plan: ModelPlan, variables: Mapping[int, Any]) -> None:
        super().__init__(plan, variables)
        self._payloads = plan.payloads_by("down", "client")
        self.round = tf.Variable(0.0, trainable=False)
        self.carry: list[tf.Variable] = []

    def set_round(self, round_index: int) -> None:
        if self._variables:
            self.round.assign(round_index, read_value=False)

    def build(self, optimizer: Any) -> None:
        """Traces `begin` to learn the form of its carry, which a traced function must have variables for."""
        if not self._variables:
            return
        specs = {key: tf.TensorSpec(spec.shape, spec.dtype) for key, spec in self._payloads.items()}

        def begin(*arrays: tf.Tensor) -> Any:
            return self._hooks.begin(self.weights(), dict(zip(specs, arrays, strict=True)), optimizer, self.round)

        self._make_carry(tf.function(begin, autograph=False).get_concrete_function(*specs.values()).structured_outputs)

    def weights(self) -> Tensors:
        return {i: tf.convert_to_tensor(tf_internals.tf_variable(variable)) for i, variable in self._variables.items()}

    def _make_carry(self, like: Any) -> None:
        def variable(value: tf.Tensor) -> tf.Variable:
            empty = tf.zeros([size or 0 for size in value.shape], value.dtype)
            return tf.Variable(empty, trainable=False, shape=value.shape)

        self.state = tf.nest.map_structure(variable, like)
        self.carry = tf.nest.flatten(self.state)

    def _carry(self) -> Any:
        return tf.nest.map_structure(tf.convert_to_tensor, self.state)

    def _write_carry(self, carry: Any, before: Any) -> None:
        if not self.carry:
            self._make_carry(carry)
        unchanged = tf.nest.flatten(before) if before else [None] * len(self.carry)
        for variable, old, new in zip(self.carry, unchanged, tf.nest.flatten(carry), strict=True):
            if new is not old:
                variable.assign(new, read_value=False)
