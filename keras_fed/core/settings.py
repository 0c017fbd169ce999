"""Algorithms, transforms, rules and samplers as plain values, for checkpoints and for workers.

An object is described by the name of its class and by its attributes. Code is never described: whoever rebuilds an
object of the user's own must pass its class, or the function, by name.
"""

import copy
import types
from collections.abc import Mapping
from typing import Any

from keras_fed.plumbing import serializer

CUSTOM = "custom."  # before the name of a class that is not ours, which may well share a name with one that is
LEFT_OUT = "left out"  # no attribute has a space in its name


class Missing(Exception):
    """Says what must be passed in `custom_objects` to rebuild an object."""


def is_stock(item: Any) -> bool:
    return type(item).__module__.startswith("keras_fed.")


def name_of(item: Any) -> str:
    return type(item).__name__ if is_stock(item) else CUSTOM + getattr(item, "__name__", type(item).__name__)


def attributes(item: Any) -> dict[str, Any]:
    """Those that are numbers, text, arrays or plain containers of them."""
    return {name: value for name, value in getattr(item, "__dict__", {}).items() if serializer.survives(value)}


def unstorable(item: Any) -> list[str]:
    """The names of the attributes that `attributes` leaves out."""
    return sorted(name for name, value in getattr(item, "__dict__", {}).items() if not serializer.survives(value))


def describe(item: Any) -> dict[str, Any]:
    kept = attributes(item)
    left_out = sorted(getattr(item, "__dict__", {}).keys() - kept)
    return {"class": name_of(item), **kept, **({LEFT_OUT: left_out} if left_out else {})}


def stored_attributes(described: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in described.items() if name not in ("class", LEFT_OUT)}


def rebuild(described: Mapping[str, Any], package: types.ModuleType, custom_objects: Mapping[str, Any]) -> Any:
    """One of the public classes of `package`, or of `custom_objects`, with the described attributes."""
    name, left_out = described["class"].removeprefix(CUSTOM), described.get(LEFT_OUT)
    if name != described["class"] or left_out:  # even one of ours cannot be made without all of its attributes
        found = custom_objects.get(name)
    elif name in package.__all__:
        found = getattr(package, name)
    else:
        raise Missing(f"{name}, which this keras_fed does not have. Upgrade it.")
    left_out = [each for each in left_out or () if not isinstance(getattr(found, each, None), property)]  # derived
    if found is None or (isinstance(found, type) and left_out):
        why = f", whose attributes {left_out} could not be stored" if left_out else ""
        raise Missing(f"your {name}{why}. Pass custom_objects={{{name!r}: {name}{'(...)' if left_out else ''}}}.")
    item: Any = object.__new__(found) if isinstance(found, type) else copy.copy(found)
    getattr(item, "__dict__", {}).update(stored_attributes(described))
    return item
