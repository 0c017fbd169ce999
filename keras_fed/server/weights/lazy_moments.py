"""Lets `LazyAdam` on the server hold the moments of a large table only for the rows that have moved."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from keras_fed import backends, keras_internals
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.core.rows import Rows
from keras_fed.plumbing import aligned

_MIN_BYTES = 2**22  # of a table; a smaller one's moments stay whole
_GROWTH = 1.25


def is_worthwhile(table: Any) -> bool:
    variable = keras_internals.storage(table)
    return bool(variable.shape.num_elements() * variable.dtype.size >= _MIN_BYTES)


def moments(optimizer: Any, table: Any) -> list[tf.Variable]:
    index = keras_internals.slot_index(optimizer, table)
    return [keras_internals.storage(slots[index]) for slots in keras_internals.adam_slots(optimizer) if slots]


class MomentPlaces:
    """Where the moments have each row of one table. Rows are placed in the order in which they first move.

    A place is never given back. It starts as zeros, which are the moments of a row that has not moved.
    """

    def __init__(self) -> None:
        self._places = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, default_value=-1)

    def of(self, rows: Any) -> tf.Tensor:
        return self._places.lookup(tf.cast(rows, tf.int64))

    def reserve(self, rows: np.ndarray, slots: list[tf.Variable]) -> None:
        """Gives a place to each of these rows, which are distinct, and makes room for them in the slots."""
        new, count = rows[self.of(rows).numpy() < 0].astype(np.int64), int(self._places.size())
        for slot in slots:
            held = backends.active().variables.read(slot)
            if len(held) < count + len(new):
                larger = aligned.shareable((int(_GROWTH * (count + len(new))), *held.shape[1:]), held.dtype, np.zeros)
                larger[: len(held)] = held
                tf_internals.assign(slot, larger)
        self._places.insert(new, np.arange(count, count + len(new)))

    def stored(self, slot: tf.Variable) -> Rows:
        """For a checkpoint."""
        rows, places = map(np.asarray, self._places.export())
        order = np.argsort(rows)
        return Rows(rows[order], backends.active().variables.read(slot)[places[order]])

    def restore(self, slot: tf.Variable, stored: Rows) -> None:
        """For the slot of a new optimizer."""
        self.reserve(stored.rows, [slot])
        slot.scatter_update(tf.IndexedSlices(tf_internals.tensor(stored.values), self.of(stored.rows)))
