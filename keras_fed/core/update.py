"""What a client changed: an `Update` for one client, and an `UpdateBatch` for several at once."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from keras_fed.core.rows import Rows, as_matrix, times
from keras_fed.errors import ArgumentTypeError

# A weight's position in `model.weights`; a name with such a position, for what goes with that weight; or a name alone.
Key = int | tuple[str, int] | str
Change = np.ndarray | Rows

SHRINK = "shrink"
_ROUNDING = 1e-5  # more than the relative error of a table's squared norm, which is summed in float32


def position_of(key: Key) -> int | None:
    """Returns the position of the weight that a key belongs to, or None if it belongs to none."""
    return key[1] if isinstance(key, tuple) else key if isinstance(key, int) else None


def rekeyed(values: Mapping[Key, Any], positions: Mapping[int, int | None]) -> dict[Key, Any]:
    """Returns the values under their weights' new positions. Those whose new position is None are dropped."""
    result: dict[Key, Any] = {}
    for key, value in values.items():
        old = position_of(key)
        if old is None or old not in positions:
            result[key] = value
        elif (new := positions[old]) is not None:
            result[(key[0], new) if isinstance(key, tuple) else new] = value
    return result


class GlobalTables(Protocol):
    """Reads the global embedding tables, as they were when the round began."""

    def rows(self, position: int, rows: np.ndarray) -> np.ndarray: ...

    def squared_norm(self, position: int) -> float: ...


def above_rounding(squares: np.ndarray, of_shrinkage: np.ndarray) -> np.ndarray:
    """Returns the squared norms of a table's changes, but at least the rounding error of their shrinkage's.

    Otherwise a huge shrinkage that an update's rows almost cancel could pass for a small update.
    """
    return np.maximum(squares, _ROUNDING * of_shrinkage)


class Update(dict[Key, Change]):
    """The change of each weight, by its position in `model.weights`: an array, or `Rows` for an embedding table.

    Where L2 or weight decay reaches table `i`, the key `("shrink", i)` holds one more number: the fraction of itself by
    which every row changed, read or not. The table's `Rows` are the rest of its change.

    Updates can be added and subtracted, and multiplied or divided by a number.
    """

    __array_ufunc__ = None

    def __init__(self, changes: Mapping[Key, Change] | Iterable[Any] = (), tables: GlobalTables | None = None) -> None:
        super().__init__(changes)
        self.tables = tables

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> Update:
        """Returns a copy with `function` applied to each weight's change, which for a table is `Rows.values`."""
        mapped: dict[Key, Change] = {
            key: with_values(self[key], function(values_of(self[key]))) for key in self if isinstance(key, int)
        }
        return Update({**self, **mapped}, self.tables)

    def norm(self) -> float:
        """Returns the L2 norm of all changes together, including the shrinkage of rows that were not read."""
        return float(UpdateBatch.of({None: self}, [1]).norms(self.tables)[0])

    def __add__(self, other: Any) -> Update:
        if not isinstance(other, Mapping):
            return self if other == 0 else NotImplemented  # `sum` starts from 0
        shared = {key: self[key] + other[key] for key in self if key in other}
        return Update({**self, **other, **shared}, self.tables or getattr(other, "tables", None))

    __radd__ = __add__

    def __sub__(self, other: Mapping[Key, Change]) -> Update:
        return self + -Update(other, getattr(other, "tables", None))

    def __mul__(self, factor: float) -> Update:
        number = _number(factor)
        return Update({key: change * number for key, change in self.items()}, self.tables)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> Update:
        return self * (1 / _number(divisor))

    def __neg__(self) -> Update:
        return self * -1

    def __reduce__(self) -> tuple[Any, ...]:
        return Update, (dict(self),)


def _number(factor: Any) -> float:
    try:
        return float(factor)
    except TypeError:
        raise ArgumentTypeError(
            f"An update can be multiplied or divided only by a number, not by this {type(factor).__name__}. Use "
            "update.map(np.square) for its squares, and kf.updates.inner_products for inner products."
        ) from None


def attach_tables(state: Any, tables: GlobalTables) -> None:
    """Gives each `Update` inside `state` its `tables` again, which it loses when it is stored or copied."""
    if isinstance(state, Update):
        state.tables = tables
    elif isinstance(state, dict | list | tuple):
        for item in state.values() if isinstance(state, dict) else state:
            attach_tables(item, tables)


def values_of(change: Change) -> np.ndarray:
    """Returns the numbers of a change, without the row numbers if it is `Rows`."""
    return change.values if isinstance(change, Rows) else np.asarray(change)


def with_values(change: Change, values: np.ndarray) -> Change:
    """Returns a change of the same kind and rows, with other numbers."""
    return Rows(change.rows, values) if isinstance(change, Rows) else values


