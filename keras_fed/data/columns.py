"""Columns: one input, label or sample weight of one client, as dense, padded, sparse or ragged NumPy arrays."""

from __future__ import annotations

import dataclasses
import datetime
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_fed.data import jax_torch_values, tf_values
from keras_fed.data.jax_torch_values import is_instance as is_instance

STRING = np.dtype(object)
_INDEX = np.dtype(np.int64)


class ColumnSpec(NamedTuple):
    """The layout, dtype and shape of one example of a column.

    A `shared` column, such as sampled negatives, belongs to a whole batch and has a length of its own. If it is dense,
    its `shape` starts with a None for that length, so that nothing mistakes it for the axis of the examples.
    """

    kind: str  # "dense", "sparse" or "ragged"
    dtype: np.dtype
    shape: tuple[int | None, ...]
    ragged_rank: int = 0
    shared: bool = False
    never_empty: bool = False  # of a ragged column: an empty list reaches the model as one step of padding

    def __str__(self) -> str:
        dtype = "string" if self.dtype == STRING else self.dtype.name
        kind = "shared " * self.shared + ("" if self.kind == "dense" else self.kind + " ")
        return f"{kind}{dtype} of shape {(None, *self.of_rows().shape)}"

    def as_shared(self) -> ColumnSpec:
        if self.shared:
            return self
        return self._replace(shared=True, shape=(None, *self.shape) if self.kind == "dense" else self.shape)

    def of_rows(self) -> ColumnSpec:
        """Returns the spec of one entry along the column's first axis. Unless it is shared, that is an example."""
        if not self.shared:
            return self
        return self._replace(shared=False, shape=self.shape[1:] if self.kind == "dense" else self.shape)

    def arrays(self) -> list[tuple[np.dtype, tuple[int | None, ...]]]:
        """Returns the type and shape of each dense array that makes up one batch of the column.

        A sparse column has its indices, values and dense shape. Any other has the row lengths of each ragged dimension,
        and then its values.
        """
        if self.kind == "sparse":
            rank = 1 + len(self.shape)
            return [(_INDEX, (None, rank)), (self.dtype, (None,)), (_INDEX, (rank,))]
        return [*[(_INDEX, (None,))] * self.ragged_rank, (self.dtype, (None, *self.shape[self.ragged_rank :]))]


class PackedTensor(NamedTuple):
    """One dense array from each of several batches: all their values end to end, and the shape of each."""

    values: np.ndarray
    shapes: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, *dimensions: Any) -> PackedTensor:
        """Packs values, given the size of each dimension: an array with one per batch, or after the first a number."""
        shapes = np.empty((len(dimensions[0]), len(dimensions)), np.int64)
        for axis, size in enumerate(dimensions):
            shapes[:, axis] = size
        return cls(values.reshape(-1), shapes)

    @classmethod
    def join(cls, parts: list[PackedTensor]) -> PackedTensor:
        if len(parts) == 1:
            return parts[0]
        return cls(np.concatenate([p.values for p in parts]), np.concatenate([p.shapes for p in parts]))

    def starts(self) -> np.ndarray:
        """Returns where each batch's values start, followed by where the last one ends."""
        return starts_of(self.shapes.prod(axis=1))

    def of_batches(self, first: int, end: int) -> PackedTensor:
        starts = self.starts()
        return PackedTensor(self.values[starts[first] : starts[end]], self.shapes[first:end])


@dataclasses.dataclass(slots=True)
class Dense:
    """A column that is one array, with an entry per example."""

    values: np.ndarray

    def __len__(self) -> int:
        return len(self.values)

    def spec(self) -> ColumnSpec:
        return ColumnSpec("dense", self.values.dtype, self.values.shape[1:])

    def take(self, indices: np.ndarray) -> Dense:
        return Dense(self.values.take(indices, axis=0))

    def pack(self, sizes: np.ndarray) -> list[PackedTensor]:
        """Cuts the examples, in order, into batches of these sizes."""
        return [PackedTensor.of(self.values, sizes, *self.values.shape[1:])]


