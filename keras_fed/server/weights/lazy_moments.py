"""Lets `LazyAdam` on the server hold the moments of a large table only for the rows that have moved."""

from __future__ import annotations

from typing import Any

import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.backends.common.plan import num_bytes
from keras_fed.core.rows import Rows
from keras_fed.plumbing import aligned
from keras_fed.server.weights import table_memory

_MIN_BYTES = 2**22  # of a table; a smaller one's moments stay whole
_GROWTH = 1.25


def is_worthwhile(table: Any) -> bool:
    return num_bytes(table) >= _MIN_BYTES


def moments(optimizer: Any, table: Any) -> list[Any]:
    """Returns the slots in which a built Adam keeps the moments of this table."""
    index = keras_internals.slot_index(optimizer, table)
    return [keras_internals.storage(slots[index]) for slots in keras_internals.adam_slots(optimizer) if slots]


class MomentPlaces:
    """Maps each row of one table to its place in the moments. Rows get places in the order in which they first move.

    A place is never given back. It starts as zeros, which are the moments of a row that has not moved.

    Attributes:
        map: The places, in a form that the compiled step can read.
    """

    def __init__(self) -> None:
        self.map = backends.active().steps.row_map()

    def of(self, rows: np.ndarray) -> np.ndarray:
        """Returns the place of each row, or -1 for a row that has none."""
        return self.map.lookup(rows)

    def reserve(self, rows: np.ndarray, slots: list[Any]) -> None:
        """Gives a place to each of these rows, which are distinct, and makes room for them in the slots."""
        variables, new, count = backends.active().variables, rows[self.of(rows) < 0], len(self.map)
        for slot in slots:
            if len(variables.peek(slot)) < count + len(new):
                held = variables.read(slot)
                larger = aligned.shareable((int(_GROWTH * (count + len(new))), *held.shape[1:]), held.dtype, np.zeros)
                larger[: len(held)] = held
                variables.write(slot, larger)
        self.map.insert(new, np.arange(count, count + len(new)))

    def stored(self, slot: Any) -> Rows:
        """Returns a slot's values by row of the table, for a checkpoint."""
        rows, places = self.map.export()
        order = np.argsort(rows)
        return Rows(rows[order], table_memory.read_rows(slot, places[order]))

    def restore(self, slot: Any, stored: Rows) -> None:
        """Puts what `stored` returned into the slot of a new optimizer."""
        self.reserve(stored.rows, [slot])
        backends.active().variables.write_rows(slot, self.of(stored.rows), stored.values)
