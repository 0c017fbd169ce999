"""What one client shows of a column. No figure in it rests on few examples, or can be worked out from the others.

Numbers are shown as *bins* of whole runs of equal values. A bin of one value gives that value, and any other gives only
round numbers that lie between it and its neighbours. The outer edges are open, so no minimum or maximum shows.
"""

from __future__ import annotations

import dataclasses
import hashlib
import math
import numbers
from typing import Any

import numpy as np

from keras_fed.data import names

MAX_BINS = MAX_CATEGORIES = 100
MAX_TEXT = 200  # characters in a category that is shown
KINDS = "number", "text", "other"
_FEW_VALUES = 20  # numbers with no more distinct values than this are categories too
_COARSENED = 10  # with more distinct values than this, moments count for more than fine bins
_UNKNOWNS = 4  # the counts that must stay open, if the mean and the variance are not to determine them
_FITTING = 8  # and about how many choices of those counts must have the same mean and variance

_Stages = tuple[tuple[np.ndarray, int], tuple[np.ndarray, int]]  # counts, and the least that a figure needs of them


@dataclasses.dataclass(frozen=True)
class ColumnSummary:
    """The figures that leave a client. Each is None where it is withheld, or does not apply.

    Attributes:
        size: The examples that the other figures stand for. It includes gaps if their number is withheld.
        squares: The sum of squared distances from the mean.
        bins: Each one's lower edge, upper edge and count. An open edge is None.
        categories: Each value that is shown, with its count.
    """

    kind: str
    size: int
    missing: int | None
    mean: float | None = None
    squares: float | None = None
    bins: list[Any] = dataclasses.field(default_factory=list)
    categories: list[Any] | None = None


def of(column: np.ndarray, floor: int, asked: int) -> ColumnSummary:
    """Summarizes a column, so that each figure rests on at least `floor` and `asked` examples.

    What a higher `asked` gives is only ever a coarser form of what `floor` gives. Otherwise a server could ask for
    several, and subtract the answers.
    """
    least = max(floor, asked)
    kind, values, counts = _distinct(column)
    missing = len(column) - (present := int(counts.sum()))
    if present < floor or present + missing * (missing < floor) < least:
        return ColumnSummary(kind, 0, None if present else missing)
    # A few gaps would show as the difference between any total and the client's size, so they are filled in.
    has_few_gaps = 0 < missing < least
    filled = counts + _draws(values, counts, missing) if has_few_gaps else counts
    stages = (counts, floor), (filled if missing < floor else counts, least)  # the second sees what the first shows
    summary = ColumnSummary(kind, int(filled.sum()), None if has_few_gaps else missing)
    if kind == "text":
        shown = _shown(values, stages)
        return dataclasses.replace(summary, categories=[[values[i], int(filled[i])] for i in shown])
    return _of_numbers(summary, values, filled, stages) if kind == "number" else summary


def _distinct(column: np.ndarray) -> tuple[str, np.ndarray, np.ndarray]:
    """Returns the kind of a column, and its distinct values with their counts. Gaps and infinities are left out."""
    import pandas as pd

    if column.dtype.kind in "OUS":
        column = column[~pd.isna(column)]
        if len(column) and all(isinstance(value, str | bytes) for value in column[:1]):
            return "text", *_distinct_texts(column)
        if not all(isinstance(value, numbers.Real | np.bool_) for value in column):
            return "other", np.zeros(1), np.array([len(column)])
    elif column.dtype.kind in "iu" and len(column) and max(-int(column.min()), int(column.max())) > 2**53:
        return "text", *_distinct_texts(column)  # ids, which floats would merge
    elif column.dtype.kind in "mMc":
        return "other", np.zeros(1), np.array([(~pd.isna(column)).sum()])
    column = column.astype(np.float64)
    return "number", *np.unique(column[np.isfinite(column)], return_counts=True)


