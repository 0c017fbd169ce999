"""Converts an update to and from flat arrays with names, the form in which it is checked and sent.

The key `3` has the name "3", `("shrink", 3)` has "3.shrink", and `Rows` become "3.rows" and "3.values".
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_fed.core.rows import Rows
from keras_fed.core.update import Change, Key

_WORD = r"(?!(?:rows|values|real)\b)[A-Za-z_]\w*"
_NAME = re.compile(
    rf"(?:(?P<position>\d{{1,9}})(?:\.(?P<of>{_WORD}))?|(?P<alone>{_WORD}))(?P<part>\.rows|\.values)?", re.A
)


class InvalidUpdate(ValueError):
    """An update, or the message that it came in, is malformed."""


def name_of(key: Key) -> str:
    """Returns the name of the array for a key of an update."""
    return f"{key[1]}.{key[0]}" if isinstance(key, tuple) and len(key) == 2 else str(key)


def flatten(message: Any) -> dict[str, np.ndarray]:
    """Returns an update's arrays by name. Raises `InvalidUpdate` for a bad key, or for values that are not numbers."""
    if not isinstance(message, Mapping):
        raise InvalidUpdate(f"it is a {type(message).__name__}, and no dict")
    arrays: dict[str, np.ndarray] = {}
    for key, value in message.items():
        if _parse(name_of(key)) != (key, ""):
            raise InvalidUpdate(f"its key {key!r} is no position, name or (name, position), or its name is reserved")
        parts = {".rows": value.rows, ".values": value.values} if isinstance(value, Rows) else {"": value}
        arrays |= {name_of(key) + part: np.asarray(array) for part, array in parts.items()}
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf":
            raise InvalidUpdate(f"{name!r} must hold numbers, but is of the type {array.dtype}")
    return arrays


def unflatten(arrays: Mapping[str, np.ndarray]) -> dict[Key, Change]:
    """Rebuilds an update from its named arrays, or raises `InvalidUpdate`."""
    parts: dict[Key, dict[str, np.ndarray]] = {}
    for name, array in arrays.items():
        if (parsed := _parse(name)) is None:
            raise InvalidUpdate(f"the tensor {name!r:.60} was not asked for")
        parts.setdefault(parsed[0], {})[parsed[1]] = array
    for key, found in parts.items():
        if found.keys() not in ({""}, {".rows", ".values"}):
            raise InvalidUpdate(f"{name_of(key)!r} must be one array, or rows with their values")
    return {key: found[""] if "" in found else Rows(found[".rows"], found[".values"]) for key, found in parts.items()}


def _parse(name: str) -> tuple[Key, str] | None:
    """Returns the key that a name stands for and its suffix (".rows", ".values" or ""), or None if it is not valid."""
    if (match := _NAME.fullmatch(name)) is None:
        return None
    if match["alone"]:
        return match["alone"], match["part"] or ""
    return (match["of"], int(match["position"])) if match["of"] else int(match["position"]), match["part"] or ""
