"""Turns a setting, be it a number, an object or a function, into named plain values that another process can compare.

A `TraceKey` does the like by identity, which holds only within one process.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import json
import math
import pathlib
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from keras_fed import _backend

Plain = bool | int | float | str | None
Pairs = Iterator[tuple[str, Plain]]

DIGEST = "#"  # before a value that stands for a longer one
_CODE = "code under Python {}.{}".format(*sys.version_info)  # other versions compile other bytecode
_MAX_ITEMS, _MAX_DEPTH = 8, 8
_SCALARS = (bool, int, float, str, np.number, np.bool_, enum.Enum)
_LIBRARIES = (sysconfig.get_path("stdlib"), str(pathlib.Path(__file__).parents[1]) + "/", "<frozen")


def of(value: Any, path: str) -> dict[str, Plain]:
    """Returns the value under the name `path`, and its parts under names such as `path.attribute`."""
    return dict(_pairs(value, path, ()))


def digest(value: Any) -> str:
    text = json.dumps(value, separators=(",", ":"), sort_keys=True, default=repr)
    return DIGEST + hashlib.sha256(text.encode()).hexdigest()[:32]


def is_own(function: Any) -> bool:
    """Whether it is a function of the user's. A library's code changes with upgrades, and is known by its name."""
    if not isinstance(function, types.FunctionType):
        return False
    file = function.__code__.co_filename
    return not (file.startswith(_LIBRARIES) or "site-packages" in file or "dist-packages" in file)


def _pairs(value: Any, path: str, inside: tuple[int, ...]) -> Pairs:
    if value is None or isinstance(value, _SCALARS):
        yield path, _plain(value)
    elif isinstance(value, np.ndarray):
        content = repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
        yield path, digest([value.shape, hashlib.sha256(content).hexdigest()])
    elif id(value) not in inside and len(inside) < _MAX_DEPTH:
        yield from _parts(value, path, (*inside, id(value)))


def _plain(value: Any) -> Plain:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.generic):
        value = float(str(value)) if isinstance(value, np.floating) else value.item()  # 0.1, not 0.10000000149
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _parts(value: Any, path: str, inside: tuple[int, ...]) -> Pairs:
    if isinstance(value, set | frozenset):
        yield path, digest(sorted(digest(dict(_pairs(item, "", inside))) for item in value))
    elif isinstance(value, Mapping | list | tuple | collections.deque):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        parts = {name: part for key, item in items for name, part in _pairs(item, f"{path}.{key}", inside)}
        if len(value) > _MAX_ITEMS:
            yield path, digest(parts)
        else:
            yield path, f"a dict of {sorted(map(str, value))}" if isinstance(value, Mapping) else f"{len(value)} items"
            yield from parts.items()
    elif isinstance(value, functools.partial):
        yield from _pairs(value.func, path, inside)
        yield from _pairs({**dict(enumerate(value.args)), **value.keywords}, f"{path}.arguments", inside)
    elif isinstance(value, types.MethodType):
        yield from _pairs(value.__func__, path, inside)
    elif is_own(function := inspect.unwrap(value) if callable(value) else None):
        yield path, "a function"
        yield from _function(function, path, inside)
    elif inspect.isroutine(value) or isinstance(value, type | np.ufunc):
        yield path, getattr(value, "__name__", "a function")
    elif not _backend.is_variable(value):
        yield path, type(value).__name__
        for name, attribute in _attributes(value).items():
            yield from _pairs(attribute, f"{path}.{name}", inside)
        for name, method in _own_methods(type(value)).items():
            yield from _function(method, f"{path}.{name}", inside)


def _own_methods(kind: type) -> dict[str, Any]:
    members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
    unwrapped = {name: inspect.unwrap(member) for name, member in members.items() if callable(member)}
    return {name: method for name, method in unwrapped.items() if is_own(method) and not _is_generated(kind, name)}


def _is_generated(kind: type, name: str) -> bool:
    """Whether `dataclasses` or `namedtuple` may have written this method."""
    return name.startswith("__") and name != "__call__" and (name != "__init__" or dataclasses.is_dataclass(kind))


def _attributes(item: Any) -> dict[str, Any]:
    """Returns those that are settings. A layer, metric or optimizer also has many that running it changes."""
    held, found = getattr(item, "__dict__", {}), {}
    if isinstance(item, keras.layers.Layer | keras.metrics.Metric) or _backend.is_optimizer(item):
        if is_own(constructor := inspect.unwrap(type(item).__init__)):
            arguments = inspect.signature(constructor).parameters
            found = {name: value for name, value in held.items() if name.lstrip("_") in arguments}
        found |= {name: value for name, value in held.items() if is_own(value)}
    elif _own_methods(type(item)) or type(item).__module__.startswith("keras_fed.") or dataclasses.is_dataclass(item):
        found = dict(held)
    elif hasattr(item, "get_config"):
        with contextlib.suppress(NotImplementedError):
            found = {name: value for name, value in item.get_config().items() if name != "seed"}
    return {name: value for name, value in found.items() if name.lstrip("_") not in ("name", "trainable")}


def _function(function: Any, path: str, inside: tuple[int, ...]) -> Pairs:
    """Yields its code, and the numbers, text and other functions of the user's that it reads from outside."""
    yield f"{path} ({_CODE})", digest(_instructions(function.__code__, function.__doc__))
    read = {name: function.__globals__.get(name) for name in _globals(function.__code__)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable is not assigned yet
            read[name] = cell.cell_contents
    read |= {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
    for name, value in read.items():
        items = value if isinstance(value, tuple) else [value]
        if any(isinstance(item, str) for item in items):  # which may be a password
            yield f"{path}.{name}", digest(dict(_pairs(value, "", inside)))
        elif is_own(value) or all(isinstance(item, _SCALARS) for item in items):
            yield from _pairs(value, f"{path}.{name}", inside)


def _instructions(code: types.CodeType, doc: str | None) -> list[Any]:
    """Returns what the code does, without its comments, docstring and line numbers."""
    constants = [
        _instructions(c, None) if inspect.iscode(c) else sorted(map(repr, c)) if isinstance(c, frozenset) else repr(c)
        for c in code.co_consts
        if c is not doc
    ]
    return [code.co_code.hex(), code.co_names, constants]


def _globals(code: types.CodeType) -> list[str]:
    own = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    return [*own, *(name for inner in filter(inspect.iscode, code.co_consts) for name in _globals(inner))]
