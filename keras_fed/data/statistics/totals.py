"""Pools the summaries of clients' columns, and makes the table that `kf.describe` returns."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_fed.data import names
from keras_fed.data.statistics import summary
from keras_fed.data.statistics.flat_columns import Columns
from keras_fed.data.statistics.summary import ColumnSummary

QUARTILES = {"25%": 0.25, "50%": 0.5, "75%": 0.75}
FIGURES = ["count", "missing", "mean", "std", *QUARTILES, "categories", "suppressed", "note"]
# What is counted of a column. `below` and `above` are the examples in open bins, and the rest count clients.
TALLIES = "size", "missing", "below", "above", "few_gaps", "few_values", "no_moments", "no_categories", *summary.KINDS


@dataclasses.dataclass(frozen=True)
class ClientSummary:
    """All that one client shows."""

    examples: int
    columns: Mapping[str, ColumnSummary]

    @classmethod
    def of(cls, columns: Columns, floor: int, asked: int) -> ClientSummary | None:
        """Summarizes a client's columns. Returns None if it has too few examples to show anything."""
        count = len(next(iter(columns.values()), ()))
        if count < max(floor, asked):
            return None
        return cls(count, {name: summary.of(column, floor, asked) for name, column in columns.items()})

    def totals(self, wanted: Sequence[str]) -> list[ColumnTotal]:
        """Returns the total of each wanted column. One that the client does not have is all gaps, as in `pd.concat`."""
        folded = dict(zip(names.keys_of(tuple(self.columns)), self.columns.values(), strict=True))
        absent = ColumnSummary("other", 0, self.examples)
        keys = names.keys_of(tuple(wanted))
        return [ColumnTotal.of(self.columns.get(n) or folded.get(k, absent)) for n, k in zip(wanted, keys, strict=True)]


def all_columns(each: Iterable[Iterable[str]]) -> list[str]:
    """Returns the columns of all clients. Names that differ only in case or spacing count as one, as for a model."""
    found: dict[str, str] = {}
    for own in dict.fromkeys(map(tuple, each)):
        for key, name in zip(names.keys_of(own), own, strict=True):
            if name not in found.values():
                found.setdefault(key, name)
    return list(found.values())


