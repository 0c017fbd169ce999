"""Converts functions to LiteRT models, names the ops that stand in the way, and opens models for a trial run."""

import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_fed.errors import gist
from keras_fed.plumbing.muting import muted


class Unconvertible(Exception):
    """LiteRT cannot run a function.

    Attributes:
        ops: The names of the ops that LiteRT lacks. It is empty if the cause is another.
    """

    def __init__(self, ops: Sequence[str], detail: str = "") -> None:
        self.ops = list(dict.fromkeys(ops))
        super().__init__(
            f"LiteRT cannot run the op{'s' * (len(self.ops) > 1)} {', '.join(self.ops)}" if ops else detail
        )


def converted(converter: Any) -> bytes:
    """Runs a `tf.lite.TFLiteConverter` and returns the model's bytes, or raises `Unconvertible`."""
    try:
        return converter.convert()
    except Exception as error:  # it names the ops only in its text. If that changes, the user still gets the text
        text = str(error)
        listed = (name for line in re.findall(r"(?:TF Select|Custom) ops: (.*)", text) for name in line.split(", "))
        raise Unconvertible([*listed, *re.findall(r"'tfl?\.(\w+)' op ", text)], gist(error)) from error


def interpreter(content: bytes) -> Any:
    """Returns an interpreter that runs a model on LiteRT's built-in kernels, or None if none is installed.

    It comes from the package `ai-edge-litert`, which keras_fed does not require because it is large, and only a
    store that serves pages has a use for it. Without it, TensorFlow's deprecated copy serves while that exists.
    """
    try:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType
    except (ImportError, OSError):  # the second is for a library that does not load on this system
        if not hasattr(tf.lite, "Interpreter"):
            return None
        Interpreter, OpResolverType = tf.lite.Interpreter, tf.lite.experimental.OpResolverType
    with muted(r"\s*Warning: tf\.lite\.Interpreter is deprecated"):
        kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        return Interpreter(model_content=content, experimental_op_resolver_type=kernels)