@dataclasses.dataclass(frozen=True)
class RowBatch:
    """The `Rows` of several clients for one embedding table, one client after the other."""

    rows: np.ndarray
    values: np.ndarray
    starts: np.ndarray  # where each client's rows start, and the end
    real: np.ndarray | None = None  # False for a row that only padding read

    def per_row(self, per_client: np.ndarray) -> np.ndarray:
        """Returns each client's value once for each of its rows."""
        return np.repeat(per_client, np.diff(self.starts))

    def per_client(self, per_row: np.ndarray) -> np.ndarray:
        """Returns the sum over each client's rows."""
        count = len(self.starts) - 1
        return np.bincount(self.per_row(np.arange(count)), per_row, count)

    def span(self, number: int) -> slice:
        """Returns where the rows of the client at this position lie."""
        return slice(self.starts[number], self.starts[number + 1])

    def select(self, keep: np.ndarray) -> RowBatch:
        """Returns the rows of the clients for which `keep` is True."""
        rows = self.per_row(keep)
        starts = np.cumsum([0, *np.diff(self.starts)[keep]])
        return RowBatch(self.rows[rows], self.values[rows], starts, None if self.real is None else self.real[rows])


@dataclasses.dataclass(frozen=True)
class UpdateBatch:
    """The updates of several clients, in a few large arrays.

    Attributes:
        clients: Their ids.
        examples: Each one's number of examples.
        changes: By the keys of an `Update`: an array with one entry per client, or for a table a `RowBatch`.
    """

    clients: Sequence[Any]
    examples: np.ndarray
    changes: Mapping[Key, np.ndarray | RowBatch]

    @classmethod
    def of(cls, updates: Mapping[Any, Update], examples: Sequence[int] | np.ndarray) -> UpdateBatch:
        changes: dict[Key, np.ndarray | RowBatch] = {}
        for key in next(iter(updates.values()), {}):
            each: list[Any] = [update[key] for update in updates.values()]
            if isinstance(each[0], Rows):
                rows, values = np.concatenate([r.rows for r in each]), np.concatenate([r.values for r in each])
                changes[key] = RowBatch(rows, values, np.cumsum([0, *(len(r.rows) for r in each)]))
            else:
                changes[key] = np.stack(each) if len(each) > 1 else np.asarray(each[0])[None]
        return cls(list(updates), np.asarray(examples), changes)

    def weights(self, weighting: str) -> np.ndarray:
        """Returns each client's weight: its number of examples for `"examples"`, and 1 for `"uniform"`."""
        return self.examples.astype(np.float64) if weighting == "examples" else np.ones(len(self.clients))

    def split(self, tables: GlobalTables | None = None) -> dict[Any, Update]:
        """Returns each client's own update, by its id."""
        updates = {client: Update((), tables) for client in self.clients}
        for key, change in self.changes.items():
            for number, update in enumerate(updates.values()):
                if isinstance(change, RowBatch):
                    update[key] = Rows(change.rows[change.span(number)], change.values[change.span(number)])
                else:
                    update[key] = change[number, ...]
        return updates

    def select(self, keep: np.ndarray) -> UpdateBatch:
        """Returns the updates of the clients for which `keep` is True."""
        changes = {k: c.select(keep) if isinstance(c, RowBatch) else c[keep] for k, c in self.changes.items()}
        return UpdateBatch(list(itertools.compress(self.clients, keep)), self.examples[keep], changes)

    def norms(self, tables: GlobalTables | None, positions: Collection[int] | None = None) -> np.ndarray:
        """Returns each client's `Update.norm`, or the norm of only the weights at these positions."""
        squares = np.zeros(len(self.clients))
        for key, change in self.changes.items():
            if not isinstance(key, int) or (positions is not None and key not in positions):
                continue
            if not isinstance(change, RowBatch):
                squares += _dots(change, change)
                continue
            of_table = change.per_client(_dots(change.values, change.values))
            if isinstance(shrink := self.changes.get((SHRINK, key)), np.ndarray):
                assert tables is not None  # |s W + d|^2 = s^2 |W|^2 + 2 s W.d + |d|^2
                overlap = change.per_client(_dots(tables.rows(key, change.rows), change.values))
                of_shrinkage = shrink[:, 0] ** 2 * tables.squared_norm(key)
                of_table = above_rounding(of_table + of_shrinkage + 2 * shrink[:, 0] * overlap, of_shrinkage)
            squares += of_table
        return np.sqrt(squares)

    def scaled(self, factors: np.ndarray, positions: Collection[int] | None = None) -> UpdateBatch:
        """Returns a copy with each client's changes, or only those at these positions, times that client's factor."""
        changes = dict(self.changes)
        for key, change in self.changes.items():
            if positions is not None and position_of(key) not in positions:
                continue
            if isinstance(change, RowBatch):
                changes[key] = dataclasses.replace(change, values=times(change.values, change.per_row(factors)))
            else:
                changes[key] = times(change, factors)
        return dataclasses.replace(self, changes=changes)

    @property
    def nbytes(self) -> int:
        return sum((c.values if isinstance(c, RowBatch) else c).nbytes for c in self.changes.values())


def _dots(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", as_matrix(one), as_matrix(other), dtype=np.float64)
