"""Runs TensorFlow's converter, and says which ops stand in its way."""

import contextlib
import io
import re
from collections.abc import Sequence
from typing import Any

from keras_fed.errors import gist


class Unconvertible(Exception):
    """LiteRT cannot run a function.

    Attributes:
        ops: The names of those that it lacks, if that is the cause.
    """

    def __init__(self, ops: Sequence[str], detail: str = "") -> None:
        self.ops = list(dict.fromkeys(ops))
        super().__init__(
            f"LiteRT cannot run the op{'s' * (len(self.ops) > 1)} {', '.join(self.ops)}" if ops else detail
        )


def converted(converter: Any) -> bytes:
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            return converter.convert()
    except Exception as error:
        text = str(error)
        listed = (name for line in re.findall(r"(?:TF Select|Custom) ops: (.*)", text) for name in line.split(", "))
        raise Unconvertible([*listed, *re.findall(r"'tfl?\.(\w+)' op ", text)], gist(error)) from error