@dataclasses.dataclass(slots=True)
class _Uneven:
    """The base of columns whose examples differ in size. Example `i` has `values[starts[i]:starts[i + 1]]`."""

    values: np.ndarray
    starts: np.ndarray

    def __len__(self) -> int:
        return len(self.starts) - 1

    def lengths(self) -> np.ndarray:
        return self.starts[1:] - self.starts[:-1]


@dataclasses.dataclass(slots=True)
class Sequences(_Uneven):
    """A column of sequences that are padded to `length`, or if that is None to the longest of each batch."""

    length: int | None = None
    pad_value: Any = 0
    pad_left: bool = False

    def spec(self) -> ColumnSpec:
        return ColumnSpec("dense", self.values.dtype, (self.length, *self.values.shape[1:]))

    def take(self, indices: np.ndarray) -> Sequences:
        positions, starts = _spans(self.starts, indices)
        return dataclasses.replace(self, values=self.values[positions], starts=starts)

    def pack(self, sizes: np.ndarray) -> list[PackedTensor]:
        lengths = self.lengths()
        if self.length is None:  # a batch of empty sequences gets one step, since recurrent layers need one
            widths = np.maximum(np.maximum.reduceat(lengths, starts_of(sizes)[:-1]), 1)
        else:
            widths = np.full(len(sizes), self.length)
        cells = starts_of(np.repeat(widths, sizes))
        fill = "" if self.values.dtype == STRING and not isinstance(self.pad_value, str | bytes) else self.pad_value
        padded = np.full((cells[-1], *self.values.shape[1:]), fill, self.values.dtype)
        first = cells[1:] - lengths if self.pad_left else cells[:-1]
        padded[np.arange(len(self.values)) + np.repeat(first - self.starts[:-1], lengths)] = self.values
        return [PackedTensor.of(padded, sizes, widths, *self.values.shape[1:])]


@dataclasses.dataclass(slots=True)
class Sparse(_Uneven):
    """A column of sparse examples, all of one shape."""

    coordinates: np.ndarray  # of each value, within its example
    shape: tuple[int, ...]

    @classmethod
    def from_indices(cls, indices: np.ndarray, values: np.ndarray, shape: Any) -> Sparse:
        if ((indices < 0) | (indices >= np.asarray(shape))).any():
            raise ValueError(f"has an index outside its dense shape {tuple(map(int, shape))}")
        order = np.lexsort(indices.T[::-1])
        starts = starts_of(np.bincount(indices[:, 0], minlength=shape[0]))
        return cls(values[order], starts, indices[order, 1:], tuple(map(int, shape[1:])))

    def spec(self) -> ColumnSpec:
        return ColumnSpec("sparse", self.values.dtype, self.shape)

    def take(self, indices: np.ndarray) -> Sparse:
        positions, starts = _spans(self.starts, indices)
        return Sparse(self.values[positions], starts, self.coordinates[positions], self.shape)

    def pack(self, sizes: np.ndarray) -> list[PackedTensor]:
        first = starts_of(sizes)
        counts = np.diff(self.starts[first])
        rank = 1 + len(self.shape)
        indices = np.empty((len(self.values), rank), np.int64)
        indices[:, 0] = np.repeat(np.arange(len(self)) - np.repeat(first[:-1], sizes), self.lengths())
        indices[:, 1:] = self.coordinates
        dense_shapes = PackedTensor.of(indices, sizes, *self.shape).shapes
        return [
            PackedTensor.of(indices, counts, rank),
            PackedTensor.of(self.values, counts),
            PackedTensor.of(dense_shapes, np.full(len(sizes), rank)),
        ]

    def to_dense(self) -> Dense:
        dense = np.zeros((len(self), *self.shape), self.values.dtype)
        dense[(np.repeat(np.arange(len(self)), self.lengths()), *self.coordinates.T)] = self.values
        return Dense(dense)


