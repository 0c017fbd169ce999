"""Remembers the names of columns and classes in a model's first data, and compares later data with them.

The names are kept in a dict. The columns of a matrix or label are under its place in the data, such as "x",
"x['numbers']" or "y", in the order of the matrix. The classes of datasets are under `CLASSES`.
"""

from __future__ import annotations

import collections
import functools
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from keras_fed.errors import DataError

Names = Mapping[str, tuple[str, ...]]
CLASSES = "class_names"
KEYS = "x.keys()"  # for a model that takes named columns as a dict, and may go through it in order
_LISTED = 12  # names in one message


def composed(text: str) -> str:
    """Returns text in Unicode's usual form, NFC. A Mac writes an accent as a separate character, which looks alike."""
    return unicodedata.normalize("NFC", text)


def in_one_form(values: Sequence[Any]) -> list[Any]:
    """Returns distinct values, with texts that differ only in their Unicode form made equal."""
    odd = {text: composed(text) for text in values if isinstance(text, str) and not text.isascii()}
    counts = collections.Counter(odd.values())
    changed = {text: usual for text, usual in odd.items() if counts[usual] > 1}
    return [changed.get(value, value) for value in values] if changed else list(values)


def folded(name: Any) -> Any:
    """Returns a column's name in a form that ignores case, Unicode form and surrounding spaces."""
    return composed(name.strip().casefold()) if isinstance(name, str) else name


@functools.lru_cache(maxsize=64)
def keys_of(columns: tuple[Any, ...]) -> tuple[str, ...]:
    """Returns the keys by which columns are compared: their folded names, except where two of those would be equal."""
    keys = [folded(str(name)) for name in columns]
    counts = collections.Counter(keys)
    return tuple(key if counts[key] == 1 else composed(str(name)) for key, name in zip(keys, columns, strict=True))


@functools.lru_cache(maxsize=64)
def in_order(columns: tuple[Any, ...], fixed: tuple[str, ...] | None) -> tuple[Any, ...]:
    """Returns the columns in the fixed order. If they differ, raises a ValueError worded to follow a matrix's name."""
    keys = keys_of(columns)
    if fixed is None or fixed == tuple(map(folded, keys)):
        return columns
    if sorted(keys) == sorted(fixed):
        by_key = dict(zip(keys, columns, strict=True))
        return tuple(by_key[key] for key in fixed)
    if are_positions(keys) or are_positions(fixed):
        return columns
    if len(keys) == len(fixed) == 1:
        raise ValueError(
            f"is the column {columns[0]!r}, but in the model's first data it was {fixed[0]!r}. If both mean the same, "
            "rename the column, or pass its values without a name, as np.asarray does"
        )
    raise ValueError(
        f"has other columns than the model's first data: {_difference(keys, fixed)}. Columns go by name, so rename, "
        f"add or drop some until they are {listed(fixed)}, in any order"
    )


@functools.lru_cache(maxsize=64)
def are_positions(keys: tuple[str, ...]) -> bool:
    """Returns whether these are only the numbers that pandas gives to the columns of an array."""
    return keys == tuple(map(str, range(len(keys))))


def replace(fixed: tuple[str, ...] | None, keys: tuple[str, ...]) -> bool:
    """Returns whether these keys should become the fixed ones: there are none yet, or those are only positions."""
    return fixed is None or (keys != fixed and are_positions(fixed) and not are_positions(keys))


@functools.lru_cache(maxsize=64)
def known_first(columns: tuple[Any, ...], fixed: tuple[str, ...]) -> tuple[Any, ...]:
    """Returns the columns in the fixed order, followed by any others, which a model that takes a dict may ignore."""
    positions = {key: position for position, key in enumerate(fixed)}
    keys = dict(zip(columns, keys_of(columns), strict=True))
    return tuple(sorted(columns, key=lambda name: positions.get(keys[name], len(fixed))))


def common_classes(classes: Sequence[str], fixed: Sequence[str]) -> tuple[str, ...]:
    """Returns the longer of two lists of classes, or raises a ValueError if they number a class differently."""
    if any(ours != theirs for ours, theirs in zip(classes, fixed, strict=False)):
        raise ValueError(
            f"has the class_names {listed(classes)}, but the model's first data had {listed(fixed)}: "
            f"{_difference(classes, fixed)}. Labels are positions in that list, so make every dataset with the same "
            "`class_names=`, and with an empty folder for each class that it lacks. If you renumber the labels "
            "yourself, set `class_names` on the dataset that you pass"
        )
    return (*fixed, *classes[len(fixed) :])


def merged(fixed: Mapping[str, Sequence[str]], given: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Returns the fixed names extended by the `given` ones, or raises a `DataError` if they conflict."""
    result = {place: list(found) for place, found in fixed.items()}
    for place, found in given.items():
        keys, known = tuple(found), tuple(fixed[place]) if place in fixed else None
        try:
            if place == CLASSES:
                result[place] = list(common_classes(keys, known or ()))
            elif place != KEYS:
                in_order(keys, known)
        except ValueError as error:
            what = {CLASSES: "dataset", "y": "label"}.get(place, place)
            raise DataError(f"Its {what} {error}.") from None
        if place != CLASSES and replace(known, keys):
            result[place] = list(keys)
    return result


def _difference(given: Sequence[str], fixed: Sequence[str]) -> str:
    lacking, extra = sorted(set(fixed) - set(given)), sorted(set(given) - set(fixed))
    parts = []
    if lacking:
        parts.append(f"it lacks {listed(lacking)}")
    if extra:
        parts.append(f"it adds {listed(extra)}")
    return ", and ".join(parts) or "their order differs"


def listed(names: Sequence[str]) -> str:
    """Formats names for a message, cut short if they are many."""
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return f"{list(names[:_LISTED])}{more}"
