"""Turns columns' totals into arrays of a fixed size and back, so that a secure sum can pool them.

It takes two sums. The first gives each column a centre and a scale, which place the grid that the second has for its
quartiles. Categories are not known beforehand, so they go into an invertible Bloom lookup table (Goodrich and
Mitzenmacher, 2011), from whose sum the values and their pooled counts can be read.
"""

from __future__ import annotations

import collections
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_fed.data.statistics.totals import TALLIES, ColumnTotal

Arrays = Mapping[str, np.ndarray]

_GRID = np.sinh(np.linspace(-16, 16, 1601))  # in scales: steps of 2% near the centre, and of 2% of the distance beyond
_KEY_BYTES, _HASHES, _CELLS = 48, 4, 48  # the longest category, and the cells that each hash chooses among
_WORDS = _KEY_BYTES // 2 + 2  # in a cell: the count, and that times each 16 bits of the key and of a checksum


def shapes(columns: int, grids: np.ndarray | None) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each array in a sum. `grids` is None for the first, and otherwise what that has found."""
    if grids is None:
        return {"places": (columns, 3)}
    each = {"cells": (2, len(_GRID) + 1), "categories": (_HASHES * _CELLS, _WORDS)}
    own = {f"{name}.{number}": shape for number in range(columns) for name, shape in each.items()}
    return {"tallies": (columns, len(TALLIES)), "moments": (columns, 2), **own}


def arrays(totals: Sequence[ColumnTotal], grids: np.ndarray | None) -> Arrays:
    """Returns what one client adds to a sum."""
    if grids is None:
        return {"places": np.array(list(map(_place, totals)))}
    found = {"tallies": np.array([[total.tallies[name] for name in TALLIES] for total in totals], np.float64)}
    found["moments"] = np.zeros((len(totals), 2))
    for number, (total, (centre, scale)) in enumerate(zip(totals, grids, strict=True)):
        size, distance = total.tallies["size"] * (not total.tallies["no_moments"]), total.mean - centre
        found["moments"][number] = size * distance, total.squares + size * distance**2
        found[f"cells.{number}"] = _cells(total.bins, centre, scale)
        found[f"categories.{number}"] = _table(total.categories)
    return found


def pooled(add_up: Callable[[np.ndarray | None], Arrays]) -> list[ColumnTotal]:
    """Returns each column's total. `add_up(grids)` gives the sum of all clients' `arrays`."""
    size, *sums = add_up(None)["places"].T
    centres, widths = np.nan_to_num(sums / np.maximum(size, 1))
    scales = np.where(widths > 0, widths, np.where(centres, np.abs(centres), 1)) / 100
    grids = np.stack([centres, scales], 1)
    summed, totals = add_up(grids), []
    for number, (centre, scale) in enumerate(grids):
        tallies = collections.Counter(dict(zip(TALLIES, map(round, summed["tallies"][number]), strict=True)))
        (first, second), count = summed["moments"][number], max(tallies["size"], 1)
        counts, distances = summed[f"cells.{number}"]
        used = counts > 1e-6
        points = centre + np.sinh(distances[used] / counts[used]) * scale
        points = np.round(points, 7 - int(np.log10(scale)))  # so that a value which many have comes back as it was
        bins, categories = np.stack([points, points, counts[used]], 1), _read(summed[f"categories.{number}"])
        totals.append(ColumnTotal(tallies, centre + first / count, max(second - first**2 / count, 0), bins, categories))
    return totals


def _place(total: ColumnTotal) -> np.ndarray:
    """Returns a count, and that times the column's median and the distance between the quartiles."""
    if not len(total.bins):
        return np.zeros(3)
    count = total.bins[:, 2].sum()
    low, middle, high = (total.value_above(count * fraction) for fraction in (0.25, 0.5, 0.75))
    return count * np.array([1, middle, high - low])


def _cells(bins: np.ndarray, centre: float, scale: float) -> np.ndarray:
    """Returns, for each cell of the grid, its examples and the sum of their positions on the grid's own axis."""
    low, high = ((bins[:, side, None] - centre) / scale for side in (0, 1))
    starts, ends = np.append(-np.inf, _GRID), np.append(_GRID, np.inf)
    left, right = np.clip(low, starts, ends), np.clip(high, starts, ends)
    is_point = low == high
    shares = np.where(is_point, (starts <= low) & (low < ends), (right - left) / (high - low + is_point))
    counts = bins[:, 2:] * shares
    return np.stack([counts.sum(axis=0), (counts * np.arcsinh((left + right) / 2)).sum(axis=0)])


def _entry(key: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Returns the cells of a padded key, and what one example adds to each."""
    digest = np.frombuffer(hashlib.sha256(key).digest(), "<u2").astype(np.int64)
    words = np.concatenate([[1], np.frombuffer(key, "<u2"), digest[-1:]])
    return digest[:_HASHES] % _CELLS + _CELLS * np.arange(_HASHES), words


def _table(categories: Mapping[Any, int]) -> np.ndarray:
    table = np.zeros((_HASHES * _CELLS, _WORDS))
    for value, count in categories.items():
        if len(key := json.dumps(value, ensure_ascii=False).encode(errors="replace")) <= _KEY_BYTES:
            cells, words = _entry(key.ljust(_KEY_BYTES))
            table[cells] += count * words
    return table


def _read(summed: np.ndarray) -> collections.Counter[Any]:
    """Takes categories out of cells that hold only one. Any that are left, among too many, count as suppressed."""
    table, found = np.nan_to_num(summed).round().astype(np.int64), collections.Counter[Any]()
    for _ in range(len(table)):
        before = len(found)
        for cell in np.flatnonzero(table[:, 0] > 0):
            count = int(table[cell, 0])
            cells, words = _entry(key := (table[cell, 1:-1] // max(count, 1)).astype("<u2").tobytes())
            if count > 0 and cell in cells and (table[cell] == count * words).all():
                table[cells] -= count * words
                found[json.loads(key)] += count
        if len(found) == before:
            break
    return found
