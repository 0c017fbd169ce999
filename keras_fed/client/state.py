"""What stays with a client from one round to the next."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_fed.core.update import Key, rekeyed


@dataclasses.dataclass(frozen=True)
class LocalRows:
    """A client's own embedding table: the rows that it has read, and for all others the model's times `scale`."""

    rows: np.ndarray  # sorted
    values: np.ndarray
    scale: float = 1.0

    def overlay(self, rows: np.ndarray, values: np.ndarray) -> None:
        """Turns the model's `values` of these rows into the client's."""
        if self.scale != 1:
            values *= self.scale
        _, theirs, ours = np.intersect1d(rows, self.rows, assume_unique=True, return_indices=True)
        values[theirs] = self.values[ours]

    def updated(self, rows: np.ndarray, values: np.ndarray, shrink: float) -> LocalRows:
        """With these rows set, and all others shrunk."""
        others = ~np.isin(self.rows, rows)
        every = np.concatenate([self.rows[others], rows])
        order = np.argsort(every, kind="stable")
        joined = np.concatenate([self.values[others] * (1 + shrink), values], dtype=values.dtype, casting="unsafe")
        return LocalRows(every[order], joined[order], self.scale * (1 + shrink))


@dataclasses.dataclass(frozen=True)
class ClientState:
    """All that one client keeps. What is absent has its initial value.

    Attributes:
        weights: Its local weights, by position.
        payloads: The algorithm's `"client"` payloads.
        transforms: The state of each update transform.
        version: In place of those three, on a server whose worker holds them: the name that the worker gave them.
    """

    weights: Mapping[Any, np.ndarray | LocalRows] = dataclasses.field(default_factory=dict)
    payloads: Mapping[Key, np.ndarray] = dataclasses.field(default_factory=dict)
    transforms: tuple[dict[Key, Any], ...] = ()
    version: str | None = None

    def __bool__(self) -> bool:
        return bool(self.weights or self.payloads or any(self.transforms) or self.version)

    def rekeyed(self, positions: Mapping[int, int | None]) -> ClientState:
        transforms = tuple(rekeyed(state, positions) for state in self.transforms)
        return ClientState(
            rekeyed(self.weights, positions), rekeyed(self.payloads, positions), transforms, self.version
        )

    def is_finite(self) -> bool:
        arrays = (
            w.values if isinstance(w, LocalRows) else w for w in (*self.weights.values(), *self.payloads.values())
        )
        return all(np.isfinite(array).all() for array in arrays)


NO_STATE = ClientState()


def as_rows(weight: np.ndarray | LocalRows | None, like: np.ndarray) -> LocalRows:
    """A local weight can be sparse in one plan and dense in another, such as that for evaluation."""
    if weight is None:
        return LocalRows(np.zeros(0, np.int64), like[:0].copy())
    return weight if isinstance(weight, LocalRows) else LocalRows(np.arange(len(weight)), weight)


def as_whole(weight: np.ndarray | LocalRows | None, initial: Any) -> np.ndarray:
    if not isinstance(weight, LocalRows):
        return initial if weight is None else weight
    whole = np.array(initial)
    weight.overlay(np.arange(len(whole)), whole)
    return whole
