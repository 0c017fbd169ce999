"""Reads, changes and fills a global weight, without copying a whole embedding table."""

import itertools
import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.backends.common.device.sums import DeviceChange
from keras_fed.backends.variables_contract import Tensor
from keras_fed.core.rows import Piece, sum_of_pieces
from keras_fed.plumbing import parallel, row_copies, stored_array
from keras_fed.plumbing.stored_array import StoredArray

_BLOCK_BYTES = 2**19  # of the rows that are moved at a time, so that they stay in the cache


class GlobalRows:
    """Serves rows of the global tables to clients. Until `close`, it holds each table that it has read."""

    def __init__(self) -> None:
        self._tables: dict[int, Tensor] = {}
        self._norms: dict[int, float] = {}
        self._lock = threading.Lock()
        self._closed = False

    def close(self) -> None:
        """Lets go of the tables. Later calls see the tables as they are at the time of each call."""
        self._closed = True
        self._tables.clear()
        self._norms.clear()

    def rows(self, variable: Any, rows: np.ndarray) -> np.ndarray:
        variables = backends.active().variables
        if (table := self._tables.get(id(variable))) is None:
            table = variables.peek(variable)
            if not self._closed:
                self._tables[id(variable)] = table
        return variables.take(table, rows)

    def squared_norm(self, variable: Any) -> float:
        with self._lock:
            if self._closed or id(variable) not in self._norms:
                flat = current(variable).reshape(-1)
                pieces = (flat[start : start + 2**13] for start in range(0, len(flat), 2**13))
                self._norms[id(variable)] = sum(float(piece @ piece) for piece in pieces)
            return self._norms[id(variable)]


def current(variable: Any) -> np.ndarray:
    """Returns a variable's value with no copy on any backend. It is valid only until the next write."""
    variables = backends.active().variables
    return np.asarray(variables.view(variables.peek(variable))).astype(keras_internals.dtype_of(variable), copy=False)


def read_rows(variable: Any, rows: np.ndarray) -> np.ndarray:
    return GlobalRows().rows(variable, rows)


def first_entries(variable: Any, count: int) -> np.ndarray:
    """Returns the first `count` numbers of a variable of any shape."""
    if not (shape := tuple(variable.shape)):
        return current(variable).flatten()
    rows = min(shape[0], -(-count // max(1, math.prod(shape[1:]))))
    variables = backends.active().variables
    return variables.take(variables.peek(variable), np.arange(rows)).reshape(-1)[:count]


def holds_floats(variable: Any) -> bool:
    return "float" in keras_internals.dtype_of(variable).name  # NumPy's `kind` misses bfloat16


# Changes.


class TableChange(NamedTuple):
    """A change of an embedding table: all of it moves by `shrink` times itself, and then some rows by the pieces."""

    pieces: list[Piece]
    shrink: float = 0.0


WeightChange = np.ndarray | DeviceChange | TableChange


def is_by_rows(change: WeightChange) -> bool:
    """Returns whether the change leaves alone all rows but those that it lists."""
    return isinstance(change, TableChange) and not change.shrink


def rows_of(change: WeightChange) -> np.ndarray:
    """Returns the rows that a `TableChange` lists. A row may come more than once."""
    assert isinstance(change, TableChange)
    return np.concatenate([piece.rows for piece in change.pieces])


def as_dense(variable: Any, change: WeightChange) -> np.ndarray:
    """Returns the change as one array of the variable's shape."""
    if not isinstance(change, TableChange):
        return np.asarray(change)
    dtype = np.promote_types(keras_internals.dtype_of(variable), np.float32)
    dense = current(variable) * change.shrink if change.shrink else np.zeros(tuple(variable.shape), dtype)
    for piece in change.pieces:
        dense[piece.rows] += piece.scaled()
    return dense


def nonzero_rows(variable: Any, change: WeightChange) -> TableChange:
    """Returns the rows of a change that are not zero. They are the same whether the table travelled sparse or dense."""
    if isinstance(change, TableChange) and not change.shrink:
        rows, values, _ = sum_of_pieces(change.pieces)
    else:
        values = as_dense(variable, change)
        rows = np.arange(len(values))
    moved = values.any(axis=tuple(range(1, values.ndim)))
    return TableChange([Piece(rows[moved], values[moved])])


def add(variable: Any, change: WeightChange) -> None:
    """Adds a change to the variable, with no optimizer in between."""
    variables = backends.active().variables
    if isinstance(change, TableChange):
        move(variable, change.shrink, change.pieces)
    elif isinstance(change, DeviceChange):
        variables.add(variable, change.tensor)
    elif holds_floats(variable):
        variables.add(variable, change)
    else:  # such as a counter
        fill(variable, np.rint(variables.read(variable) + change))


def move(variable: Any, shrink: float, pieces: Sequence[Piece]) -> None:
    """Multiplies a table by `1 + shrink`, then adds the pieces. In host memory, each thread takes a range of rows."""
    variables = backends.active().variables
    table = variables.memory(variable)
    if table is None:
        if shrink:
            variables.write(variable, variables.peek(variable) * (1 + shrink))
        for piece in pieces:
            variables.add(variable, piece.scaled(), piece.rows)
        return
    block = max(1, _BLOCK_BYTES // table[0].nbytes)

    def move_range(bounds: tuple[int, int], _: int) -> None:
        if shrink:
            table[slice(*bounds)] *= 1 + shrink
        for piece in pieces:
            start, end = np.searchsorted(piece.rows, bounds)
            for at in (slice(first, min(first + block, end)) for first in range(start, end, block)):
                moved = table.take(piece.rows[at], axis=0)
                moved += piece.scaled(at)
                row_copies.put(table, piece.rows[at], moved)

    blocks = (sum(len(piece.rows) for piece in pieces) + len(table) * bool(shrink)) // block
    threads = max(1, min(parallel.cores(), blocks // 4))
    cuts = [len(table) * i // threads for i in range(threads + 1)]
    for _ in parallel.in_parallel(move_range, list(itertools.pairwise(cuts)), threads):
        pass


# Loading.


def fill(variable: Any, value: np.ndarray | StoredArray) -> None:
    """Copies `value` into the variable, or into its first rows and columns if the variable is larger.

    A value that is in a file is read a block at a time.
    """
    variables, shape = backends.active().variables, tuple(variable.shape)
    if isinstance(value, np.ndarray | np.generic) and value.shape == shape:
        variables.write(variable, np.array(value, keras_internals.dtype_of(variable)))
        return
    for start, block in stored_array.blocks(value):
        rows = np.arange(start, start + len(block))
        if block.shape[1:] != shape[1:]:
            block = put_in_corner(read_rows(variable, rows), block)
        variables.write_rows(variable, rows, block)


def grown(variable: Any, value: np.ndarray) -> np.ndarray:
    """Returns a copy of the variable's value, with `value` in its first rows and columns."""
    return put_in_corner(np.array(current(variable)), value)


def put_in_corner(larger: np.ndarray, value: np.ndarray) -> np.ndarray:
    """Writes `value` into the first rows and columns of `larger`, and returns that array."""
    larger[tuple(map(slice, value.shape))] = value
    return larger
