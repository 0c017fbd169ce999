"""Describes algorithms, transforms, rules and samplers as plain values, for checkpoints and for workers.

An object is described by the name of its class and by its settings. A built-in class declares the names under which
its settings are stored, with `stores`. Any other attribute, such as one of a user's class, is stored under its own
name. Code is never described: whoever rebuilds an object of the user's own must pass its class or function by name.
"""

import copy
import types
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from keras_fed.core import serializer

CUSTOM = "custom."  # the prefix of a class that is not ours, which may have the same name as one of ours
LEFT_OUT = "left out"  # the key that lists what could not be stored. No attribute has a space in its name

_Class = TypeVar("_Class", bound=type)
_DECLARED: dict[type, dict[str, str]] = {}  # by class, the attribute for each stored name


class Missing(Exception):
    """An object cannot be rebuilt. The message says what must be passed in `custom_objects`."""


def stores(**attribute_by_name: str) -> Callable[[_Class], _Class]:
    """Returns a class decorator that declares stored names, as in `@stores(stored_name="attribute")`.

    Stored names are part of the checkpoint format and of the wire protocol, so they never change. To rename an
    attribute, change only the right side. Subclasses inherit the declarations.
    """

    def declare(kind: _Class) -> _Class:
        _DECLARED[kind] = attribute_by_name
        return kind

    return declare


def declared(kind: type) -> dict[str, str]:
    """Returns the attribute for each stored name that a class or its base classes declare."""
    return {name: attribute for base in reversed(kind.__mro__) for name, attribute in _DECLARED.get(base, {}).items()}


def by_stored_name(item: Any) -> dict[str, Any]:
    """Returns `vars(item)`, with each declared attribute under its stored name."""
    names = {attribute: name for name, attribute in declared(type(item)).items()}
    return {names.get(attribute, attribute): value for attribute, value in getattr(item, "__dict__", {}).items()}


def is_stock(item: Any) -> bool:
    """Returns whether the item's class is one of keras_fed's own."""
    return type(item).__module__.startswith("keras_fed.")


def name_of(item: Any) -> str:
    """Returns the name under which the item's class, or a function itself, is stored."""
    return type(item).__name__ if is_stock(item) else CUSTOM + getattr(item, "__name__", type(item).__name__)


def attributes(item: Any) -> dict[str, Any]:
    """Returns the attributes that can be stored: numbers, text, arrays, and plain containers of those."""
    return {name: value for name, value in getattr(item, "__dict__", {}).items() if serializer.survives(value)}


def unstorable(item: Any) -> list[str]:
    """Returns the names of the attributes that `attributes` leaves out."""
    return sorted(name for name, value in getattr(item, "__dict__", {}).items() if not serializer.survives(value))


def describe(item: Any) -> dict[str, Any]:
    """Returns the item's class name and its settings by stored name, with a list of any that cannot be stored."""
    held = by_stored_name(item)
    kept = {name: value for name, value in held.items() if serializer.survives(value)}
    left_out = sorted(held.keys() - kept)
    return {"class": name_of(item), **kept, **({LEFT_OUT: left_out} if left_out else {})}


def stored_attributes(described: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings in a description, by stored name."""
    return {name: value for name, value in described.items() if name not in ("class", LEFT_OUT)}


def restore(item: Any, described: Mapping[str, Any]) -> None:
    """Sets an item's attributes to the settings in a description, even if it is a frozen dataclass."""
    names, stored = declared(type(item)), stored_attributes(described)
    getattr(item, "__dict__", {}).update({names.get(name, name): value for name, value in stored.items()})


def rebuild(described: Mapping[str, Any], package: types.ModuleType, custom_objects: Mapping[str, Any]) -> Any:
    """Returns the described object, whose class is a public one of `package` or is in `custom_objects`."""
    name, left_out = described["class"].removeprefix(CUSTOM), described.get(LEFT_OUT)
    if name != described["class"] or left_out:  # even one of ours cannot be made without all of its attributes
        found = custom_objects.get(name)
    elif name in package.__all__:
        found = getattr(package, name)
    else:
        raise Missing(f"{name}, which this keras_fed does not have. Upgrade it.")
    left_out = [each for each in left_out or () if not isinstance(getattr(found, each, None), property)]  # computed
    if found is None or (isinstance(found, type) and left_out):
        why = f", whose attributes {left_out} could not be stored" if left_out else ""
        raise Missing(f"your {name}{why}. Pass custom_objects={{{name!r}: {name}{'(...)' if left_out else ''}}}.")
    item: Any = object.__new__(found) if isinstance(found, type) else copy.copy(found)
    restore(item, described)
    return item
