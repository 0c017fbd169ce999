"""Warns where what stays with a client would go to another, because both have the same place in a list."""

import warnings
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_fed.algorithms import payloads
from keras_fed.compiler.config import Config
from keras_fed.errors import SettingWarning
from keras_fed.updates.transform import as_transform


class ListIds:
    """Remembers the first list of clients that a run was given."""

    def __init__(self) -> None:
        self._first: list[Any] | None = None
        self._warned = False

    def note(self, argument: str, clients: Sequence[Any], config: Config, training: bool) -> None:
        with_state = payloads.by_name(config.algorithm, ["client"], {}) or any(
            as_transform(transform).keeps_state for transform in config.update_transforms
        )
        if not (config.local or (training and with_state)):
            return
        self._first = list(clients) if self._first is None else self._first
        if self._warned or all(map(_same, self._first, clients)):
            return
        self._warned, kept = True, "local weights" if config.local else "state"
        warnings.warn(
            f"`{argument}` is another list than the one that this run began with. A client of a list is known by its "
            f"position, so each gets the {kept} of the client that had that position. Pass dicts by client id, with "
            "the same id only for the same client.",
            SettingWarning,
            stacklevel=4,
        )


def _same(one: Any, other: Any) -> bool:
    """Whether two clients hold the very same arrays, in whatever tuples."""
    return one is other or list(map(id, tf.nest.flatten(one))) == list(map(id, tf.nest.flatten(other)))
