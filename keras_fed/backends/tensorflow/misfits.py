"""Tells data that does not fit the model, which ends a run, from a client that breaks down, which is left out.

A misfit is what a kernel of TensorFlow or a check of Keras rejects. An assertion or the user's Python code is the
client's own failure, whatever it says.
"""

import re

import tensorflow as tf

from keras_fed.backends.common.tracing import raised_in

# Kernels, assertions and Python callbacks all raise InvalidArgumentError, and its `op` and `node_def` are None in the
# client loop. Only the text that TensorFlow puts around the message tells them apart. A user's own words cannot remove
# that text. test_misfits.py checks each pattern against a real error.
_FROM_AN_OP = (r"\{\{function_node ", r"\{\{node ", r"\[Op:\w")
_FROM_AN_ASSERTION_OR_PYTHON = (
    r"assertion failed: ",  # Assert
    r" : Tensor had (NaN|Inf)",  # CheckNumerics
    r"^Traceback \(most recent call last\):",  # PyFunc and EagerPyFunc
)


def is_misfit(error: BaseException) -> bool:
    """Returns whether an error from a client's step means that its data does not fit the model."""
    if isinstance(error, tf.errors.InvalidArgumentError | tf.errors.UnimplementedError):
        return _is_of_a_kernel(error)
    if not isinstance(error, ValueError):
        return False
    package = raised_in(error)
    if package == "keras_fed":  # the TFF engine passes on what TensorFlow said inside its executor
        return _is_of_a_kernel(error)
    return package in ("keras", "tensorflow")  # an eager step checks shapes in Python


def _is_of_a_kernel(error: BaseException) -> bool:
    def says(patterns: tuple[str, ...]) -> bool:
        return any(re.search(pattern, str(error), re.MULTILINE) for pattern in patterns)

    return says(_FROM_AN_OP) and not says(_FROM_AN_ASSERTION_OR_PYTHON)
