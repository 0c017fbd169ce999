"""Bin boundaries, for `Discretization`."""

from __future__ import annotations

import math
from typing import Any

import keras
import numpy as np

from keras_fed.adaptation.statistic import Arrays, BatchValues, Learnt, Statistic, Unfit, check_layout, numbers

Points = tuple[np.ndarray, np.ndarray]  # values, and how many of the data each stands for


class Quantiles(Statistic):
    """Weighted points, among which any value has nearly the rank that it has in the data.

    Thinning to `n` points moves a rank by at most `1 / 2n` of the total. Points are thinned together only with others
    that have been thinned as often, so the error grows with the logarithm of the amount of data, and stays well below
    the layer's `epsilon`.
    """

    def __init__(self, layer: keras.layers.Discretization) -> None:
        self._bins = layer.num_bins
        self._sent = math.ceil(max(4 / layer.epsilon, 4 * self._bins))
        self._kept = 8 * self._sent
        self._waiting: list[Points] = []
        self._waiting_size = 0
        self._levels: dict[int, Points] = {}  # by how often they have been thinned

    def add(self, batch: Any) -> None:
        with np.errstate(over="ignore"):
            values = numbers(numbers(BatchValues.of(batch).flat()).astype(np.float32))
        self.merge({"values": values, "weights": np.ones(len(values), np.int64)})

    def arrays(self) -> dict[str, np.ndarray]:
        values, weights = _thinned([*self._waiting, *self._levels.values()], self._sent)
        return {"values": values, "weights": weights}

    def merge(self, arrays: Arrays) -> None:
        self._waiting.append((arrays["values"], arrays["weights"]))
        self._waiting_size += len(arrays["values"]) + 1
        if self._waiting_size < 2 * self._kept:
            return
        points, level = _thinned(self._waiting, self._kept), 0
        while level in self._levels:
            points = _thinned([points, self._levels.pop(level)], self._kept)
            level += 1
        self._levels[level], self._waiting, self._waiting_size = points, [], 0

    def check(self, arrays: Arrays) -> None:
        check_layout(arrays, {"values": ("float32", (None,)), "weights": ("int64", (None,))})
        values, weights = numbers(arrays["values"]), arrays["weights"]
        if len(values) != len(weights) or len(values) > self._sent or ((weights < 1) | (weights > 2**32)).any():
            raise Unfit(f"needs at most {self._sent} values, each with a positive weight")

    def max_bytes(self) -> int:
        return 12 * self._sent

    def learnt(self, min_clients: int) -> Learnt:
        values, weights = _thinned([*self._waiting, *self._levels.values()], 4 * self._kept)
        if not len(values):
            raise Unfit("gets no values from any client")
        last = np.cumsum(weights)
        ranks = np.stack([last - weights + 1, last], 1).ravel()  # the first and the last that each value has
        boundaries = np.interp(np.arange(1, self._bins) * float(last[-1]) / self._bins, ranks, np.repeat(values, 2))
        return {"boundaries": boundaries.astype(np.float32).tolist()}


def _thinned(parts: list[Points], size: int) -> Points:
    """At most `size` points, in order. If there are more, the middle one of each equal share stands for that share."""
    values, at = np.unique(np.concatenate([np.zeros(0, np.float32), *(v for v, _ in parts)]), return_inverse=True)
    weights = np.zeros(len(values), np.int64)
    np.add.at(weights, at, np.concatenate([np.zeros(0, np.int64), *(w for _, w in parts)]))
    if len(values) <= size:
        return values, weights
    last = np.cumsum(weights)
    edges = np.linspace(0, last[-1], size + 1).round().astype(np.int64)
    return values[np.searchsorted(last, (edges[:-1] + edges[1:]) / 2)], np.diff(edges)
