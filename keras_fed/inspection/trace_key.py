"""Tells whether a model has changed since it was traced.

A trace holds by value whatever Python read while it ran: a dropout rate, an activation, a loss's threshold, a hash
table. So the key is a snapshot of every attribute of the model's layers, losses, metrics and optimizers, and of what
those attributes hold. Of the user's own classes and functions, it also has the class attributes and the global
variables that they read. Something noted in vain costs one more trace, where something missed would give a stale
result.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
import sys
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import keras
import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.backends.common import optimizers
from keras_fed.inspection import user_code
from keras_fed.plumbing import bytecode
from keras_fed.plumbing.frameworks import loaded_tensorflow

# A larger value, such as a vocabulary, counts as changed when it is replaced or resized, and is not read through.
_MAX_ITEMS = 1024  # per attribute
_MAX_ARRAY_BYTES = 2**16
_MAX_DEPTH = 12

_PLAIN = (bool, int, float, complex, str, bytes, np.generic)
_PARTS = (keras.layers.Layer, keras.losses.Loss, keras.metrics.Metric)
_CONTAINERS = (list, tuple, dict, set, frozenset)
# The objects of these packages hold caches, locks and data rather than settings.
_OPAQUE_PACKAGES = {"tensorflow", "jax", "jaxlib", "numpy", "scipy", "pandas", "pyarrow", "keras_fed"}
_OPAQUE_PACKAGES |= sys.stdlib_module_names
_OPAQUE_PACKAGES -= {"types", "argparse", "abc"}  # namespaces, and classes that are made on the fly


class _Sources:
    """The containers and values that a key was read from, for a quick check of whether any has changed since."""

    def __init__(self) -> None:
        self._containers: list[Iterable[Any]] = []
        self._items: list[Any] = []  # of all containers, end to end, with None after each container's
        self._values: list[tuple[Callable[[], Any], Any]] = []
        self._objects: list[tuple[Callable[[], Any], Any]] = []

    def items_of(self, container: Iterable[Any]) -> None:
        """Watches whether the container still holds the same objects."""
        self._containers += container, [None]
        self._items += *container, None

    def value_of(self, read: Callable[[], Any]) -> None:
        """Watches whether `read()` still returns an equal value."""
        self._values.append((read, read()))

    def object_of(self, read: Callable[[], Any]) -> None:
        """Watches whether `read()` still returns the same object."""
        self._objects.append((read, read()))

    def is_unchanged(self) -> bool:
        items = list(itertools.chain.from_iterable(self._containers))
        same = len(items) == len(self._items) and all(map(operator.is_, items, self._items))
        same = same and all(read() is before for read, before in self._objects)
        return same and all(read() == before for read, before in self._values)


@dataclasses.dataclass(frozen=True)
class TraceKey:
    """What a trace of the model depends on. While two keys are equal, a trace made under one holds under the other."""

    values: list[Any]
    kept: list[Any] = dataclasses.field(compare=False, repr=False)  # so that no other object takes one of their `id`s
    sources: _Sources = dataclasses.field(compare=False, repr=False)

    @classmethod
    def of(cls, model: keras.Model) -> TraceKey:
        builder, runs_eagerly = _KeyBuilder(), backends.active().compiler.runs_eagerly
        weights = keras_internals.weights(model)
        stepping = optimizers.all_stepping(getattr(model, "optimizer", None), weights)
        values: list[Any] = [runs_eagerly(model), *map(builder.identity, keras_internals.compile_state(model))]
        for part in (*keras_internals.layers(model), *weights, *stepping):
            values.append(builder.part(part))
        values.append(builder.attributes(keras_internals.compile_arguments(model).items()))
        values += builder.settings_of_parts_and_code()
        builder.sources.value_of(lambda: runs_eagerly(model))
        return cls(values, builder.kept, builder.sources)

    def is_current(self) -> bool:
        """Returns whether all that the key was read from is as it was. This is far quicker than making a new key."""
        return self.sources.is_unchanged()


class _KeyBuilder:
    """Turns objects into nested tuples that can be compared later, whatever happens to the objects meanwhile.

    The *parts* of a model are its layers, weights, losses, metrics and optimizers. Each is read once, however many
    others hold it. `None` stands for nothing to note, so an attribute that is unset equals one that is empty.
    """

    def __init__(self) -> None:
        self.kept: list[Any] = []
        self.sources = _Sources()
        self._parts: list[Any] = []
        self._known_parts: set[int] = set()
        self._items_left = 0  # of the attribute that is being read
        self._entered: set[int] = set()  # the objects in that attribute, which may refer to one another
        self._notes_variables = True
        self._code: dict[int, Any] = {}  # the user's classes and functions that have been met
        self._shape_types = getattr(loaded_tensorflow(), "TensorShape", ())

    def identity(self, value: Any) -> tuple[str, int]:
        """Returns a value that is equal only for this very object."""
        self.kept.append(value)
        return "id", id(value)

    def part(self, part: Any) -> tuple[str, int]:
        """Returns the identity of a part, and queues the part so that its attributes are read."""
        if id(part) not in self._known_parts:
            self._known_parts.add(id(part))
            self._parts.append(part)
        return self.identity(part)

    def settings_of_parts_and_code(self) -> list[Any]:
        """Returns the attributes of all queued parts, and what the user's classes and functions read."""
        found, parts, code = [], 0, 0
        while parts < len(self._parts) or code < len(self._code):  # reading one can queue others
            for part in self._parts[parts:]:
                # Metrics and optimizers make their variables when they are first used.
                builds_late = isinstance(part, keras.metrics.Metric) or keras_internals.is_optimizer(part)
                self._notes_variables = not builds_late
                self._watch(part)
                found.append(self.attributes(keras_internals.settings_of(part).items()))
                self._meet(type(part))
                parts += 1
            self._notes_variables = True
            for met in list(self._code.values())[code:]:
                found.append(self.attributes(self._read_by(met)))
                code += 1
        return found

    def _watch(self, holder: Any) -> None:
        """Watches an object's attributes. Of a variable, that leaves out its value, which on JAX is one of them."""
        if keras_internals.is_variable(holder):
            for name in keras_internals.settings_of(holder):
                self.sources.object_of(functools.partial(getattr, holder, name, None))
            return
        self.sources.items_of(getattr(holder, "__dict__", {}).values())
        if (submodules := keras_internals.submodules(holder)) is not None:
            self.sources.items_of(submodules.values())

    def _meet(self, code: type | types.FunctionType) -> None:
        """Queues a function, or a class and its bases, as far as the user has written them."""
        for each in code.__mro__ if isinstance(code, type) else [code]:
            if _is_the_users(each.__module__ if isinstance(each, type) else each.__globals__.get("__name__")):
                self._code.setdefault(id(each), each)

    def _read_by(self, code: type | types.FunctionType) -> list[tuple[str, Any]]:
        """Returns a class's attributes, or the global variables that a function reads, including `settings.RATE`."""
        if isinstance(code, type):
            self.sources.items_of(vars(code).values())
            return [(name, value) for name, value in vars(code).items() if name == "__call__" or name[:2] != "__"]
        found = []
        for path in bytecode.global_paths(code.__code__):
            names: Mapping[str, Any] = code.__globals__
            for name in path:
                value = names.get(name)
                self.sources.object_of(functools.partial(names.get, name))
                if not (isinstance(value, types.ModuleType) and _is_the_users(value.__name__)):
                    found.append((".".join(path), value))
                    break
                names = vars(value)
        return found

    def attributes(self, named: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        """Returns the comparable form of each named value, without those that have nothing to note."""
        found = {}
        for name, value in named:
            self._items_left = _MAX_ITEMS
            self._entered.clear()
            if (noted := self._value(value, 0)) is not None:
                found[name] = noted
        return found

    def _value(self, value: Any, depth: int) -> Any:
        if value is None or isinstance(value, _PLAIN):
            return value
        if isinstance(value, _CONTAINERS):
            return self._contents(value, depth)
        if keras_internals.is_variable(value):
            return self.identity(value) if self._notes_variables else None
        if isinstance(value, _PARTS) or keras_internals.is_optimizer(value):
            return self.part(value)
        if isinstance(value, np.ndarray) and value.nbytes <= _MAX_ARRAY_BYTES and not value.dtype.hasobject:
            self.sources.value_of(value.tobytes)
            return value.shape, value.dtype.str, value.tobytes()
        if isinstance(value, self._shape_types):
            return str(value)
        if keras_internals.is_symbolic(value):  # left behind by a trace
            return None
        self._meet(value if isinstance(value, type | types.FunctionType) else type(value))
        held = () if id(value) in self._entered else _held_by(value)
        self._entered.add(id(value))
        if isinstance(held, Mapping):
            self._watch(value)
        elif isinstance(value, types.CellType):
            self.sources.value_of(lambda: list(map(id, _held_by(value))))
            self.kept.append(held)
        return self.identity(value), self._contents(held, depth) if self._has_room(held, depth) else None

    def _has_room(self, container: Collection[Any], depth: int) -> bool:
        return len(container) <= self._items_left and depth < _MAX_DEPTH

    def _contents(self, container: Collection[Any], depth: int) -> Any:
        if isinstance(container, list | dict | set):
            if len(container) > _MAX_ITEMS:
                self.sources.value_of(container.__len__)
            else:
                self.sources.items_of(container.values() if isinstance(container, dict) else container)
        if not container:
            return None
        if not self._has_room(container, depth):
            return len(container), self.identity(container)
        self._items_left -= len(container)
        found = []
        for key, item in container.items() if isinstance(container, Mapping) else enumerate(container):
            if (noted := self._value(item, depth + 1)) is not None:
                found.append((self._value(key, depth + 1), noted))
        return tuple(found) or None


def _is_the_users(module: str | None) -> bool:
    """Returns whether a module is the user's. Libraries are not read, since their globals hold caches and more code."""
    package = (module or "builtins").partition(".")[0]
    if package == "keras" or package in _OPAQUE_PACKAGES or package in sys.stdlib_module_names:
        return False
    return not user_code.is_module_installed(module or package)


def _held_by(value: Any) -> Collection[Any]:
    """Returns what a function closes over, what a wrapper wraps, or an object's attributes."""
    if isinstance(value, types.FunctionType):
        return value.__defaults__, value.__kwdefaults__, value.__closure__
    if isinstance(value, types.CellType):
        try:
            return (value.cell_contents,)
        except ValueError:  # the variable is not assigned yet
            return ()
    if parts := user_code.bound_parts(value):
        return parts
    if isinstance(value, staticmethod | classmethod | property):
        return (value.fget if isinstance(value, property) else value.__func__,)
    if isinstance(value, type) or type(value).__module__.partition(".")[0] in _OPAQUE_PACKAGES:
        return ()
    return keras_internals.settings_of(value)
