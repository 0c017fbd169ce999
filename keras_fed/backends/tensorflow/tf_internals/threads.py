"""Limits, for one call, the number of threads that an op may spread over.

Python has no function for this. The public `tf.config.threading` holds for the whole process, and cannot be changed
once TensorFlow has started. So the C++ function is called through ctypes. Where it is missing, ops use all threads:
rounds are slower, and results are the same up to rounding.
"""

import ctypes
import functools
import pathlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

LIMIT_OP = "keras_fed_thread_limit"  # the name of the ops that set it
NO_LIMIT = 1_000_000  # TensorFlow's default
_LIBRARY = "libtensorflow_framework.so.2"
_SETTER = "_ZN10tensorflow26SetPerThreadMaxParallelismEi"  # void tensorflow::SetPerThreadMaxParallelism(int)


@functools.cache
def _symbol(name: str) -> Callable[..., Any] | None:
    """Returns a function that TensorFlow's library exports, or None. Only the builds for Linux have that library."""
    try:
        return getattr(ctypes.PyDLL(str(pathlib.Path(tf.sysconfig.get_lib(), _LIBRARY))), name)
    except (OSError, AttributeError):
        return None


def with_thread_limit(limit: tf.Tensor, function: Callable[[], list[tf.Tensor]]) -> list[tf.Tensor]:
    """Traces `function` between two ops that set and lift the limit. One thread must run them all."""
    if (setter := _symbol(_SETTER)) is None:
        return function()

    def set_limit(value: Any) -> None:
        setter(int(value))

    with tf.control_dependencies([tf.numpy_function(set_limit, [limit], [], name=LIMIT_OP)]):
        results = function()
    with tf.control_dependencies(results):
        tf.numpy_function(set_limit, [NO_LIMIT], [], name=LIMIT_OP)
    return results
