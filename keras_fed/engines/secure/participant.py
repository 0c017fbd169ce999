"""What one member adds to each secure sum of a task. Real workers and the simulation share this."""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Callable

import numpy as np

from keras_fed.client.rows_read import ByTable
from keras_fed.engines.secure import sums
from keras_fed.engines.secure.members import SumRequest
from keras_fed.engines.secure.protocol import fixed_point
from keras_fed.engines.secure.protocol.layout import Values, VectorLayout
from keras_fed.engines.secure.protocol.terms import Violation
from keras_fed.privacy.secret_random import SecretRandom

_COUNTS = 8  # that a member remembers


class Participant:
    """One member in one task.

    Args:
        rows: Those that it reads.
        values: Gives its values for the step "levels". This is when a worker trains.
        memory: For tasks of this kind: by the name of each recent count that it was in, a digest of its rows then.
        shares: For how many members it adds noise. In a simulation, one stands for all.
    """

    def __init__(
        self, rows: ByTable, values: Callable[[SumRequest], Values], memory: dict[str, bytes], shares: int = 1
    ) -> None:
        self._rows, self._make_values, self._memory, self._shares = rows, values, memory, shares
        self._made: tuple[VectorLayout, Values] | None = None

    def add(self, step: SumRequest, vector: np.ndarray) -> None:
        """Values are made once. Other sums can come again, if the server gives one up to hide a drop-out."""
        before = {"changed": self._changed, "count": self._count, "levels": self._levels}
        answer = (before if self._made is None else {"values": self._values}).get(step.name)
        if answer is None:
            raise Violation(f"it asks for the sum {step.name!r:.40} out of turn")
        answer(step, vector)

    def _changed(self, step: SumRequest, vector: np.ndarray) -> None:
        """Whether its rows are others than in that count, if it remembers it, and whether the union lacks any."""
        unions = ((read.rows, step.arrays.get(sums.union_name(table))) for table, read in self._rows.items())
        vector[0] += self._memory.get(step.fields["count"]) not in (None, self._digest())
        vector[1] += any(union is not None and not np.isin(rows, union).all() for rows, union in unions)

    def _count(self, step: SumRequest, vector: np.ndarray) -> None:
        for table, size, apart in step.fields["tables"]:
            if (read := self._rows.get(table)) is not None:
                vector[read.rows] += 1
                if apart:
                    vector[size + read.real] += 1
            vector = vector[size * (1 + apart) :]
        self._memory[step.fields["count"]] = self._digest()
        for name in list(self._memory)[:-_COUNTS]:
            del self._memory[name]

    def _levels(self, step: SumRequest, vector: np.ndarray) -> None:
        layout, values = sums.layout_of(step), self._make_values(step)
        if self._shares and (noise := step.fields.get("noise")):
            random = SecretRandom(secrets.token_bytes(32))
            deviation = noise["deviation"] * self._shares**0.5
            values = layout.plus(values, noise["parts"], lambda shape: random.normal(shape, deviation))
        self._made = layout, values
        vector += fixed_point.votes(layout.levels(values))

    def _values(self, step: SumRequest, vector: np.ndarray) -> None:
        assert self._made is not None
        (layout, values), levels = self._made, step.arrays["levels"]
        if (layout.levels(values) > levels).any():
            raise Violation("this member's values would overflow at the scale that it gives")
        withheld = {p.name: at for p in layout.parts if (at := step.arrays.get(sums.withheld_name(p.name))) is not None}
        layout.add(vector, values, levels, withheld)

    def _digest(self) -> bytes:
        digest = hashlib.sha256()
        for table, read in sorted(self._rows.items()):
            for array in np.array([table, len(read.rows), len(read.real)]), read.rows, read.real:
                digest.update(np.asarray(array, np.int64).tobytes())
        return digest.digest()
