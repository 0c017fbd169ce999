"""Groups the rows of a DataFrame or file into clients."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_fed.data import examples, names
from keras_fed.data.columns import NamedArray, starts_of
from keras_fed.data.examples import NamedColumns, Spellings
from keras_fed.errors import ArgumentTypeError, DataError, suggestion
from keras_fed.plumbing import sorting


@dataclasses.dataclass(frozen=True)
class Roles:
    """The names of the columns that hold the client id, the label and the sample weight."""

    client: str | None
    label: Any  # a name, a list of names, or None
    sample_weight: str | None

    @property
    def labels(self) -> list[str]:
        return list(self.label) if isinstance(self.label, list | tuple) else [] if self.label is None else [self.label]

    def required(self) -> dict[str, str]:
        """Returns the role of each column that must have a value in every row."""
        pairs = [
            (self.client, "client"),
            *((name, "label") for name in self.labels),
            (self.sample_weight, "sample_weight"),
        ]
        return {name: role for name, role in pairs if name is not None}


def group(
    arrays: Mapping[str, np.ndarray],
    codes: np.ndarray,
    ids: Sequence[Any],
    roles: Roles,
    spellings: Spellings | None = None,
) -> dict[Any, Any]:
    """Returns each client's `(x, y)` or `(x, y, sample_weight)`, in order. Row `i` belongs to `ids[codes[i]]`."""
    codes, ids = _merged(codes, ids)
    order, starts = sorting.sort_with_order(codes)[1], starts_of(np.bincount(codes, minlength=len(ids))).tolist()
    arrays = {name: array[order] for name, array in arrays.items()}
    not_features = {*roles.labels, roles.sample_weight}
    features = {name: array for name, array in arrays.items() if name not in not_features}
    several = isinstance(roles.label, list | tuple)
    y = np.column_stack([arrays[name] for name in roles.labels]) if several else arrays.get(roles.label)
    y = y if y is None else NamedArray.of(y, roles.labels)
    rest = [y, arrays[roles.sample_weight]] if roles.sample_weight is not None else [y] if roles.labels else []

    def rows(at: slice) -> tuple[Any, ...]:
        x = NamedColumns({name: array[at] for name, array in features.items()}, roles.client, spellings)
        return (x, *(None if array is None else array[at] for array in rest))

    return {key: rows(slice(starts[i], starts[i + 1])) for i, key in enumerate(ids)}


def _merged(codes: np.ndarray, ids: Sequence[Any]) -> tuple[np.ndarray, Sequence[Any]]:
    """Returns the codes and ids after merging ids that are equal or differ only in their Unicode form."""
    numbers: dict[Any, int] = {}
    new = [numbers.setdefault(client, len(numbers)) for client in names.in_one_form(ids)]
    return (codes, ids) if len(numbers) == len(ids) else (np.array(new)[codes], list(numbers))


def group_frame(frame: Any, roles: Roles) -> dict[Any, Any]:
    import pandas as pd

    if not examples.is_frame(frame):
        raise ArgumentTypeError(f"`frame` must be a pandas DataFrame. Received: {type(frame).__name__}.")
    for name in frame.columns[frame.columns.duplicated()]:
        raise DataError(f"The table has two columns named {name!r}. Rename one.")
    for name, role in roles.required().items():
        missing = column_of(frame, name, role).isna().to_numpy()
        if missing.any():
            raise DataError(
                f"Column {name!r}, the `{role}`, has no value in {missing.sum()} rows, first in row "
                f"{frame.index[missing][:1].tolist()[0]!r}. Fill them in, or drop them with "
                f"frame.dropna(subset=[{name!r}])."
            )
    codes, ids = pd.factorize(column_of(frame, roles.client))
    return group({name: array_of(frame[name]) for name in frame.columns}, codes, ids.tolist(), roles)


def column_of(table: Any, name: Any, role: str = "client") -> Any:
    if not (isinstance(table, Mapping) or examples.is_frame(table)):
        raise DataError(
            f"`{role}` names the column {name!r}, but x has no named columns. Give x as a dict or DataFrame."
        )
    if name not in table:
        raise DataError(
            f"The table has no column {name!r} to use as `{role}`; it has {list(table)}.{suggestion(name, table)}"
        )
    return table[name]


def indices_by_id(ids: Any) -> dict[Any, np.ndarray]:
    """Returns the indices of each id's examples, with ids in order of first appearance. Byte strings become text."""
    import pandas as pd

    array = np.asarray(ids, object if isinstance(ids, list) else None)
    if array.size != len(array):
        raise DataError(f"Each example needs one client id, but the ids have shape {array.shape}. Is the data batched?")
    codes, keys = pd.factorize(array.reshape(-1))
    if (codes < 0).any():
        raise DataError(f"Example {codes.argmin()} has no client id. Fill it in, or drop the example.")
    texts = [key.decode(errors="backslashreplace") if isinstance(key, bytes) else key for key in keys.tolist()]
    codes, clients = _merged(codes, texts)
    groups = np.split(sorting.sort_with_order(codes)[1], np.bincount(codes).cumsum())
    return dict(zip(clients, groups, strict=False))


def array_of(series: Any) -> np.ndarray:
    """Returns a pandas Series as an array. Missing values become NaN among numbers and booleans, and "" in text."""
    plain = getattr(series.dtype, "numpy_dtype", None)
    if plain is not None and plain.kind in "iufb":
        return series.to_numpy("float64", na_value=np.nan) if series.hasnans else series.to_numpy(plain)
    values = series.to_numpy()
    if values.dtype != object or not series.hasnans:
        return values
    present = series.dropna()
    if isinstance(next(iter(present), None if series.dtype == object else ""), str):
        return np.where(series.isna(), "", values)
    if all(isinstance(value, bool | np.bool_) for value in present):
        return np.where(series.isna(), np.nan, values).astype("float64")
    return values
