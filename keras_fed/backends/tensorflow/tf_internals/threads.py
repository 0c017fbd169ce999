"""TensorFlow's limit, for one thread, on how many threads an op may spread over. Python has no function for it."""

import ctypes
import functools
import pathlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

LIMIT_OP = "keras_fed_thread_limit"  # the name of the ops that set it
NO_LIMIT = 1_000_000  # TensorFlow's default


@functools.cache
def _setter() -> Callable[[int], Any] | None:
    """`tensorflow::SetPerThreadMaxParallelism`, which the builds for Linux export."""
    library = pathlib.Path(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2")
    name = "_ZN10tensorflow26SetPerThreadMaxParallelismEi"
    return getattr(ctypes.PyDLL(str(library)), name, None) if library.exists() else None


def with_thread_limit(limit: tf.Tensor, function: Callable[[], list[tf.Tensor]]) -> list[tf.Tensor]:
    """Traces `function` between two ops that set and lift the limit. One thread must run them all."""
    if (setter := _setter()) is None:
        return function()

    def set_limit(value: Any) -> None:
        setter(int(value))

    with tf.control_dependencies([tf.numpy_function(set_limit, [limit], [], name=LIMIT_OP)]):
        results = function()
    with tf.control_dependencies(results):
        tf.numpy_function(set_limit, [NO_LIMIT], [], name=LIMIT_OP)
    return results