@dataclasses.dataclass(frozen=True)
class ColumnTotal:
    """One column of one or more clients.

    Attributes:
        tallies: By the names in `TALLIES`.
        bins: A row for each bin, with its edges and its count. Open bins have an estimate for their outer edge.
    """

    tallies: collections.Counter[str]
    mean: float
    squares: float
    bins: np.ndarray
    categories: collections.Counter[Any]

    @classmethod
    def of(cls, own: ColumnSummary) -> ColumnTotal:
        tallies = collections.Counter(size=own.size, missing=own.missing or 0)
        tallies["few_gaps" if own.size else "few_values"] = own.missing is None
        if own.size:
            tallies.update({own.kind: 1, "no_moments": own.mean is None, "no_categories": own.categories is None})
        mean, squares = own.mean or 0.0, own.squares or 0.0
        spread = math.sqrt(squares / max(own.size, 1))
        bins = []
        for low, high, count in own.bins:
            tallies.update(below=count * (low is None), above=count * (high is None))
            if low is not None or high is not None:
                bins.append([high - spread if low is None else low, low + spread if high is None else high, count])
            elif own.mean is not None:
                bins.append([mean - 3**0.5 * spread, mean + 3**0.5 * spread, count])
        categories = collections.Counter(dict(own.categories or ()))
        return cls(tallies, mean, squares, np.array(bins, np.float64).reshape(-1, 3), categories)

    @classmethod
    def pooled(cls, parts: Sequence[ColumnTotal]) -> ColumnTotal:
        tallies, categories = collections.Counter[str](), collections.Counter[Any]()
        for part in parts:
            tallies.update(part.tallies)
            categories.update(part.categories)
        sizes, means = np.array([[part.tallies["size"], part.mean] for part in parts]).T
        mean = float(sizes @ means / max(sizes.sum(), 1))
        squares = sum(part.squares for part in parts) + float(sizes @ np.square(means - mean))
        return cls(tallies, mean, squares, np.concatenate([part.bins for part in parts]), categories)

    def quantile(self, fraction: float) -> float:
        """Returns a quantile as pandas defines it, or NaN if the open bins leave it without a bound."""
        size, known = self.tallies["size"], self.bins[:, 2].sum()
        position = (size - 1) * fraction
        if not known or position < self.tallies["below"] or position > size - 1 - self.tallies["above"]:
            return math.nan
        lower, upper = (
            self.value_above((rank + 0.5) * known / size) for rank in (math.floor(position), math.ceil(position))
        )
        return lower + (upper - lower) * (position % 1)

    def value_above(self, count: float) -> float:
        """Returns the value that lies above so many examples, if those of each bin are spread evenly."""
        low, high, counts = self.bins.T
        edges, is_point = np.unique(self.bins[:, :2]), low == high

        def up_to(value: float) -> float:
            return counts @ np.where(is_point, value >= low, np.clip((value - low) / (high - low + is_point), 0, 1))

        at = min(bisect.bisect_left(edges, count, key=up_to), len(edges) - 1)
        just_below = up_to(edges[at]) - counts[is_point & (low == edges[at])].sum()
        if not at or count >= just_below:
            return float(edges[at])
        return float(np.interp(count, [up_to(edges[at - 1]), just_below], edges[at - 1 : at + 1]))

    def row(self, left_out: int = 0) -> dict[str, Any]:
        """Returns the column's `FIGURES`. Those that cannot be had for all of its clients are absent."""
        tallies, notes = self.tallies, [f"{_clients(left_out)} left out"] * bool(left_out)
        size, row = tallies["size"], dict[str, Any]()
        if tallies["few_gaps"]:
            notes.append(f"a few gaps at {_clients(tallies['few_gaps'])} are filled in")
        if tallies["few_values"]:
            notes.append(f"too few values at {_clients(tallies['few_values'])}")
        if not tallies["few_gaps"] + tallies["few_values"]:
            row |= {"count": size, "missing": tallies["missing"]}
        if len(kinds := [kind for kind in summary.KINDS if tallies[kind]]) > 1:
            notes.append(f"it is {' and '.join(f'{kind} at {_clients(tallies[kind])}' for kind in kinds)}")
        elif kinds == ["number"]:
            row |= {name: self.quantile(fraction) for name, fraction in QUARTILES.items()}
            if tallies["no_moments"]:
                notes.append(f"rare values at {_clients(tallies['no_moments'])}")
            else:
                row |= {"mean": self.mean, "std": math.sqrt(self.squares / (size - 1)) if size > 1 else math.nan}
        if len(kinds) == 1 and not tallies["no_categories"]:
            ordered = sorted(self.categories.items(), key=lambda pair: (-pair[1] * (kinds == ["text"]), pair[0]))
            row |= {"categories": {_plain(value): count for value, count in ordered}}
            row |= {"suppressed": size - self.categories.total()}
        return row | {"note": "; ".join(notes)}


def frame(rows: Mapping[Any, Mapping[str, Any]], by_client: bool) -> Any:
    """Returns the rows as a DataFrame. With `by_client`, their keys are pairs of a client and a column."""
    import pandas as pd

    table = pd.DataFrame([{"categories": None, **row} for row in rows.values()]).reindex(columns=FIGURES)
    table = table.astype(dict.fromkeys([name for name in FIGURES if name not in ("categories", "note")], float))
    if by_client:
        return table.set_axis(pd.MultiIndex.from_tuples(list(rows), names=["client", "column"]))
    return table.set_axis(pd.Index(list(rows), name="column"))


def _plain(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _clients(count: int) -> str:
    return f"{count:,} client{'s' * (count > 1)}"
