"""Turns a number, an object or a function into named plain values that another process can compare.

Checkpoints store these values, so their names and digests must not change. Within one process, a `TraceKey` does a
similar job by identity.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import enum
import functools
import hashlib
import inspect
import json
import math
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from keras_fed import keras_internals
from keras_fed.backends.common.metrics import as_array
from keras_fed.core import settings
from keras_fed.inspection.user_code import is_own
from keras_fed.plumbing.bytecode import operands
from keras_fed.plumbing.frameworks import loaded_tensorflow

Plain = bool | int | float | str | None
Pairs = Iterator[tuple[str, Plain]]

DIGEST = "#"  # the prefix of a digest
_CODE = "code under Python {}.{}".format(*sys.version_info)  # other versions compile other bytecode
_MAX_ITEMS, _MAX_DEPTH = 8, 8
_SCALARS = (bool, int, float, str, np.number, np.bool_, enum.Enum)
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_WRITERS = {"append", "extend", "pop", "update", "setdefault", "insert", "remove", "clear"}


def of(value: Any, path: str) -> dict[str, Plain]:
    """Returns the value under the name `path`, and its parts under names such as `path.attribute`."""
    return dict(_pairs(value, path, ()))


def digest(value: Any) -> str:
    """Returns a short text that stands for a value which JSON can write."""
    text = json.dumps(value, separators=(",", ":"), sort_keys=True, default=repr)
    return DIGEST + hashlib.sha256(text.encode()).hexdigest()[:32]


def _pairs(value: Any, path: str, inside: tuple[int, ...]) -> Pairs:
    """Yields the names and values of a value and its parts. `inside` has the ids of the objects around it."""
    if value is None or isinstance(value, _SCALARS):
        yield path, _plain(value)
    elif isinstance(value, np.ndarray) or _is_constant(value):
        value = as_array(value) if _is_constant(value) else np.asarray(value)
        content = repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
        yield path, digest([value.shape, hashlib.sha256(content).hexdigest()])
    elif id(value) not in inside and len(inside) < _MAX_DEPTH:
        yield from _parts(value, path, (*inside, id(value)))


def _is_constant(value: Any) -> bool:
    """Returns whether this is a tensor that has a value, and is no variable."""
    if keras.backend.backend() == "tensorflow":
        is_tensor = isinstance(value, loaded_tensorflow().Tensor)
    else:
        is_tensor = keras.ops.is_tensor(value) and hasattr(value, "__dlpack__") and type(value).__name__ != "Parameter"
    return is_tensor and not keras_internals.is_symbolic(value)


def _plain(value: Any) -> Plain:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.generic):
        value = float(str(value)) if isinstance(value, np.floating) else value.item()  # 0.1, not 0.10000000149
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _parts(value: Any, path: str, inside: tuple[int, ...]) -> Pairs:
    """Yields the names and values of a container, a function or an object."""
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
    elif not keras_internals.is_variable(value):
        yield path, type(value).__name__
        for name, attribute in _attributes(value).items():
            yield from _pairs(attribute, f"{path}.{name}", inside)
        for name, setting in _class_settings(value).items():
            yield from _setting(setting, f"{path}.{name}", inside)
        for name, method in _own_methods(type(value)).items():
            yield from _function(method, f"{path}.{name}", inside)


def changes_itself(item: Any) -> bool:
    """Returns whether a method of the user's, other than `__init__` and `build`, sets an attribute of the item."""
    methods = {name: m for name, m in _own_methods(type(item)).items() if name not in ("__init__", "build")}
    return any(operands(m.__code__, "STORE_ATTR") & getattr(item, "__dict__", {}).keys() for m in methods.values())


def _class_settings(item: Any) -> dict[str, Any]:
    """Returns the class attributes that the user's methods read, and that neither they nor the item have replaced."""
    codes = [method.__code__ for method in _own_methods(type(item)).values()]
    read, written = ({name for code in codes for name in operands(code, op)} for op in ("LOAD_ATTR", "STORE_ATTR"))
    own = [kind for kind in reversed(type(item).__mro__) if codes and not kind.__module__.startswith("keras.")]
    names = read - written - getattr(item, "__dict__", {}).keys()
    return {name: value for kind in own for name, value in vars(kind).items() if name in names and not callable(value)}


