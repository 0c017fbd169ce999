"""The weights that stay with a client. Until it has changed them, they are those of the model."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class OwnRows:
    """A client's table: the rows that it has read, and for all others the model's times `scale`."""

    rows: np.ndarray  # sorted
    values: np.ndarray
    scale: float = 1.0

    def overlay(self, rows: np.ndarray, values: np.ndarray) -> None:
        """Turns the model's `values` of these rows into the client's."""
        if self.scale != 1:
            values *= self.scale
        _, theirs, ours = np.intersect1d(rows, self.rows, assume_unique=True, return_indices=True)
        values[theirs] = self.values[ours]

    def updated(self, rows: np.ndarray, values: np.ndarray, shrink: float) -> OwnRows:
        """With these rows set, and all others shrunk."""
        others = ~np.isin(self.rows, rows)
        every = np.concatenate([self.rows[others], rows])
        order = np.argsort(every, kind="stable")
        joined = np.concatenate([self.values[others] * (1 + shrink), values], dtype=values.dtype, casting="unsafe")
        return OwnRows(every[order], joined[order], self.scale * (1 + shrink))


Own = dict[int, np.ndarray | OwnRows]  # one client's local weights, by the `id` of the model's variable

HELD = 0  # in place of them, where a worker holds them: the name of their version


def is_finite(own: Own) -> bool:
    return all(np.isfinite(w.values if isinstance(w, OwnRows) else w).all() for key, w in own.items() if key != HELD)


def as_rows(own: np.ndarray | OwnRows | None, like: np.ndarray) -> OwnRows:
    """A weight can be sparse in one plan and dense in another, such as that for evaluation."""
    if own is None:
        return OwnRows(np.zeros(0, np.int64), like[:0].copy())
    return own if isinstance(own, OwnRows) else OwnRows(np.arange(len(own)), own)


def as_whole(own: np.ndarray | OwnRows | None, initial: Any) -> np.ndarray:
    if not isinstance(own, OwnRows):
        return initial if own is None else own
    whole = np.array(initial)
    own.overlay(np.arange(len(whole)), whole)
    return whole
