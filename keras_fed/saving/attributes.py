"""Warnings about the attributes of users' rules, algorithms and transforms, where a resumed run can differ by them."""

import inspect
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from keras_fed.core import serializer, settings
from keras_fed.errors import CheckpointWarning


def warn_of_unstorable(items: Iterable[Any], told: set[tuple[str, str]]) -> None:
    """On saving. `told` has the classes and attributes that were named before, and gets those that are named now."""
    for item in items:
        names = [name for name in settings.unstorable(item) if (_name(item), name) not in told]
        told.update((_name(item), name) for name in names)
        _warn_of_lost(item, names, "cannot be saved, so a resumed run will have")


def warn_on_resuming(item: Any, stored: Mapping[str, Any], is_rule: bool) -> None:
    """Before `item` gets any stored state. A rule's attributes are state, and any other's are settings."""
    _warn_of_lost(item, stored.get(settings.LEFT_OUT, ()), "could not be saved, so the resumed run has")
    ours, theirs = settings.attributes(item), settings.stored_attributes(stored)
    # A rule's state is expected to differ. Its settings are known only by the names of its constructor's arguments.
    names = inspect.signature(type(item).__init__).parameters if is_rule else ours
    for name in names:
        if name in ours and name in theirs and not _same(ours[name], theirs[name]):
            outcome = (
                "The run goes on with the stored value, since a rule's attributes are its state"
                if is_rule
                else "The run goes on with the script's value"
            )
            _warn(
                f"{_name(item)}.{name} is {theirs[name]!r:.60} in the checkpoint, and {ours[name]!r:.60} in the "
                f"script. {outcome}. For a new run, give Checkpoint another directory."
            )


def _warn_of_lost(item: Any, names: Iterable[str], what: str) -> None:
    if lost := [name for name in names if not callable(getattr(item, name, None))]:  # code is no state
        _warn(
            f"The attributes {lost} of {_name(item)} {what} them as the script makes them. If they change during a "
            "run, use numbers, text, arrays, updates, or a plain dict, list, tuple or set of those."
        )


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, set | frozenset):  # whose order differs between processes
        return isinstance(other, set | frozenset) and one == other
    ours: list[np.ndarray] = []
    theirs: list[np.ndarray] = []
    return serializer.encode(one, ours) == serializer.encode(other, theirs) and all(map(np.array_equal, ours, theirs))


def _name(item: Any) -> str:
    return settings.name_of(item).removeprefix(settings.CUSTOM)


def _warn(message: str) -> None:
    warnings.warn(message, CheckpointWarning, stacklevel=3)
