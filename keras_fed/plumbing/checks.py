"""Checks of plain arguments, so that every function words them alike."""

import inspect
import numbers
import os
import pathlib
from collections.abc import Mapping
from typing import Any

from keras_fed.errors import ArgumentError, ArgumentTypeError


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """Returns the argument as an `int`, or raises unless it is a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentTypeError(f"`{name}` must be a whole number of at least {minimum}. Received: {value!r}.")
    if int(value) < minimum:
        raise ArgumentError(f"`{name}` must be at least {minimum}. Received: {value!r}.")
    return int(value)


def number(name: str, value: Any, low: float, high: float = float("inf"), *, ends: str = "()") -> float:
    """Returns the argument as a `float`, or raises unless it is between `low` and `high`.

    `ends` says in interval notation which of the two are allowed themselves.
    """
    wanted = f"`{name}` must be a number in {ends[0]}{low:g}, {high:g}{ends[1]}. Received: {value!r}."
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ArgumentTypeError(wanted)
    result = float(value)
    if not (low < result < high or (result == low and ends[0] == "[") or (result == high and ends[1] == "]")):
        raise ArgumentError(wanted)
    return result


def weighting(value: Any) -> str:
    if value not in ("examples", "uniform"):
        raise ArgumentError(f'`weighting` must be "examples" or "uniform". Received: {value!r}.')
    return str(value)


def custom_objects(value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping | None):
        raise ArgumentTypeError(f"`custom_objects` must be a dict by name. Received: {value!r}.")
    return value or {}


def path(name: str, value: Any) -> pathlib.Path:
    """Returns the argument as a path with `~` expanded, or raises if it is none or is a URL."""
    if not isinstance(value, str | os.PathLike):
        raise ArgumentTypeError(f"`{name}` must be a path. Received: {value!r}.")
    if "://" in str(value) or not str(value):
        raise ArgumentError(f"`{name}` must be a path on a local or mounted disk. Received: {value!r}.")
    return pathlib.Path(value).expanduser()


def function(name: str, value: Any, form: str, arguments: int = 1) -> None:
    """Raises unless the argument can be called with so many arguments. `form` shows its signature in the message."""
    wanted = f"`{name}` must be a function {form}. Received: {value!r}"
    if not callable(value) or isinstance(value, type):
        hint = f" Pass an instance: {value.__name__}(...)." if isinstance(value, type) else ""
        raise ArgumentTypeError(f"{wanted}.{hint}")
    try:
        inspect.signature(value).bind(*range(arguments))
    except TypeError:
        raise ArgumentTypeError(f"{wanted}, which does not take {arguments} argument{'s' * (arguments > 1)}.") from None
    except ValueError:  # some built-ins have no signature
        return
