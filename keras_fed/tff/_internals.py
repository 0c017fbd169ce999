"""Pieces of TensorFlow Federated that the engine and `keras_fed.tff` share. Importing this does not import TFF."""

import atexit
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_fed.errors import MissingExtraError


def library(feature: str) -> Any:
    """Returns the TFF module, or raises an error that says how to install it for `feature`."""
    try:
        import tensorflow_federated
    except ImportError as error:
        raise MissingExtraError(
            f"{feature} needs TensorFlow Federated, which runs only on TensorFlow and Keras 2.14, and this is Keras "
            f"{keras.__version__} without it. In a clone of keras_fed, make an environment for it: python3.11 -m venv "
            ".venv-tff && .venv-tff/bin/pip install --no-deps -r requirements/tff.txt ."
        ) from error
    return tensorflow_federated


def folded(value: Any, specs: Sequence[tf.TensorSpec], merge: Callable[[list[Any], list[Any]], list[Any]]) -> Any:
    """Merges clients' lists of tensors with `federated_aggregate`. Where a size is unknown, it starts empty."""
    tff = library("This")
    kind = tff.types.tensorflow_to_type(list(specs))

    def typed(tensors: Sequence[Any]) -> list[tf.Tensor]:
        """Drops the sizes that tracing has worked out, since TFF would take them for another type."""
        return [tf.compat.v1.placeholder_with_default(t, spec.shape) for t, spec in zip(tensors, specs, strict=True)]

    zero = tff.tensorflow.computation(lambda: typed([tf.zeros([n or 0 for n in s.shape], s.dtype) for s in specs]))
    join = tff.tensorflow.computation(lambda one, other: typed(merge(list(one), list(other))), kind, kind)
    return tff.federated_aggregate(value, zero(), join, join, tff.tensorflow.computation(lambda total: total, kind))


def spec_of(tensor_type: Any, any_length: bool = False) -> tf.TensorSpec:
    shape = list(tensor_type.shape)
    return tf.TensorSpec([None, *shape[1:]] if any_length else shape, tf.as_dtype(tensor_type.dtype))


@functools.cache
def local_context(threads: int) -> Any:
    """Returns TFF's local executor, limited to `threads` clients at a time. Its default is all at once."""
    native = library("This").backends.native
    context = native.create_sync_local_cpp_execution_context(max_concurrent_computation_calls=threads)
    atexit.register(_end_executor, context)
    return context


def _end_executor(context: Any) -> None:
    """Kills the executor's process.

    TFF would send it SIGINT and wait: for ever in a shell's background job, which ignores that signal.
    """
    manager = inspect.getclosurevars(context.executor_factory._executor_stack_fn).nonlocals["service_manager"]
    process, manager._process = manager._process, None
    if process is not None:
        process.kill()
        process.wait()
