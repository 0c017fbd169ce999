"""Puts clients' own weights into a call, and takes them out of its results, so that they never reach the server."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_fed import _backend
from keras_fed.client import own as own_weights
from keras_fed.client.own import Own
from keras_fed.client.updates import RowChanges
from keras_fed.compiler.row_finder import Reads


@dataclasses.dataclass(frozen=True)
class LocalWeights:
    """Those of the clients of one call, in their order."""

    before: Sequence[Own]

    def whole(self, variable: Any) -> np.ndarray:
        initial = _backend.view(_backend.read(variable))
        return np.stack([own_weights.as_whole(own.get(id(variable)), initial) for own in self.before])

    def overlay(self, variable: Any, reads: Reads, values: np.ndarray) -> None:
        for own, start, end in zip(self.before, reads.starts, reads.starts[1:], strict=False):
            if id(variable) in own:
                own_weights.as_rows(own[id(variable)], values).overlay(reads.rows[start:end], values[start:end])

    def squared_norms(
        self, variable: Any, initial_norm: float, initial_rows: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        norms, none = [], initial_rows(np.zeros(0, np.int64))
        for table in (own_weights.as_rows(own.get(id(variable)), none) for own in self.before):
            rest = initial_norm - np.square(initial_rows(table.rows), dtype=np.float64).sum()
            norms.append(table.scale**2 * rest + np.square(table.values, dtype=np.float64).sum())
        return np.array(norms)

    def after_rows(self, variable: Any, before: np.ndarray, changes: RowChanges) -> list[Any]:
        results = []
        for i, own in enumerate(self.before):
            at = slice(*changes.starts[i : i + 2])
            shrink = 0.0 if changes.shrink is None else float(changes.shrink[i])
            values = (before[at] * (1 + shrink) + changes.values[at]).astype(before.dtype)
            results.append(own_weights.as_rows(own.get(id(variable)), before).updated(changes.rows[at], values, shrink))
        return results

    def after_whole(self, before: np.ndarray, changes: np.ndarray) -> list[Any]:
        return [np.array(old + change).astype(before.dtype) for old, change in zip(before, changes, strict=True)]
