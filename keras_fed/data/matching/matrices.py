"""Joins the named columns of a DataFrame or file into one matrix."""

from __future__ import annotations

import datetime
import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_fed.data import columns, examples, names
from keras_fed.data.columns import STRING, Column, ColumnSpec, Dense, NamedArray
from keras_fed.data.examples import NamedColumns

ALL_LABELS = (
    "Columns that `label` names are no inputs. For an autoencoder, leave `label` out, and make the features their own "
    "label with clients.map(lambda _, data: (data[0], data[0]))"
)


class Matrix(NamedTuple):
    """Which of the user's columns a matrix was made of."""

    place: str | None  # in the data: "x", "x['numbers']", "y", ... None if the names only serve messages
    names: tuple[Any, ...]  # as the user spelt them, in the order of the matrix
    widths: tuple[int, ...]


def has_names(value: Any) -> bool:
    if isinstance(value, NamedArray):
        return bool(value.names)
    return isinstance(value, NamedColumns) or examples.is_frame(value)


def holds_dates(values: Any) -> bool:
    kind = getattr(getattr(values, "dtype", None), "kind", "")
    if kind != "O" or values.ndim != 1:
        return kind in ("m", "M")
    present = (value for value in values if value is not None and not isinstance(value, float))
    return isinstance(next(present, None), datetime.date | datetime.time | datetime.timedelta)


def holds_text(values: Any) -> bool:
    """Returns whether a column has a text, or a list of texts, for each example."""
    kind = getattr(getattr(values, "dtype", None), "kind", "O" if isinstance(values, list) else "")
    if kind != "O":
        return kind in ("U", "S")
    items = (item for value in values for item in np.ravel(np.asarray(value, object))[:1])
    present = (
        item for item in items if isinstance(item, str | bytes | numbers.Number | np.bool_) and not _is_nan(item)
    )
    return isinstance(next(present, None), str | bytes)


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def features(table: Any, declared: ColumnSpec | None) -> dict[Any, Any]:
    """Returns the columns that go into a matrix: all but the client's id, and but dates if the input is too narrow."""
    if isinstance(table, NamedArray):
        return table.by_name()
    client = table.client if isinstance(table, NamedColumns) else None
    if isinstance(table, NamedColumns) and declared is not None and declared.dtype == STRING:
        table = table.as_text()
    found = {name: table[name] for name in table if name != client}
    if declared is not None and declared.shape and (declared.shape[0] or math.inf) < len(found):
        return {name: values for name, values in found.items() if not holds_dates(values)}
    return found


def join(place: str, table: Mapping[Any, Any], fixed: tuple[str, ...] | None) -> tuple[Column, Matrix]:
    """Puts the columns side by side in the fixed order, or raises a ValueError whose text follows the matrix's name."""
    if not table:
        raise ValueError(f"is made of the table's columns, but there is none besides the client's id. {ALL_LABELS}")
    has_rows = examples.length(next(iter(table.values()))) != 0
    order = names.in_order(tuple(table), fixed if has_rows else None)
    found = []
    for name in order:
        try:
            found.append(columns.to_column(table[name]))
        except ValueError as error:
            raise ValueError(f"is made of the table's columns, and column {name!r} {error}") from None
    if len(found) == 1 and (not isinstance(found[0], Dense) or found[0].values.ndim > 1):
        return found[0], Matrix(place, order, (1,))
    has_numbers = any(column.values.dtype != STRING for column in found)
    for name, column in zip(order, found, strict=True):
        text_among_numbers = has_numbers and column.values.dtype == STRING
        if text_among_numbers or not isinstance(column, Dense) or len(column) != len(found[0]):
            raise ValueError(
                f"is made of the columns {list(order)}, but column {name!r} is {column.spec()}, which does not fit "
                "into one matrix with the others. Drop or convert that column, or give the model a named input for it"
            )
    arrays = [column.values for column in found]
    widths = tuple(array.shape[1] if array.ndim > 1 else 1 for array in arrays)
    return Dense(np.column_stack(arrays)), Matrix(place, order, widths)
