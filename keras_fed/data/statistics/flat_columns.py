"""Takes one client's data apart into named columns, without a model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from keras_fed.data import datasets, examples, grouping, jax_torch_values, tf_values
from keras_fed.data.batches.collation import Collation
from keras_fed.data.columns import NamedArray
from keras_fed.errors import DataError

MAX_COLUMNS = 1000
_WIDEST = 100  # a matrix with more columns than this, such as one of pixels, is not taken apart

Columns = dict[str, np.ndarray]
Choose = Callable[[tuple[Any, Any, Any]], Collection[Any]]  # from data or a batch, the keys of its `x` to keep


def of(client: Any, data: Any, collation: Collation, choose: Choose | None = None) -> Columns:
    """Returns an array with one entry per example for each input and label. An entry may itself be an array."""
    if collation.collate is not None:
        raise DataError(
            f"Client {client!r}: with `collate`, its examples have no columns to describe. Pass clients whose data is "
            "arrays, a DataFrame or a dataset."
        )
    if datasets.is_dataset(data):
        batches = [
            _of_arrays(client, batch, examples.Nests(True, True), choose) for batch in datasets.batches(client, data)
        ]
        return {name: np.concatenate([batch[name] for batch in batches]) for name in (batches[0] if batches else ())}
    return _of_arrays(client, data, examples.Nests(), choose)


def _of_arrays(client: Any, data: Any, nests: examples.Nests, choose: Choose | None) -> Columns:
    parts = examples.unpack(client, examples.with_labels(data))
    if choose is not None and (isinstance(x := parts[0], Mapping) or examples.is_frame(x)):
        own = x.client if isinstance(x, examples.NamedColumns) else None
        parts = examples.NamedColumns({key: x[key] for key in choose(parts)}, own), *parts[1:]
    count, found = examples.likely_count(parts, nests), Columns()
    for place, part in zip("xy", parts, strict=False):
        for name, array in _named(part, place, count, bool(nests[place == "y"])):
            found[f"{place}[{name!r}]" if name in found else name] = array
    examples.common_length(client, {name: len(array) for name, array in found.items()} or {"x": 0})
    if len(found) > MAX_COLUMNS:
        raise DataError(
            f"Client {client!r} has {len(found):,} columns, and at most {MAX_COLUMNS:,} can be described. Choose some."
        )
    return found


def _named(value: Any, name: str, count: int | None, nests: bool) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, NamedArray) and value.names:
        value = value.by_name()
    verdict = examples.list_is_nest(value, count) if isinstance(value, list) else isinstance(value, tuple)
    if isinstance(value, Mapping) or examples.is_frame(value):
        for key, item in value.items():
            if not (isinstance(value, examples.NamedColumns) and key == value.client):
                is_plain = name in ("x", "y") and isinstance(key, str)
                yield from _named(item, key if is_plain else f"{name}[{key!r}]", count, nests)
    elif verdict or (verdict is None and nests):
        for number, item in enumerate(value):
            yield from _named(item, f"{name}[{number}]", count, nests)
    elif value is not None:
        array = _array(value)
        if array.ndim == 1 or array.shape[1:] == (1,):
            yield str(value.name) if name == "y" and _is_series(value) and value.name else name, array.reshape(-1)
        elif array.ndim == 2 and array.shape[1] <= _WIDEST:
            yield from ((f"{name}[:, {number}]", column) for number, column in enumerate(array.T))
        else:
            yield name, _opaque(len(array))


def _array(value: Any) -> np.ndarray:
    if _is_series(value):
        return grouping.array_of(value)
    value = jax_torch_values.plain(value)
    is_uneven = isinstance(value, list) and len({np.shape(item) for item in value}) > 1
    is_sparse = hasattr(value, "tocsr") or tf_values.is_sparse(value) or jax_torch_values.is_sparse(value)
    if is_uneven or is_sparse or tf_values.is_ragged(value):
        return _opaque(examples.length(value) or 0)
    is_text = isinstance(value, list) and any(isinstance(item, str) for item in value)  # where NaN would become "nan"
    return np.atleast_1d(np.asarray(value, object if is_text else None))


def _is_series(value: Any) -> bool:
    return jax_torch_values.is_instance(value, "pandas", "Series")


def _opaque(count: int) -> np.ndarray:
    """Returns a column whose entries are neither numbers nor text, and so can only be counted."""
    return np.full(count, ...)