def _own_methods(kind: type) -> dict[str, Any]:
    members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
    unwrapped = {name: inspect.unwrap(member) for name, member in members.items() if callable(member)}
    return {name: method for name, method in unwrapped.items() if is_own(method) and not _is_generated(kind, name)}


def _is_generated(kind: type, name: str) -> bool:
    """Returns whether `dataclasses` or `namedtuple` may have written this method."""
    return name.startswith("__") and name != "__call__" and (name != "__init__" or dataclasses.is_dataclass(kind))


def _attributes(item: Any) -> dict[str, Any]:
    """Returns the attributes that are settings. A layer, metric or optimizer also has many that change as it runs."""
    held, found = keras_internals.own_attributes(item), {}
    if isinstance(item, keras.layers.Layer | keras.metrics.Metric) or keras_internals.is_optimizer(item):
        if is_own(constructor := inspect.unwrap(type(item).__init__)):
            arguments = inspect.signature(constructor).parameters
            found = {name: value for name, value in held.items() if name.lstrip("_") in arguments}
        found |= {name: value for name, value in held.items() if is_own(value)}
    elif _own_methods(type(item)) or type(item).__module__.startswith("keras_fed.") or dataclasses.is_dataclass(item):
        found = settings.by_stored_name(item)
    elif hasattr(item, "get_config"):
        with contextlib.suppress(NotImplementedError):
            found = {name: value for name, value in item.get_config().items() if name != "seed"}
    return {name: value for name, value in found.items() if name.lstrip("_") not in ("name", "trainable")}


def _function(function: Any, path: str, inside: tuple[int, ...]) -> Pairs:
    """Yields the digest of a function's code, and the settings that it reads from outside.

    A variable that it writes to, such as a counter, is not a setting.
    """
    code = function.__code__
    yield f"{path} ({_CODE})", digest(_instructions(code, function.__doc__))
    read = {name: function.__globals__.get(name) for name in sorted(operands(code, "LOAD_GLOBAL"))}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable is not assigned yet
            read[name] = cell.cell_contents
    read |= {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
    for name, value in read.items():
        if name not in operands(code, "STORE_GLOBAL", "STORE_DEREF"):
            for part, setting in _read_of(value, code).items():
                yield from _setting(setting, f"{path}.{name}{part}", inside)


def _read_of(value: Any, code: types.CodeType) -> dict[str, Any]:
    """Returns the parts of an outside value that the code reads. For `args.rate`, that is `{".rate": args.rate}`."""
    may_write = bool(operands(code, "STORE_SUBSCR") or operands(code, "LOAD_METHOD", "LOAD_ATTR") & _WRITERS)
    if isinstance(value, np.ndarray | list | dict) and may_write:
        return {}
    if isinstance(value, dict):
        held, names = value, operands(code, "LOAD_CONST")
    elif isinstance(value, _NAMESPACES) or dataclasses.is_dataclass(value):
        held, names = getattr(value, "__dict__", {}), operands(code, "LOAD_ATTR") - operands(code, "STORE_ATTR")
    else:
        return {"": value}
    return {f".{name}": held[name] for name in sorted(filter(held.__contains__, names))}


def _setting(value: Any, path: str, inside: tuple[int, ...]) -> Pairs:
    """Yields the value if it is a number, text, an array or a function of the user's. Other objects may be logs."""
    is_rates = isinstance(value, list) and value and all(isinstance(item, float) for item in value)
    items = value if isinstance(value, tuple) or is_rates else [value]
    if any(isinstance(item, str) for item in items):  # only the digest is stored, since it may be a password
        yield path, digest(dict(_pairs(value, "", inside)))
    elif is_own(value) or _is_constant(value) or all(isinstance(item, (*_SCALARS, np.ndarray)) for item in items):
        yield from _pairs(value, path, inside)


def _instructions(code: types.CodeType, doc: str | None) -> list[Any]:
    """Returns what the code does, without its comments, docstring and line numbers."""
    constants = [
        _instructions(c, None) if inspect.iscode(c) else sorted(map(repr, c)) if isinstance(c, frozenset) else repr(c)
        for c in code.co_consts
        if c is not doc
    ]
    return [code.co_code.hex(), code.co_names, constants]
