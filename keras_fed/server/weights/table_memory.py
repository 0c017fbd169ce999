"""Reads and writes rows of the global tables, which are the model's own variables, without copying a table.

On a CPU this goes through NumPy views of the variables' memory: TensorFlow's own gather takes twice as long, and its
scatter several times.
"""

import itertools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_fed import backends
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.core.rows import Piece
from keras_fed.plumbing import aligned, parallel, stored_array
from keras_fed.plumbing.stored_array import StoredArray

_BLOCK_BYTES = 2**19  # of rows that are moved at a time, so that they stay in the cache


class TableChange(NamedTuple):
    """The whole table moves by `shrink` times itself, and then some rows by the pieces."""

    pieces: list[Piece]
    shrink: float = 0.0


Change = np.ndarray | TableChange


class GlobalRows:
    """Serves rows while the weights stay as they are. A table that is written to before `close` is copied."""

    def __init__(self) -> None:
        self._tables: dict[int, tf.Tensor] = {}
        self._norms: dict[int, float] = {}
        self._lock = threading.Lock()
        self._closed = False

    def close(self) -> None:
        """From now on it holds nothing, and serves the tables as they are at each call."""
        self._closed = True
        self._tables.clear()
        self._norms.clear()

    def rows(self, variable: Any, rows: np.ndarray) -> np.ndarray:
        if (table := self._tables.get(id(variable))) is None:
            table = tf_internals.read(variable)
            if not self._closed:
                self._tables[id(variable)] = table
        if not _in_host_memory(table):
            return tf.gather(table, rows).numpy()
        values = tf_internals.view(table)
        return values.take(rows, 0, aligned.shareable((len(rows), *values.shape[1:]), values.dtype), mode="clip")

    def squared_norm(self, variable: Any) -> float:
        with self._lock:
            if self._closed or id(variable) not in self._norms:
                flat = backends.active().variables.read(variable).reshape(-1)
                pieces = (flat[start : start + 2**13] for start in range(0, len(flat), 2**13))
                self._norms[id(variable)] = sum(float(piece @ piece) for piece in pieces)
            return self._norms[id(variable)]


def move(variable: tf.Variable, shrink: float, pieces: Sequence[Piece]) -> None:
    """Multiplies the table by `1 + shrink`, then adds the pieces."""
    table = _own_memory(variable)
    if table is None:
        if shrink:
            variable.assign(variable * (1 + shrink))
        for piece in pieces:
            variable.scatter_add(tf.IndexedSlices(tf.cast(piece.scaled(), variable.dtype), piece.rows))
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
                put_rows(table, piece.rows[at], moved)

    blocks = (sum(len(piece.rows) for piece in pieces) + len(table) * bool(shrink)) // block
    threads = max(1, min(parallel.cores(), blocks // 4))
    cuts = [len(table) * i // threads for i in range(threads + 1)]
    for _ in parallel.in_parallel(move_range, list(itertools.pairwise(cuts)), threads):
        pass


def as_dense(variable: Any, pieces: Sequence[Piece], shrink: float) -> np.ndarray:
    """The change that `move` would make."""
    table = backends.active().variables.read(variable)
    change = table * shrink if shrink else np.zeros(table.shape, np.promote_types(table.dtype, np.float32))
    for piece in pieces:
        change[piece.rows] += piece.scaled()
    return change


def put_rows(table: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
    if len(rows):
        _whole_rows(table).put(rows, _whole_rows(values))


def read_rows(variable: Any, rows: np.ndarray) -> np.ndarray:
    return GlobalRows().rows(variable, rows)


def write_rows(variable: tf.Variable, rows: np.ndarray, values: np.ndarray) -> None:
    if (table := _own_memory(variable)) is not None:
        put_rows(table, rows, np.ascontiguousarray(values, table.dtype))
    else:
        variable.scatter_update(tf.IndexedSlices(tf.constant(values), tf.constant(rows)))
        tf_internals.read(variable)  # after a scatter, every other read would copy the table


def fill(variable: tf.Variable, value: np.ndarray | StoredArray) -> None:
    """Writes to the variable's first rows and columns, with no more than a block of `value` in memory at a time."""
    if isinstance(value, np.ndarray | np.generic) and value.shape == variable.shape:
        variable.assign(value)
        return
    for start, block in stored_array.blocks(value):
        rows = np.arange(start, start + len(block))
        if block.shape[1:] != variable.shape[1:]:
            wider = read_rows(variable, rows)
            wider[tuple(map(slice, block.shape))] = block
            block = wider
        write_rows(variable, rows, block)


def is_in_reach(variable: tf.Variable) -> bool:
    """Whether NumPy can write to the variable's memory."""
    return _own_memory(variable) is not None


def writable(variable: tf.Variable) -> np.ndarray:
    """The memory of a variable that `is_in_reach`."""
    memory = _own_memory(variable)
    assert memory is not None
    return memory


def _whole_rows(array: np.ndarray) -> np.ndarray:
    """A view with one element per row, which NumPy copies in one go."""
    flat = array.reshape(len(array), -1)
    return flat.view(f"V{flat[0].nbytes}")[:, 0]


def _in_host_memory(tensor: tf.Tensor) -> bool:
    return tf.DeviceSpec.from_string(tensor.device).device_type == "CPU"


def _own_memory(variable: tf.Variable) -> np.ndarray | None:
    """The variable's memory, which no tensor shares, as an array to write to. None if there is no such thing."""
    if not _in_host_memory(variable.handle) or variable.dtype not in (tf.float32, tf.float64):
        return None
    # A scatter, even of nothing, first gives the variable a copy of its own if someone still holds an earlier read.
    nothing = np.zeros((0, *variable.shape[1:]), variable.dtype.as_numpy_dtype)
    tf.raw_ops.ResourceScatterAdd(resource=variable.handle, indices=np.zeros(0, np.int64), updates=nothing)
    one = backends.active().variables.read(variable)
    other = tf_internals.view(tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype))
    return one if one.flags.writeable and one.ctypes.data == other.ctypes.data else None
