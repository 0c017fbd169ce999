"""Calls an algorithm's methods on a client's tensors, and checks what they return."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from keras_fed import keras_internals
from keras_fed.algorithms import means
from keras_fed.algorithms import payloads as payload_arrays
from keras_fed.algorithms.algorithm import ClientContext, Tensors, overrides
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.core.update import Key
from keras_fed.errors import ArgumentError, Error, gist
from keras_fed.keras_internals import ops, tree

_MUTABLE = keras.backend.backend() == "torch"  # whether `+=`, or the optimizer, can change a tensor that others hold


class AlgorithmHooks:
    """The algorithm of a plan, as functions without state.

    Weights and gradients go by position, and a compact table looks like any other weight. Gradients come and go as the
    optimizer gets them, with the loss scale in. `optimizer` is the client's copy, and is only read.

    Attributes:
        positions: The weights that the algorithm applies to.
        ending: The positions of the weights whose changes `end` returns. It is empty if the algorithm has no `end`.
        changes_gradients: Whether `gradients` has anything to do.
        has_last_step: Whether `last_gradients` has.
    """

    def __init__(self, plan: ModelPlan) -> None:
        self._plan, self._algorithm = plan, plan.config.algorithm
        self.positions = [i for i, weight in enumerate(plan.weights) if weight.in_algorithm]
        self.ending = self.positions if overrides(self._algorithm, "end") else []
        self.changes_gradients = bool(self.positions) and overrides(self._algorithm, "gradients")
        self.has_last_step = bool(self.positions) and overrides(self._algorithm, "last_gradients")

    def begin(self, weights: Tensors, payloads: Mapping[Key, Any], optimizer: Any, round_index: Any) -> Any:
        """Returns the first carry, given the payloads that come down or stay."""
        if not self.positions:
            return {}
        with self._calling("begin"):
            given = self._by_name(means.current(self._plan.payloads, payloads))
            carry = self._algorithm.begin(_own(weights), given, self._context(optimizer, round_index))
            if not isinstance(carry, dict):
                raise TypeError(f"it must return a dict, but returned a {type(carry).__name__}")
            return _own(tree.map_structure(self._tensor, carry))

    def gradients(
        self, gradients: Tensors, weights: Tensors, carry: Any, optimizer: Any, round_index: Any, batch_size: Any
    ) -> tuple[Tensors, Any]:
        """Returns the gradients to apply, and the next carry. A weight that is left out takes no step."""
        scale = _loss_scale(optimizer)
        given = {i: self._tensor(g) for i, g in gradients.items()}
        given = given if scale is None else {i: g / ops.cast(scale, g.dtype) for i, g in given.items()}
        after = tree.map_structure(lambda value: value, carry)
        with self._calling("gradients"):
            context = self._context(optimizer, round_index, batch_size)
            result = self._algorithm.gradients(dict(given), _own(weights), after, context)
            after = self._next_carry(carry, after)
            returned = self._scaled(result, weights, scale)
        # An untouched gradient keeps its sparse form, since Keras treats the slices of a repeated id one by one.
        untouched = {i: g for i, g in gradients.items() if result.get(i) is given[i] and not _MUTABLE}
        return returned | untouched, after

    def last_gradients(self, weights: Tensors, carry: Any, optimizer: Any, round_index: Any) -> Tensors:
        """Returns the gradients of one more step, if there is one. Only the shapes and types of `weights` count."""
        if not self.has_last_step:
            return {}
        with self._calling("last_gradients"):
            gradients = self._algorithm.last_gradients(carry, self._context(optimizer, round_index))
            return self._scaled(gradients, weights, _loss_scale(optimizer))

    def end(
        self,
        weights: Tensors,
        start: Tensors,
        carry: Any,
        payloads: Mapping[Key, Any],
        optimizer: Any,
        round_index: Any,
    ) -> tuple[Tensors, dict[Key, Any]]:
        """Returns the `ending` weights' changes since `start`, and the payloads that go up or stay."""
        specs, method = self._plan.payloads_by("up", "client"), f"{type(self._algorithm).__name__}.end"
        wanted = payload_arrays.own(self._algorithm, specs)

        def as_declared(arrays: Mapping[Key, Any]) -> dict[Key, Any]:
            return {key: self._cast(value, specs[key].dtype.name, specs[key].shape) for key, value in arrays.items()}

        if not self.ending:
            return {}, as_declared(payload_arrays.by_key(method, {}, wanted, payloads, ()))
        dtypes = {i: self._plan.weights[i].dtype.name for i in self.ending}
        change = {i: ops.cast(weights[i], dtypes[i]) - ops.cast(start[i], dtypes[i]) for i in self.ending}
        with self._calling("end"):
            given, context = means.current(self._plan.payloads, payloads), self._context(optimizer, round_index)
            result = self._algorithm.end(change, carry, self._by_name(given), context)
            sent, named = payload_arrays.pair(method, result, self.ending)
            allowed = payload_arrays.by_name(self._algorithm, ("up", "client"), {})
            arrays = as_declared(payload_arrays.by_key(method, named, wanted, given, list(allowed)))
            if means.TERMS in self._plan.payloads:
                arrays |= means.reported(self._plan.payloads, payloads, arrays, context.learning_rate)
            return {i: self._cast(sent[i], dtypes[i], weights[i].shape) for i in sent}, as_declared(arrays)

    def _tensor(self, value: Any, dtype: Any = None) -> Any:
        """Returns a value as a dense tensor."""
        return ops.convert_to_tensor(value, dtype)

    def _cast(self, value: Any, dtype: str, shape: Any) -> Any:
        """Returns a value as a tensor of this type, after checking its shape."""
        return _shaped(ops.cast(value, dtype), shape)

    def _next_carry(self, before: Any, after: Any) -> Any:
        def like(old: Any, new: Any) -> Any:
            return new if new is old else _own(_shaped(self._tensor(new, old.dtype), old.shape))

        if tree.map_structure(lambda _: 0, before) != tree.map_structure(lambda _: 0, after):
            raise ArgumentError(
                f"{type(self._algorithm).__name__}.gradients may replace values in `carry`, but not add or remove any. "
                f"Create each in `begin`, which made the keys {list(before)}. Now there are {list(after)}."
            )
        return tree.pack_sequence_as(before, list(map(like, tree.flatten(before), tree.flatten(after))))

    def _by_name(self, payloads: Mapping[Key, Any]) -> dict[str, Any]:
        return _own(payload_arrays.by_name(self._algorithm, ("down", "client"), payloads))

    def _context(self, optimizer: Any, round_index: Any, batch_size: Any = 0) -> ClientContext:
        inner = optimizer.inner_optimizer if keras_internals.is_loss_scaled(optimizer) else optimizer
        return ClientContext(inner, *(ops.cast(self._tensor(n), "float32") for n in (round_index, batch_size)))

    def _scaled(self, gradients: Any, weights: Tensors, scale: Any) -> Tensors:
        if not isinstance(gradients, Mapping) or not gradients.keys() <= set(self.positions):
            raise TypeError(f"it must return a dict of gradients whose keys are among {self.positions}")
        checked = {i: _shaped(self._tensor(g, weights[i].dtype), weights[i].shape) for i, g in gradients.items()}
        return checked if scale is None else {i: g * ops.cast(scale, g.dtype) for i, g in checked.items()}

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
                f"`begin`, and declare each payload in `payloads`. The weights have the keys {self.positions}."
            ) from error
        except Exception as error:
            module = "keras.ops" if keras_internals.KERAS3 else "tf"
            raise ArgumentError(
                f"{type(self._algorithm).__name__}.{method} failed ({gist(error)}). It is traced into the client's "
                f"step, so it needs the ops of {module}, with {module}.where in place of an `if` on a tensor. To debug "
                "it, compile the model with run_eagerly=True."
            ) from error


def _own(tensors: Any) -> Any:
    """Returns a nest of tensors in which no change shows elsewhere, and which no change elsewhere reaches."""
    return tree.map_structure(lambda tensor: tensor.detach().clone(), tensors) if _MUTABLE else tensors


def _shaped(tensor: Any, shape: Any) -> Any:
    """Returns the tensor, unless it is known not to have this shape."""
    if getattr(tensor.shape, "rank", 0) is not None:
        ours, wanted = tuple(tensor.shape), tuple(shape)
        if len(ours) != len(wanted) or any(None not in (a, b) and a != b for a, b in zip(ours, wanted, strict=True)):
            raise ValueError(f"the shapes {ours} and {wanted} are incompatible")
    return tensor


def _loss_scale(optimizer: Any) -> Any:
    """Returns the factor that is still in the gradients when the optimizer gets them. An algorithm never sees it."""
    one = ops.convert_to_tensor(1.0, "float32")
    scale = keras_internals.scaled_like_gradients(optimizer, one)
    return None if scale is one else scale
