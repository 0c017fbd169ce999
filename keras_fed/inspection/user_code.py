"""Tells the user's code from that of libraries, and opens the wrappers that Python puts around functions.

`trace_key`, `fingerprint` and `reachable_state` each walk the user's objects with these, but by rules of their own,
since a mistake costs each something else. A trace key may note too much, and must miss nothing. A fingerprint is
stored, so it must leave out whatever differs between two processes. Reachable state is the very logs and counters that
a fingerprint leaves out.
"""

import functools
import pathlib
import sys
import sysconfig
import types
from typing import Any

_LIBRARIES = (sysconfig.get_path("stdlib"), str(pathlib.Path(__file__).parents[1]) + "/", "<frozen")


def is_own(function: Any) -> bool:
    """Returns whether the value is a function that the user has written, judging by the file of its code."""
    if not isinstance(function, types.FunctionType):
        return False
    file = function.__code__.co_filename
    return not (file.startswith(_LIBRARIES) or _is_installed(file))


def own_methods_of(kind: type) -> list[types.FunctionType]:
    """Returns the user's functions in the body of this class, without those that it inherits."""
    return list(filter(is_own, vars(kind).values()))


def is_module_installed(name: str) -> bool:
    """Returns whether the imported module of this name comes from an installed package."""
    return _is_installed(str(getattr(sys.modules.get(name), "__dict__", {}).get("__file__")))


def bound_parts(value: Any) -> tuple[Any, ...] | None:
    """Returns the function and the arguments in a bound method or a `functools.partial`, and None for other values."""
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    return None


def _is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file
