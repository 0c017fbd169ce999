"""Compiles the step of the server's optimizer on JAX. `Steps` and `server_steps.PureSteps` describe the functions."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras

from keras_fed import keras_internals
from keras_fed.backends.common import server_steps
from keras_fed.backends.jax import accelerators
from keras_fed.backends.jax import variables as jax_variables
from keras_fed.backends.variables_contract import Moved

row_gradient, resizable, row_map = server_steps.row_gradient, server_steps.resizable, server_steps.SortedRowMap
on_copies, keep = functools.partial(server_steps.on_copies, sys.modules[__name__]), jax_variables.keep


def compile(step: Callable[..., None], moved: Sequence[Moved], state: Sequence[Any], *arguments: Any) -> Callable:
    return server_steps.CompiledStep(sys.modules[__name__], step, moved, state)


def pure(step: Callable[..., None], variables: Sequence[Any], use_xla: bool) -> Callable[..., dict]:
    tracing = threading.Lock()

    def run(values: list[Any], *arguments: Any) -> dict[int, jax.Array]:
        with (
            tracing,
            keras_internals.shaped_like(variables, values),
            keras.StatelessScope(list(zip(variables, values, strict=True))) as scope,
        ):
            before = list(map(scope.get_current_value, variables))
            step(*arguments)
        return {i: new for i, new in enumerate(map(scope.get_current_value, variables)) if new is not before[i]}

    compiled = jax.jit(run) if use_xla else run
    return lambda values, *arguments: compiled(list(map(_movable, values)), *arguments)


def _movable(value: Any) -> Any:
    """Returns a table that is kept off the accelerator as NumPy's array, which a step on any device can take."""
    return jax_variables.view(value) if accelerators.is_kept_on_host(value) else value


def capacity(count: int, before: int) -> int:
    # Each new length is compiled, so it never falls, and has room for a later round that moves more rows.
    return before if 0 < before >= count else count + count // 2 + 64


def add_rows(tensor: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    return tensor.at[rows].add(values)


def beside(weights: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    held = filter(accelerators.is_kept_on_host, map(jax_variables.peek, weights))
    hosts = {value.shape: next(iter(value.devices())) for value in held}

    def initialize(initializer: Callable, shape: tuple[int, ...], dtype: str) -> jax.Array:
        with jax.default_device(hosts[shape]):
            return jax.device_put(initializer(shape, dtype=dtype), hosts[shape])

    if not hosts:
        return contextlib.nullcontext()
    return keras_internals.replacing_initializers(
        lambda variable, shape, dtype, stock: functools.partial(initialize, stock) if shape in hosts else stock
    )
