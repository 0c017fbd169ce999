"""Converts a client's arrays to named columns, in the dtype, layout and shape that the model takes."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from keras_fed.data import columns, names
from keras_fed.data.columns import Column, ColumnSpec, Dense, NamedArray, Ragged, Sequences, Sparse
from keras_fed.data.examples import NamedColumns
from keras_fed.data.matching import matrices
from keras_fed.data.matching.matrices import Matrix
from keras_fed.data.names import Names
from keras_fed.errors import DataError


class ColumnCollector:
    """Collects one client's columns under their names."""

    def __init__(self, client: Any, fixed: Names, keep_floats: bool) -> None:
        self.client, self._fixed, self._keep_floats = client, fixed, keep_floats
        self.columns: dict[str, Column] = {}
        self.matrices: dict[str, Matrix] = {}
        self._orders: dict[tuple[Any, ...], tuple[str, ...]] = {}  # what each list of columns has been reordered to

    def add(self, value: Any, name: str, declared: ColumnSpec | None = None, place: str | None = None) -> str:
        """Converts an array to a column that fits `declared`, stores it, and returns the name that it got."""
        while name in self.columns:
            name += "'"
        try:
            if type(value) is np.ndarray and value.ndim and value.dtype.kind in "fiub":
                column: Column = Dense(value)
            elif isinstance(value, NamedArray) and len(value.names) == 1:
                column = columns.to_column(value.plain)
                self._note_name(name, value.names[0], len(column))
            elif matrices.has_names(value):
                column = self._join(value, name, declared, place or name.removeprefix("input "))
            else:
                column = columns.to_column(value)
                if isinstance(column, Dense) and columns.is_instance(value, "pandas", "Series"):
                    column = Dense(column.values[:, None])  # as Keras does
                    if value.name is not None:
                        self._note_name(name, value.name, len(column))
            if declared is not None:
                column = _conform(column, declared) if len(column) else column
            elif column.values.dtype.kind == "f" and not self._keep_floats:
                column = columns.cast(column, columns.floatx())
        except ValueError as error:
            raise DataError(f"Client {self.client!r}: {name} {error}.") from None
        self.columns[name] = column
        return name

    def _note_name(self, name: str, title: Any, count: int) -> None:
        """Records the title of a single column. A label's must match earlier data; others only serve messages."""
        place = name if name.startswith("y") and isinstance(title, str) else None
        if place and count:
            names.in_order((title,), self._fixed.get(place))
        self.matrices[name] = Matrix(place, (title,), (1,))

    def add_each(self, table: NamedColumns, has_text: bool) -> dict[Any, str]:
        """Adds every column, for a model that takes a dict. Dates cannot be tensors, and so are left out.

        So is text, unless the backend `has_text`.
        """
        keys = tuple(key for key in table if not matrices.holds_dates(table[key]))
        keys = keys if has_text else tuple(key for key in keys if not matrices.holds_text(table[key]))
        if names.KEYS in self._fixed:
            keys = names.known_first(keys, self._fixed[names.KEYS])
        else:
            self.matrices[names.KEYS] = Matrix(names.KEYS, keys, ())
        return {key: self.add(table[key], f"input {key!r}") for key in keys}

    def _join(self, value: Any, name: str, declared: ColumnSpec | None, place: str) -> Column:
        """Joins named columns into one matrix, in the order that the model's first data had."""
        table = matrices.features(value, declared)
        given = tuple(table)
        fixed = self._fixed.get(place) or self._orders.get(given)  # an autoencoder's label follows its input
        column, self.matrices[name] = matrices.join(place, table, fixed)
        self._orders[given] = names.keys_of(self.matrices[name].names)
        return column

    def add_weight(self, value: Any, name: str) -> str:
        name = self.add(value, name)
        try:
            self.columns[name] = columns.cast(self.columns[name], columns.floatx())
        except ValueError as error:
            raise DataError(f"Client {self.client!r}: {name} {error}.") from None
        return name


def _conform(column: Column, declared: ColumnSpec) -> Column:
    """Returns the column in the dtype, layout and shape of a declared input."""
    column = columns.cast(column, declared.dtype)
    if column.spec() == declared:
        return column
    if isinstance(column, Sequences):
        if declared.kind == "ragged":
            column = Ragged(column.values, column.starts)
        elif declared.shape and declared.shape[0] is not None:
            column = _fixed_length(column, declared.shape[0])
    if isinstance(column, Dense):
        if column.values.shape[1:] == (*declared.shape, 1):
            column = Dense(column.values[..., 0])
        elif declared.shape[-1:] == (1,) and column.values.ndim == len(declared.shape):
            column = Dense(column.values[..., None])
    shape = column.spec().shape
    if len(shape) != len(declared.shape) or any(
        None not in (a, b) and a != b for a, b in zip(shape, declared.shape, strict=True)
    ):
        raise ValueError(
            f"has shape {(len(column), *shape)}, but the model takes {(None, *declared.shape)}. "
            "Reshape the data, or change the shape of the keras.Input"
        )
    return to_kind(column, "sparse") if declared.kind == "sparse" else column


def _fixed_length(column: Sequences, length: int) -> Column:
    lengths = column.lengths()
    if (lengths == length).all():
        return Dense(column.values.reshape(len(column), length, *column.values.shape[1:]))
    if lengths.max() > length:
        raise ValueError(
            f"has an example of length {lengths.max()}, but the model takes {length}. "
            "Cut the sequences, or declare the keras.Input with a length of None"
        )
    return dataclasses.replace(column, length=length)


def to_kind(column: Column, kind: str) -> Column:
    """Converts between dense and sparse, or to ragged, where the column is not already of that kind."""
    if kind == "ragged" and isinstance(column, Sequences):
        return Ragged(column.values, column.starts)
    if kind == "ragged" and isinstance(column, Dense):
        count, length, *rest = column.values.shape
        return Ragged(column.values.reshape(count * length, *rest), np.arange(count + 1) * length)
    if kind == "sparse" and isinstance(column, Sequences):
        padded = column.pack(np.array([len(column)]))[0]
        column = Dense(padded.values.reshape(padded.shapes[0]))
    if kind == "sparse" and isinstance(column, Dense):
        present = column.values.astype(bool)
        return Sparse.from_indices(np.argwhere(present), column.values[present], column.values.shape)
    return column.to_dense() if kind == "dense" and isinstance(column, Sparse) else column