@dataclasses.dataclass(slots=True)
class Ragged(_Uneven):
    """A column of sequences that reach the model as a `RaggedTensor`, without padding."""

    inner_starts: tuple[np.ndarray, ...] = ()  # further ragged dimensions, between `starts` and `values`

    def spec(self) -> ColumnSpec:
        rank = 1 + len(self.inner_starts)
        return ColumnSpec("ragged", self.values.dtype, (None,) * rank + self.values.shape[1:], rank)

    def take(self, indices: np.ndarray) -> Ragged:
        levels = []
        for level in (self.starts, *self.inner_starts):
            indices, starts = _spans(level, indices)
            levels.append(starts)
        return Ragged(self.values[indices], levels[0], tuple(levels[1:]))

    def pack(self, sizes: np.ndarray) -> list[PackedTensor]:
        parts = []
        for level in (self.starts, *self.inner_starts):
            parts.append(PackedTensor.of(np.diff(level), sizes))
            sizes = np.diff(level[starts_of(sizes)])
        return [*parts, PackedTensor.of(self.values, sizes, *self.values.shape[1:])]


Column = Dense | Sequences | Sparse | Ragged


class NamedArray(np.ndarray):
    """An array of labels that knows which columns of a DataFrame or file they came from.

    Selecting rows, copying and casting keep the names. Arithmetic drops them.
    """

    names: tuple[Any, ...] = ()
    plain: np.ndarray  # the same values, if it has names

    @classmethod
    def of(cls, array: np.ndarray, names: Sequence[Any]) -> np.ndarray:
        """Returns a named view of the array, or the array itself if it does not have one column for each name."""
        if not names or not array.ndim or (array.shape[1:] or (1,)) != (len(names),):
            return array
        named = array.view(cls)
        named.names, named.plain = tuple(names), array
        return named

    def by_name(self) -> dict[Any, np.ndarray]:
        array = np.asarray(self)
        return dict(zip(self.names, array.T if array.ndim > 1 else [array], strict=True))

    def __getitem__(self, key: Any) -> Any:
        part = np.asarray(self)[key]
        if not isinstance(part, np.ndarray):
            return part
        whole_rows = len(self.names) == 1 or (not isinstance(key, tuple) and part.ndim == self.ndim)
        return NamedArray.of(part, self.names) if whole_rows else part

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        return NamedArray.of(np.asarray(self).astype(*args, **kwargs), self.names)

    def copy(self, *args: Any, **kwargs: Any) -> Any:
        return NamedArray.of(np.asarray(self).copy(*args, **kwargs), self.names)

    def reshape(self, *args: Any, **kwargs: Any) -> Any:
        return NamedArray.of(np.asarray(self).reshape(*args, **kwargs), self.names)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """Makes the results of arithmetic plain arrays and numbers."""
        return np.asarray(array)[()]

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return NamedArray.of, (np.asarray(self), self.names)


def starts_of(lengths: Any) -> np.ndarray:
    """Returns `[0, a, a + b, ...]` for the lengths `a, b, ...`: where each span starts, and where the last ends."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=starts[1:], dtype=np.int64)
    return starts


def _spans(starts: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the positions that the chosen spans cover, and where each starts once they are put end to end."""
    lengths = starts[chosen + 1] - starts[chosen]
    new = starts_of(lengths)
    return np.arange(new[-1]) + np.repeat(starts[chosen] - new[:-1], lengths), new


def is_scipy_sparse(value: Any) -> bool:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(value)