def _distinct_texts(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    import pandas as pd

    codes, found = pd.factorize(column)
    texts = [names.composed(v.decode(errors="replace") if isinstance(v, bytes) else str(v)) for v in found]
    counts = pd.Series(np.bincount(codes), pd.Index(texts, object)).groupby(level=0).sum().drop("", errors="ignore")
    return counts.index.to_numpy(object), counts.to_numpy()


def _draws(values: np.ndarray, counts: np.ndarray, gaps: int) -> np.ndarray:
    """Returns how often each value is drawn to fill the gaps. The same data always gives the same."""
    seed = hashlib.sha256(counts.tobytes() + repr(values[:1000].tolist()).encode()).digest()
    return np.random.default_rng(int.from_bytes(seed)).multinomial(gaps, counts / counts.sum())


def _shown(values: np.ndarray, stages: _Stages) -> list[int]:
    """Returns the categories to show, commonest first. The rest are none, or several that have enough together."""
    shown = [i for i in np.argsort(-stages[0][0], kind="stable")[:MAX_CATEGORIES] if len(values[i]) <= MAX_TEXT]
    for counts, limit in stages:
        shown = sorted((i for i in shown if counts[i] >= limit), key=lambda i: (-counts[i], i))
        while shown and 0 < counts.sum() - counts[shown].sum() < limit:
            shown.pop()
    return shown


def _of_numbers(summary: ColumnSummary, values: np.ndarray, filled: np.ndarray, stages: _Stages) -> ColumnSummary:
    (counts, floor), (seen, least) = stages
    size = floor if len(values) <= MAX_BINS else max(floor, -(-int(counts.sum()) // MAX_BINS))
    fine = _merged(counts, np.arange(len(values)), size)
    if len(values) > _COARSENED and _may_show_moments(values, counts, fine[:1], floor):
        while not _may_show_moments(values, counts, fine, floor):
            fine = _merged(counts, fine, size := 2 * size)
    starts = _merged(seen, fine, least)
    may_show = _may_show_moments(values, counts, fine, floor) and (
        len(values) > _FEW_VALUES or len(starts) == len(fine)
    )
    ends, totals = np.append(starts[1:], len(values)), np.add.reduceat(filled, starts).tolist()
    edges = [None, *(_between(*values[start - 1 : start + 1].tolist()) for start in starts[1:]), None]
    bins = [
        [float(values[start])] * 2 + [total] if end - start == 1 else [*edges[number : number + 2], total]
        for number, (start, end, total) in enumerate(zip(starts, ends, totals, strict=True))
    ]
    single = [[low, total] for low, high, total in bins if low is not None and low == high]
    summary = dataclasses.replace(summary, bins=bins, categories=single if len(values) <= _FEW_VALUES else None)
    with np.errstate(all="ignore"):
        mean = float(np.average(values, weights=filled))
        squares = float(filled @ np.square(values - mean))
    if may_show and math.isfinite(squares):
        return dataclasses.replace(summary, mean=mean, squares=squares)
    return summary


def _merged(counts: np.ndarray, starts: np.ndarray, size: int) -> np.ndarray:
    """Joins neighbouring bins until each has `size` examples. A bin is given by the first of its distinct values."""
    before = np.append(0, counts.cumsum())
    total, before, kept = before[-1], before[starts], [0]
    while (at := int(np.searchsorted(before, before[kept[-1]] + size))) < len(starts) and total - before[at] >= size:
        kept.append(at)
    return starts[kept]


def _may_show_moments(values: np.ndarray, counts: np.ndarray, starts: np.ndarray, least: int) -> bool:
    """Returns whether the mean and the variance would give away nothing that the bins hide.

    Each is an equation in the hidden counts. And if most hidden examples have one value, both rest on the few others.
    """
    widths = np.diff(np.append(starts, len(counts)))
    hidden = counts[np.repeat(widths > 1, widths)]
    if least <= 1 or not len(hidden):
        return True
    is_dominated = hidden.max() >= least and hidden.sum() - hidden.max() < least
    if is_dominated or len(hidden) - (widths > 1).sum() < _UNKNOWNS:
        return False
    # Values that repeat may be from a list that others know, such as doses. Their counts can then be solved for.
    bins = [(values[at : at + width], counts[at : at + width].sum()) for at, width in zip(starts, widths, strict=True)]
    return 2 * len(values) > counts.sum() or _log_fitting([each for each in bins if len(each[0]) > 1]) >= math.log(
        _FITTING
    )


def _log_fitting(bins: list[tuple[np.ndarray, int]]) -> float:
    """Estimates the log of the number of ways to deal each bin's count to its values that give the same moments."""
    ways = sum(math.lgamma(count + len(own)) - math.lgamma(count + 1) - math.lgamma(len(own)) for own, count in bins)
    every = np.concatenate([own for own, _ in bins])
    with np.errstate(all="ignore"):
        step = max(np.gcd.reduce(np.round(1e6 * np.diff(every).clip(max=1e12)).astype(np.int64)), 1) / 1e6
        spreads = [
            sum(count * np.var(((own - every.mean()) / step) ** power) for own, count in bins) for power in (1, 2)
        ]
        return ways - min(float(np.log1p(4 * np.sqrt(spreads)).sum()), 2 * math.log(2**53))


def _between(low: float, high: float) -> float:
    """Returns the roundest number that lies between two."""
    middle = low / 2 + high / 2
    return next((c for digits in range(17) if low < (c := float(f"{middle:.{digits}e}")) < high), middle)
