"""Groups the rows of a table into clients."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_fed.data import examples
from keras_fed.data.columns import starts_of
from keras_fed.data.examples import Table
from keras_fed.errors import ArgumentTypeError, DataError, suggestion


def group(frame: Any, client: str, label: str | Sequence[str] | None, sample_weight: str | None) -> dict[Any, Any]:
    """Each client's `(x, y)` or `(x, y, sample_weight)`. Rows keep their order, and clients that of their first row."""
    import pandas as pd

    if not examples.is_frame(frame):
        raise ArgumentTypeError(f"`frame` must be a pandas DataFrame. Received: {type(frame).__name__}.")
    if frame.columns.has_duplicates:
        raise DataError(
            f"The table has two columns named {frame.columns[frame.columns.duplicated()][0]!r}. Rename one."
        )
    labels: list[Any] = list(label) if isinstance(label, list | tuple) else [] if label is None else [label]
    weights = [] if sample_weight is None else [sample_weight]
    for role, names in ("client", [client]), ("label", labels), ("sample_weight", weights):
        for name in names:
            _require(frame, role, name)

    codes, ids = pd.factorize(frame[client])
    order = np.argsort(codes, kind="stable")
    starts = starts_of(np.bincount(codes, minlength=len(ids))).tolist()
    arrays = {name: _array(frame[name])[order] for name in frame.columns}
    features = {name: array for name, array in arrays.items() if name not in (*labels, *weights)}
    y = np.column_stack([arrays[name] for name in labels]) if isinstance(label, list | tuple) else arrays.get(label)
    rest = [y, arrays[sample_weight]] if weights else [y] if labels else []

    def rows(at: slice) -> tuple[Any, ...]:
        x = Table({name: array[at] for name, array in features.items()}, client)
        return (x, *(None if array is None else array[at] for array in rest))

    return {key: rows(slice(starts[i], starts[i + 1])) for i, key in enumerate(ids.tolist())}


def _require(frame: Any, role: str, name: str) -> None:
    if name not in frame.columns:
        raise DataError(
            f"The table has no column {name!r} to use as `{role}`; it has {list(frame.columns)}."
            f"{suggestion(name, frame.columns)}"
        )
    missing = frame[name].isna().to_numpy()
    if missing.any():
        raise DataError(
            f"Column {name!r}, the `{role}`, has no value in {missing.sum()} rows, first in row "
            f"{frame.index[missing][:1].tolist()[0]!r}. Fill them in, or drop them with "
            f"frame.dropna(subset=[{name!r}])."
        )


def _array(series: Any) -> np.ndarray:
    """The column's values. What is missing becomes NaN among numbers and "" among text."""
    plain = getattr(series.dtype, "numpy_dtype", None)
    if plain is not None and plain.kind in "iufb":
        return series.to_numpy("float64", na_value=np.nan) if series.hasnans else series.to_numpy(plain)
    values = series.to_numpy()
    if values.dtype == object and series.hasnans and isinstance(next(iter(series.dropna()), ""), str):
        return np.where(series.isna(), "", values)
    return values
