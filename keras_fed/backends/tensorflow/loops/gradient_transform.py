"""Runs an algorithm's methods around the steps of a client. Every loop uses this."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.algorithms import means
from keras_fed.algorithms import payloads as payload_arrays
from keras_fed.algorithms.algorithm import ClientContext, Tensors, overrides
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.core.update import Key
from keras_fed.errors import ArgumentError, Error, gist

Pairs = list[tuple[Any, Any]]  # (gradient, variable)


class GradientTransform:
    """The algorithm of a plan, bound to the variables that hold a client's weights.

    Args:
        variables: By position, the variable of each weight that the algorithm applies to. Here a compact table looks
            like any other weight.

    Attributes:
        carry: The variables that hold the algorithm's carry, once `build` or `start` has made them.
        ending: The positions of the weights whose changes `end` returns. It is empty if the algorithm has no `end`.
    """

    def __init__(self, plan: ModelPlan, variables: Mapping[int, Any]) -> None:
        self._plan, self._algorithm, self._variables = plan, plan.config.algorithm, dict(variables)
        self._positions = {id(variable): i for i, variable in variables.items()}
        self.round = tf.Variable(0.0, trainable=False)
        self._nest: Any = None  # of the carry's variables
        self.carry: list[tf.Variable] = []
        self.ending = list(variables) if overrides(self._algorithm, "end") else []

    def set_round(self, round_index: int) -> None:
        if self._variables:
            self.round.assign(round_index, read_value=False)

    def build(self, optimizer: Any) -> None:
        """Traces `begin` to learn the form of its carry, which a traced function must have variables for."""
        if not self._variables:
            return
        specs = {key: tf.TensorSpec(s.shape, s.dtype) for key, s in self._plan.payloads_by("down", "client").items()}

        def begin(*arrays: tf.Tensor) -> Any:
            return self._begin(optimizer, dict(zip(specs, arrays, strict=True)))

        self._make_carry(tf.function(begin, autograph=False).get_concrete_function(*specs.values()).structured_outputs)

    def start(self, optimizer: Any, payloads: Mapping[Key, tf.Tensor]) -> None:
        """Calls `begin` with the payloads that come down or stay. The variables must hold their starting values."""
        if not self._variables:
            return
        carry = self._begin(optimizer, payloads)
        if self._nest is None:
            self._make_carry(carry)
        for variable, value in zip(self.carry, tf.nest.flatten(carry), strict=True):
            variable.assign(value, read_value=False)

    def step(self, optimizer: Any, apply: Callable[[Pairs], Any], pairs: Pairs, batch_size: Any) -> None:
        """Passes the gradients through the algorithm's `gradients`, and then to `apply`."""
        if self._variables and overrides(self._algorithm, "gradients"):
            scale = _loss_scale(optimizer)
            raw = {self._positions[id(v)]: g for g, v in pairs if id(v) in self._positions}
            given = {i: tf.convert_to_tensor(g) for i, g in raw.items()}
            given = given if scale is None else {i: g / tf.cast(scale, g.dtype) for i, g in given.items()}
            carry = self._read_carry()
            before = tf.nest.flatten(carry)
            with self._calling("gradients"):
                context = self._context(optimizer, batch_size)
                result = self._algorithm.gradients(dict(given), self.weights(), carry, context)
                self._check_carry(carry)
                for variable, old, new in zip(self.carry, before, tf.nest.flatten(carry), strict=True):
                    if new is not old:
                        variable.assign(new, read_value=False)
                returned = self._pairs(result, scale)
            # An untouched gradient keeps its sparse form, since Keras treats the slices of a repeated id one by one.
            untouched = {id(self._variables[i]): raw[i] for i in raw if result.get(i) is given[i]}
            pairs = [(g, v) for g, v in pairs if id(v) not in self._positions]
            pairs += [(untouched.get(id(v), g), v) for g, v in returned]
        if pairs:
            apply(pairs)

    def last_step(self, optimizer: Any, apply: Callable[[Pairs], Any]) -> None:
        """Applies the algorithm's `last_gradients`, if it has any."""
        if self._variables and overrides(self._algorithm, "last_gradients"):
            with self._calling("last_gradients"):
                gradients = self._algorithm.last_gradients(self._read_carry(), self._context(optimizer))
                pairs = self._pairs(gradients, _loss_scale(optimizer))
            if pairs:
                apply(pairs)

    def end(
        self, optimizer: Any, start: Tensors, payloads: Mapping[Key, tf.Tensor]
    ) -> tuple[Tensors, dict[Key, tf.Tensor]]:
        """Calls `end`. Returns the `ending` weights' changes since `start`, and the payloads that go up or stay."""
        specs, method = self._plan.payloads_by("up", "client"), f"{type(self._algorithm).__name__}.end"
        wanted = payload_arrays.own(self._algorithm, specs)
        if not self.ending:
            return {}, _tensors(payload_arrays.by_key(method, {}, wanted, payloads, ()), wanted)
        dtypes = {i: self._plan.weights[i].dtype for i in self.ending}
        change = {i: tf.cast(now, dtypes[i]) - tf.cast(start[i], dtypes[i]) for i, now in self.weights().items()}
        with self._calling("end"):
            given, context = means.current(self._plan.payloads, payloads), self._context(optimizer)
            result = self._algorithm.end(change, self._read_carry(), self._by_name(given), context)
            sent, named = payload_arrays.pair(method, result, self.ending)
            allowed = payload_arrays.by_name(self._algorithm, ("up", "client"), {})
            arrays = _tensors(payload_arrays.by_key(method, named, wanted, given, list(allowed)), wanted)
            if means.TERMS in self._plan.payloads:
                arrays |= means.reported(self._plan.payloads, payloads, arrays, context.learning_rate)
            shapes = {i: tf_internals.tf_variable(self._variables[i]).shape for i in self.ending}
            return {i: tf.ensure_shape(tf.cast(sent[i], dtypes[i]), shapes[i]) for i in sent}, _tensors(arrays, specs)

    def weights(self) -> Tensors:
        return {i: tf.convert_to_tensor(tf_internals.tf_variable(variable)) for i, variable in self._variables.items()}

    def _begin(self, optimizer: Any, payloads: Mapping[Key, tf.Tensor]) -> Any:
        with self._calling("begin"):
            given = self._by_name(means.current(self._plan.payloads, payloads))
            carry = self._algorithm.begin(self.weights(), given, self._context(optimizer))
            if not isinstance(carry, dict):
                raise TypeError(f"it must return a dict, but returned a {type(carry).__name__}")
            return tf.nest.map_structure(tf.convert_to_tensor, carry)

    def _make_carry(self, like: Any) -> None:
        def variable(value: tf.Tensor) -> tf.Variable:
            empty = tf.zeros([size or 0 for size in value.shape], value.dtype)
            return tf.Variable(empty, trainable=False, shape=value.shape)

        self._nest = tf.nest.map_structure(variable, like)
        self.carry = tf.nest.flatten(self._nest)

    def _check_carry(self, carry: Any) -> None:
        try:
            tf.nest.assert_same_structure(self._nest, carry, check_types=False)
        except (ValueError, TypeError):
            raise ArgumentError(
                f"{type(self._algorithm).__name__}.gradients may replace values in `carry`, but not add or remove any. "
                f"Create each in `begin`, which made the keys {list(self._nest)}. Now there are {list(carry)}."
            ) from None

    def _read_carry(self) -> Any:
        return tf.nest.map_structure(tf.convert_to_tensor, self._nest)

    def _by_name(self, payloads: Mapping[Key, tf.Tensor]) -> dict[str, Any]:
        return payload_arrays.by_name(self._algorithm, ("down", "client"), payloads)

    def _context(self, optimizer: Any, batch_size: Any = 0) -> ClientContext:
        inner = optimizer.inner_optimizer if keras_internals.is_loss_scaled(optimizer) else optimizer
        return ClientContext(inner, tf.convert_to_tensor(self.round), tf.cast(batch_size, tf.float32))

    def _pairs(self, gradients: Any, scale: tf.Tensor | None) -> Pairs:
        if not isinstance(gradients, Mapping) or not gradients.keys() <= self._variables.keys():
            raise TypeError(f"it must return a dict of gradients whose keys are among {list(self._variables)}")
        pairs = []
        for i, gradient in gradients.items():
            held = tf_internals.tf_variable(self._variables[i])
            gradient = tf.convert_to_tensor(gradient, held.dtype)
            gradient.shape.assert_is_compatible_with(held.shape)
            pairs.append((gradient if scale is None else gradient * tf.cast(scale, held.dtype), self._variables[i]))
        return pairs

    @contextlib.contextmanager
    def _calling(self, method: str) -> Iterator[None]:
        """Turns what a method of the algorithm raises into an `ArgumentError` that says what to do."""
        try:
            yield
        except Error:
            raise
        except KeyError as error:
            raise ArgumentError(
                f"{type(self._algorithm).__name__}.{method} failed ({gist(error)}). Create each key of `carry` in "
                f"`begin`, and declare each payload in `payloads`. The weights have the keys {list(self._variables)}."
            ) from error
        except Exception as error:
            raise ArgumentError(
                f"{type(self._algorithm).__name__}.{method} failed ({gist(error)}). It is traced into the client's "
                "step, so it needs TensorFlow ops, with tf.where in place of an `if` on a tensor. To debug it, compile "
                "the model with run_eagerly=True."
            ) from error


def _loss_scale(optimizer: Any) -> tf.Tensor | None:
    """Returns the factor that is still in the gradients when the optimizer gets them. An algorithm never sees it."""
    one = tf.constant(1.0)
    scale = keras_internals.scaled_like_gradients(optimizer, one)
    return None if scale is one else scale


def _tensors(arrays: Mapping[Key, Any], specs: Mapping[Key, Any]) -> dict[Key, tf.Tensor]:
    return {key: tf.ensure_shape(tf.cast(value, specs[key].dtype), specs[key].shape) for key, value in arrays.items()}
