"""Finds the private rounds that have trained a model's weights, whichever `FederatedModel` ran them."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from keras_fed import keras_internals
from keras_fed.privacy.ledger import Ledger
from keras_fed.server.weights import table_memory

_HEAD = 256  # the number of entries by which a copy of a weight is recognised

_BY_VARIABLE: dict[int, Ledger] = {}  # by `id`, for as long as the variable lives
_BY_VALUE: dict[int, Ledger] = {}  # by the hash of a value that a round has left in it
# The values that each ledger is known to cover. A run with the same noise key can reach them without copying them.
_OWN: weakref.WeakKeyDictionary[Ledger, set[int | None]] = weakref.WeakKeyDictionary()


class Lineage:
    """Ties one ledger to the weights that it covers."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._at_start: set[int | None] = set()

    def inherit(self, weights: Sequence[Any]) -> None:
        """Takes over the ledgers of these variables, and of the weights that their values were copied from."""
        found = [_BY_VARIABLE.get(id(keras_internals.storage(weight))) for weight in weights]
        if _BY_VALUE:
            own = {value for ledger in (self._ledger, *found) if ledger for value in _OWN.get(ledger, ())}
            found += [_BY_VALUE.get(value) for value in set(map(_value, weights)) - own if value is not None]
        for other in set(found) - {self._ledger}:
            if other is not None:
                self._ledger.take_over(other)

    def start_fit(self, weights: Sequence[Any]) -> None:
        """Notes the values from before training, which `moved` leaves out."""
        self._at_start = set(map(_value, weights))

    def moved(self, weights: Sequence[Any]) -> None:
        """Notes the weights that a counted round has trained."""
        self.hold(weights)
        # A frozen row still has its initial value, as it has in an unrelated model with the same seed.
        values = set(map(_value, weights)) - self._at_start
        _BY_VALUE.update({value: self._ledger for value in values if value is not None})
        _OWN.setdefault(self._ledger, set()).update(values)

    def restored(self, weights: Sequence[Any]) -> None:
        """Notes the weights of a checkpoint, whose rounds the ledger has counted."""
        self.hold(weights)
        if self._ledger.rounds():
            _OWN.setdefault(self._ledger, set()).update(map(_value, weights))

    def hold(self, weights: Iterable[Any]) -> None:
        """Makes this ledger the only one that covers these variables."""
        is_empty = not self._ledger.rounds()
        for variable in map(keras_internals.storage, weights):
            if is_empty:
                _BY_VARIABLE.pop(id(variable), None)
                continue
            if id(variable) not in _BY_VARIABLE:
                weakref.finalize(variable, _BY_VARIABLE.pop, id(variable), None)
            _BY_VARIABLE[id(variable)] = self._ledger


def _value(weight: Any) -> int | None:
    """Returns a hash of the weight's first entries, or None for round numbers, which unrelated models can share."""
    head = table_memory.first_entries(weight, _HEAD).astype(np.float64)
    is_round = np.allclose(head, head.round(3), rtol=2e-7, atol=0, equal_nan=True)
    return None if is_round else hash(head.tobytes())
