"""Notices Python code that branches on a symbolic size, to which JAX gives one answer for all sizes without a word.

Such a size is unequal to every number, is in no set of numbers, and is true even where it may be zero.
"""

from __future__ import annotations

import contextlib
import dis
import inspect
import numbers
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from jax.errors import InconclusiveDimensionOperation

from keras_fed.backends.common.tracing import Untraceable

_KNOW_SYMBOLS = ("jax", "keras_fed", "opt_einsum")
_CHECK_SHAPES = (*_KNOW_SYMBOLS, "keras")  # Keras compares sizes to validate them, or to take a short cut
_CALLS = ("CALL", "PRECALL", "CACHE")  # a call may lead into JAX's caches, which hash and compare shapes


@contextlib.contextmanager
def refusing_branches(symbols: Sequence[Any]) -> Iterator[None]:
    """Raises `Untraceable` after the block if its code has got an answer about a size that some sizes belie."""
    if not symbols:
        yield
        return
    kind: Any = type(symbols[0])
    equals, hashed, thread = kind.__eq__, kind.__hash__, threading.get_ident()
    deeds: list[str] = []

    def counts(frame: Any, trusted: Sequence[str]) -> bool:
        while _package(frame) == "numpy":  # which acts for its caller
            frame = frame.f_back
        return _package(frame) not in trusted and threading.get_ident() == thread

    def compare(size: Any, other: Any) -> bool:
        if not (equal := equals(size, other)) and isinstance(other, numbers.Real | kind):
            caller = _caller()
            caller = caller.f_back if caller.f_code.co_name == "__ne__" else caller
            if counts(caller, _CHECK_SHAPES) and not _instruction(caller).startswith(_CALLS):
                deeds.append(f"compares a size of the batch with {other}")
        return equal

    def look_up(size: Any) -> int:
        if counts(caller := _caller(), _CHECK_SHAPES) and _instruction(caller) == "CONTAINS_OP":
            deeds.append("looks for a size of the batch in a set or a dict")
        return hashed(size)

    def test(size: Any) -> bool:
        if counts(_caller(), _KNOW_SYMBOLS) and _may_be_zero(size):
            deeds.append(f"asks whether {size} is zero")
        return True

    kind.__eq__, kind.__hash__, kind.__bool__ = compare, look_up, test
    try:
        yield
    finally:
        kind.__eq__, kind.__hash__ = equals, hashed
        del kind.__bool__
    if deeds:
        raise Untraceable(f"it {deeds[0]}")


def _may_be_zero(size: Any) -> bool:
    with contextlib.suppress(InconclusiveDimensionOperation):
        return not (size > 0 or size < 0)
    return True


def _caller() -> Any:
    """Returns the frame that has called the function which calls this one."""
    frame: Any = inspect.currentframe()
    return frame.f_back.f_back


def _package(frame: Any) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _instruction(frame: Any) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]
