"""Builds a model and watches its step on JAX and PyTorch, which only private names of Keras 3 allow."""

import contextlib
import contextvars
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from keras_fed.keras_internals.optimizers import applied_pairs, is_built
from keras_fed.keras_internals.variables import attributes, is_variable
from keras_fed.keras_internals.version import KERAS3

Watch = Callable[[Any, int, Any], None]  # takes the variable that is read or None, its length on the axis, and the ids
_WATCH = contextvars.ContextVar[Watch | None]("the argument of watching_take", default=None)
Mark = Callable[[Any, Any], Any]  # takes labels and the number of classes, and returns the labels to use
_MARK = contextvars.ContextVar[Mark | None]("the argument of marking_labels", default=None)
_HOOK_LOCK = threading.Lock()


def build_for(model: keras.Model, batch: Any) -> None:
    """Builds the model, its loss and its metrics as `model.fit` does, but not its optimizer."""
    with attributes(model, optimizer=None):
        model._symbolic_build(data_batch=batch)


def call_abstractly(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a layer or function on tensors that have only the shapes and types of these `KerasTensor`s."""
    from keras.src import backend

    return backend.compute_output_spec(function, *arguments)


def keeps_64_bits() -> bool:
    """Returns whether `model.fit` gives a step 64-bit numbers as they are."""
    return keras.backend.backend() == "tensorflow" or keras.config.x64_mode() != "off"


def built_for(optimizer: Any) -> list[Any]:
    """Returns the variables that an optimizer was built for, or none if it is not built."""
    return list(optimizer._trainable_variables) if is_built(optimizer) else []


def pairs_given_to(optimizer: Any, *args: Any, **kwargs: Any) -> list[tuple[Any, Any]]:
    """Returns the `applied_pairs` of a call that may leave out the variables, as `stateless_apply` does."""
    if KERAS3 and (args[1] if args[1:] else kwargs.get("trainable_variables")) is None:
        return applied_pairs(args[0] if args else kwargs["grads"], built_for(optimizer))
    return applied_pairs(*args, **kwargs)


@contextlib.contextmanager
def holding(variables: Sequence[Any], values: Sequence[Any]) -> Iterator[None]:
    """Puts these JAX arrays or torch parameters into the variables until the block ends."""
    before = [variable._value for variable in variables]
    try:
        for variable, value in zip(variables, values, strict=True):
            variable._value = value
        yield
    finally:
        for variable, value in zip(variables, before, strict=True):
            variable._value = value


@contextlib.contextmanager
def as_global_generator(generator: Any) -> Iterator[None]:
    """Has this thread's `keras.random` draw from a `SeedGenerator` whenever it is given no seed."""
    from keras.src.backend.common import global_state

    before = global_state.get_global_attribute("global_seed_generator")
    global_state.set_global_attribute("global_seed_generator", generator)
    try:
        yield
    finally:
        global_state.set_global_attribute("global_seed_generator", before)


def watching_take(watch: Watch) -> contextlib.AbstractContextManager[None]:
    """Calls `watch` before each lookup that this thread makes with `keras.ops.take`, as an `Embedding` does."""
    return _hooked(_WATCH, watch)


def marking_labels(mark: Mark) -> contextlib.AbstractContextManager[None]:
    """Passes the labels of each sparse categorical crossentropy in this thread through `mark`."""
    return _hooked(_MARK, mark)


@contextlib.contextmanager
def _hooked(hook: contextvars.ContextVar[Any], function: Callable[..., Any]) -> Iterator[None]:
    with _HOOK_LOCK:
        _wrap_ops()
    token = hook.set(function)
    try:
        yield
    finally:
        hook.reset(token)


@functools.cache
def _wrap_ops() -> None:
    """Wraps two ops of the backend. While their hooks are not set, that changes nothing."""
    from keras.src.backend import ops

    stock, stock_loss = ops.numpy.take, ops.nn.sparse_categorical_crossentropy

    @functools.wraps(stock)
    def take(x: Any, indices: Any, axis: int | None = None) -> Any:
        if (watch := _WATCH.get()) is not None and hasattr(x, "shape"):
            rows = math.prod(x.shape) if axis is None else x.shape[axis]
            watch(x if is_variable(x) else None, rows, keras.ops.convert_to_tensor(indices, sparse=False))
        return stock(x, indices, axis=axis)

    @functools.wraps(stock_loss)
    def crossentropy(target: Any, output: Any, from_logits: bool = False, axis: int = -1) -> Any:
        if (mark := _MARK.get()) is not None and len(getattr(output, "shape", ())):
            target = mark(keras.ops.cast(target, "int32"), output.shape[axis])
        return stock_loss(target, output, from_logits, axis)

    ops.numpy.take, ops.nn.sparse_categorical_crossentropy = take, crossentropy
