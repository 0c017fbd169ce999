"""Tells data that does not fit the model, which ends a run, from a client that breaks down, which is left out.

A misfit is what a kernel of TensorFlow or a check of Keras rejects. An assertion or the user's Python code is the
client's own failure, whatever it says.
"""

import re
import traceback

import tensorflow as tf

# An error from inside a graph keeps neither its op nor the op's type. What tells the op is the frame that TensorFlow
# puts round the message, which a user's own words cannot take away.
_FROM_AN_OP = re.compile(r"\{\{(function_)?node |\[Op:\w")
_FROM_AN_ASSERTION_OR_PYTHON = re.compile(
    r"assertion failed: "  # Assert
    r"| : Tensor had (NaN|Inf)"  # CheckNumerics
    r"|^Traceback \(most recent call last\):",  # PyFunc and EagerPyFunc
    re.MULTILINE,
)


def is_misfit(error: BaseException) -> bool:
    if isinstance(error, tf.errors.InvalidArgumentError | tf.errors.UnimplementedError):
        return _is_of_a_kernel(error)
    if not isinstance(error, ValueError):
        return False
    package = raised_in(error)
    if package == "keras_fed":  # the TFF engine passes on what TensorFlow said inside its executor
        return _is_of_a_kernel(error)
    return package in ("keras", "tensorflow")  # an eager step checks shapes in Python


def _is_of_a_kernel(error: BaseException) -> bool:
    return bool(_FROM_AN_OP.search(str(error))) and not _FROM_AN_ASSERTION_OR_PYTHON.search(str(error))


def raised_in(error: BaseException) -> str:
    """The package whose code raised it. Keras raises a copy for each layer that an error passes through."""
    while error.__suppress_context__ and error.__cause__ is None and type(error.__context__) is type(error):
        error = error.__context__
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return frames[-1].f_globals.get("__name__", "").partition(".")[0] if frames else ""
