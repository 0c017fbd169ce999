"""What stays with a client from one round to the next."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_fed.core.update import Key, rekeyed


class AddedRows(NamedTuple):
    """Rows that were given to new ids after a client's table began. Each is `scale` times `vector`, or the model's."""

    start: int
    end: int
    scale: float = 1.0
    vector: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class LocalRows:
    """A client's own embedding table: the rows that it has read, and for all others the model's times `scale`.

    Attributes:
        spans: Where other rules hold for the rows that it has not read. They do not overlap.
    """

    rows: np.ndarray  # sorted
    values: np.ndarray
    scale: float = 1.0
    spans: tuple[AddedRows, ...] = ()

    def overlay(self, rows: np.ndarray, values: np.ndarray) -> None:
        """Turns the model's `values` of these rows into the client's."""
        inside = [(rows >= span.start) & (rows < span.end) for span in self.spans]
        spanned = [
            span.scale * (values[at] if span.vector is None else span.vector)
            for span, at in zip(self.spans, inside, strict=True)
        ]
        if self.scale != 1:
            values *= self.scale
        for at, value in zip(inside, spanned, strict=True):
            values[at] = value
        _, theirs, ours = np.intersect1d(rows, self.rows, assume_unique=True, return_indices=True)
        values[theirs] = self.values[ours]

    def updated(self, rows: np.ndarray, values: np.ndarray, shrink: float) -> LocalRows:
        """Returns the table with these rows set, and all others shrunk."""
        others = ~np.isin(self.rows, rows)
        every = np.concatenate([self.rows[others], rows])
        order = np.argsort(every, kind="stable")
        joined = np.concatenate([self.values[others] * (1 + shrink), values], dtype=values.dtype, casting="unsafe")
        spans = tuple(span._replace(scale=span.scale * (1 + shrink)) for span in self.spans)
        return LocalRows(every[order], joined[order], self.scale * (1 + shrink), spans)

    def with_span(self, new: AddedRows) -> LocalRows:
        """Returns the table with this span in place of what held there. Neighbours that agree become one span."""
        before = [span._replace(end=min(span.end, new.start)) for span in self.spans if span.start < new.start]
        after = [span._replace(start=max(span.start, new.end)) for span in self.spans if span.end > new.end]
        if before and (last := before[-1]).vector is new.vector and (last.end, last.scale) == (new.start, new.scale):
            new = new._replace(start=before.pop().start)
        is_plain = new.vector is None and new.scale == self.scale
        return dataclasses.replace(self, spans=(*before, *[new] * (not is_plain), *after))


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
    """Returns a local weight as rows. It can be sparse in one plan and dense in another, such as evaluation's."""
    if weight is None:
        return LocalRows(np.zeros(0, np.int64), like[:0].copy())
    return weight if isinstance(weight, LocalRows) else LocalRows(np.arange(len(weight)), weight)


def trained_rows(weight: np.ndarray | LocalRows, initial: np.ndarray) -> np.ndarray:
    """Returns the rows of a local table that a client's examples have moved. Padding and weight decay do not count."""
    if isinstance(weight, LocalRows):
        rows, values, untrained = weight.rows, weight.values, initial[weight.rows]
        LocalRows(rows[:0], values[:0], weight.scale, weight.spans).overlay(rows, untrained)
    else:
        rows, values, known = np.arange(len(weight)), weight, initial != 0
        untrained = initial * (np.median(weight[known] / initial[known]) if known.any() else 1)
    return rows[~np.isclose(values, untrained, 1e-4, 0).all(axis=tuple(range(1, values.ndim)))]


def as_whole(weight: np.ndarray | LocalRows | None, initial: Any) -> np.ndarray:
    if not isinstance(weight, LocalRows):
        return initial if weight is None else weight
    whole = np.array(initial)
    weight.overlay(np.arange(len(whole)), whole)
    return whole
