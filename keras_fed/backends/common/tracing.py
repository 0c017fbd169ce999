"""Tells the errors of a model's own code, which only prevent a trace, from faults of keras_fed or of the machine."""

import contextlib
import dis
from collections.abc import Iterator, Mapping
from types import TracebackType
from typing import Any

from keras_fed.errors import Error, gist

_OF_THE_MACHINE = MemoryError, RecursionError, OSError, ImportError, SystemError


class Untraceable(Exception):
    """The model's own code cannot be traced as one step, though it may well run."""


class HiddenUpdate(Untraceable):
    """The step uses its optimizer where that cannot be replaced, such as in a branch, a loop or a nested function."""


@contextlib.contextmanager
def users_code() -> Iterator[None]:
    """Turns what the model's code raises into `Untraceable`. Faults of keras_fed and of the machine pass through."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        first: BaseException = error
        while first.__suppress_context__ and first.__cause__ is None and first.__context__ is not None:
            first = first.__context__  # Keras and AutoGraph raise errors of their own in its place
        if isinstance(first, (*_OF_THE_MACHINE, Untraceable)) or is_out_of_memory(first):
            raise first from first.__cause__
        if raised_in(error) == "keras_fed":
            raise
        raise Untraceable(gist(error)) from error


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether a framework's error says that an allocation has failed."""
    said = isinstance(error, RuntimeError) and any(s in str(error) for s in ("RESOURCE_EXHAUSTED", "allocate memory"))
    return said or type(error).__name__ in ("ResourceExhaustedError", "OutOfMemoryError")


def origin(error: BaseException) -> TracebackType | None:
    """Returns the last entry of an error's traceback. Keras raises a copy for each layer that it passes through."""
    while error.__suppress_context__ and error.__cause__ is None and type(error.__context__) is type(error):
        error = error.__context__
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        entry = entry.tb_next
    return entry


def raised_in(error: BaseException) -> str:
    """Returns the package whose code raised an error."""
    entry = origin(error)
    return "" if entry is None else entry.tb_frame.f_globals.get("__name__", "").partition(".")[0]


def is_rejection(error: BaseException, kinds: tuple[type[Exception], ...]) -> bool:
    """Returns whether Keras, JAX or PyTorch rejected its arguments with one of these `kinds` of error.

    A kernel leaves no frame, and Keras and JAX hide theirs. So the user's own error is told by its `raise` statement.
    """
    entry, package = origin(error), raised_in(error)
    if not isinstance(error, kinds) or isinstance(error, _OF_THE_MACHINE) or is_out_of_memory(error):
        return False
    if entry is None or package in ("keras", "jax", "torch", "keras_fed"):
        return package != "keras_fed"
    return entry.tb_frame.f_code.co_code[entry.tb_lasti] != dis.opmap["RAISE_VARARGS"]


def flat_logs(logs: Any) -> dict[str, Any]:
    """Returns a step's logs with nested dicts merged into one, as Keras does."""
    flat = {}
    for name, value in logs.items() if isinstance(logs, Mapping) else ():
        if isinstance(value, Mapping):
            flat.update(flat_logs(value))
        elif value is not None:
            flat[name] = value
    return flat