def to_column(value: Any) -> Column:
    """Converts any array of examples to a column, or raises a ValueError whose text follows the column's name."""
    if is_scipy_sparse(value):
        matrix = value.tocsr()
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        return Sparse(_elements(matrix.data), matrix.indptr.astype(np.int64), matrix.indices[:, None], matrix.shape[1:])
    if tf_values.is_sparse(value):
        return Sparse.from_indices(value.indices.numpy(), _elements(value.values.numpy()), value.dense_shape.numpy())
    if tf_values.is_ragged(value):
        starts, *inner = (splits.numpy().astype(np.int64) for splits in value.nested_row_splits)
        return Ragged(_elements(value.flat_values.numpy()), starts, tuple(inner))
    if jax_torch_values.is_sparse(value):
        return Sparse.from_indices(*jax_torch_values.sparse_arrays(value))
    if not isinstance(value, list):
        value = np.asarray(jax_torch_values.to_numpy(value))
        if value.ndim == 0:
            raise ValueError(f"must have one entry per example, but is the single value {value.item()!r}")
        if value.dtype != STRING or value.ndim > 1:
            return Dense(_elements(value))
    if len(value) and jax_torch_values.is_dense(value[0]):
        value = [np.asarray(jax_torch_values.to_numpy(item))[()] for item in value]
    if len(value) and np.ndim(value[0]):
        return _sequences([np.asarray(item) for item in value])
    return Dense(_elements(np.asarray(value, object) if len(value) else np.zeros(0)))


def _sequences(items: list[np.ndarray]) -> Sequences:
    try:
        lengths = [len(item) for item in items]
        values = np.concatenate([item for item in items if len(item)] or items)  # [] would make whole numbers floats
    except (TypeError, ValueError):
        shapes = list(dict.fromkeys(item.shape for item in items))[:4]
        raise ValueError(f"has examples of shapes {shapes}, but only their first dimension may differ") from None
    return Sequences(_elements(values), starts_of(lengths))


def _elements(array: np.ndarray) -> np.ndarray:
    """Returns the array with a numeric dtype or `STRING`, or raises a ValueError if its values fit neither."""
    kind = array.dtype.kind
    if kind in "US":
        return array.astype(STRING)
    if kind in "mM":
        raise ValueError(f"holds dates or times ({array.dtype}); convert them to numbers")
    if kind != "O":
        return array
    items = array.reshape(-1).tolist()
    text = [isinstance(item, str | bytes) for item in items]
    if all(text):
        return array
    if not any(text) and (numbers := np.array(items)).dtype != STRING and numbers.size == array.size:
        return numbers.reshape(array.shape)
    if isinstance(items[0], datetime.date | datetime.time | datetime.timedelta):
        raise ValueError("holds dates or times; convert them to numbers")
    odd = items[text.index(False)] if any(text) else next(i for i in items if not isinstance(i, int | float))
    raise ValueError(f"must hold only numbers or only text, but holds {odd!r}; fill in or drop missing values")


def floatx() -> np.dtype:
    """Returns Keras's default type for floats. Without Keras there is no model, and any float type would do."""
    backend: Any = getattr(sys.modules.get("keras"), "backend", None)
    return np.dtype(backend.floatx() if hasattr(backend, "floatx") else "float32")


def cast(column: Column, dtype: np.dtype) -> Column:
    """Casts a column. If more than rounding would change a value, raises a ValueError whose text follows its name."""
    values = column.values
    if values.dtype == dtype:
        return column
    if values.size and (values.dtype == STRING) != (dtype == STRING):
        found, wanted = ("text", "numbers") if values.dtype == STRING else ("numbers", "strings")
        raise ValueError(
            f"holds {found}, such as {values.reshape(-1)[:1].tolist()[0]!r}, but the model takes {wanted} "
            f"({'string' if dtype == STRING else dtype.name}) there. Convert the data, or change the input's dtype"
            + (". Read codes as text from the start, as with `dtypes={name: str}`, to keep leading zeros")
            * (dtype == STRING)
        )
    with np.errstate(invalid="ignore", over="ignore"):
        converted = values.astype(dtype)
    if dtype.kind in "iub" and not np.can_cast(values.dtype, dtype) and (changed := converted != values).any():
        raise ValueError(
            f"holds {values[changed][0].item()!r}, which the model's dtype {dtype.name} cannot hold. "
            "Correct the data, or change the input's dtype"
        )
    return dataclasses.replace(column, values=converted)
