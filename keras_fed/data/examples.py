"""A client's data in the forms that `model.fit` takes: unpacking, counting and selecting examples."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from keras_fed.data import columns
from keras_fed.errors import DataError


class Table(dict[str, Any]):
    """Named columns from a table. `client` names the one that holds the client's id."""

    def __init__(self, items: Any = (), client: str | None = None) -> None:
        super().__init__(items)
        self.client = client


def folded(name: Any) -> Any:
    """A column's name, such that case and spaces round it make no difference."""
    return name.strip().casefold() if isinstance(name, str) else name


def unpack(client: Any, data: Any) -> tuple[Any, Any, Any]:
    """(x, y, sample_weight), with None for what is absent."""
    if isinstance(data, tuple) or (isinstance(data, list) and len(data) in (2, 3)):
        if not 1 <= len(data) <= 3:
            raise DataError(
                f"Client {client!r}: expected (x, y) or (x, y, sample_weight), but got {len(data)} items. "
                "Put several inputs into one tuple or dict: ((x1, x2), y)."
            )
        x, y, weight = (*data, None, None)[:3]
        return x, y, weight
    if data is None or isinstance(data, str | bytes | int | float):
        raise DataError(
            f"Client {client!r}: expected (x, y), (x, y, sample_weight) or a batched tf.data.Dataset, but got {data!r}."
        )
    return data, None, None


def require_batches(client: Any, dataset: tf.data.Dataset) -> None:
    if any(isinstance(spec, tf.TensorSpec) and spec.shape.rank == 0 for spec in tf.nest.flatten(dataset.element_spec)):
        raise DataError(f"Client {client!r}: its tf.data.Dataset yields single examples. Call .batch(size) on it.")


def is_frame(value: Any) -> bool:
    return columns.is_instance(value, "pandas", "DataFrame")


def length(value: Any) -> int | None:
    """The size of an array's first dimension, or None if it is no array."""
    if isinstance(value, tf.SparseTensor):
        return int(value.dense_shape[0])
    if isinstance(value, tf.RaggedTensor):
        return int(value.nrows())
    shape: Any = (len(value),) if isinstance(value, list) else getattr(value, "shape", ())
    return shape[0] if len(shape) else None


def list_is_nest(items: list[Any], count: int | None) -> bool | None:
    """Whether a list holds several arrays of examples rather than one entry per example. None: it could be both."""
    if not items or np.isscalar(items[0]):
        return False
    if isinstance(items[0], Mapping | tuple):
        return count is None or len(items) != count or isinstance(items[0], Mapping)
    lengths = {length(item) for item in items}
    if count is None:
        return len(lengths) == 1 and not isinstance(items[0], list)
    if len(items) != count:  # no entry per example, so take it for inputs unless it is plainly sequences
        return count in lengths or (len(lengths) == 1 and not isinstance(items[0], list))
    return None if lengths == {count} else False


def label_count(y: Any, sample_weight: Any) -> int | None:
    """The number of examples as the labels or weights give it."""
    value = sample_weight if y is None else y
    while True:
        if isinstance(value, Mapping | tuple) and value:
            value = next(iter(value.values() if isinstance(value, Mapping) else value))
        elif isinstance(value, list) and list_is_nest(value, None):
            value = value[0]
        else:
            return length(value)


def first_list(value: Any) -> list[Any] | None:
    if isinstance(value, Mapping | tuple):
        found = map(first_list, value.values() if isinstance(value, Mapping) else value)
        return next((item for item in found if item is not None), None)
    return value if isinstance(value, list) else None


def lists_are_nests(population: Iterable[tuple[Any, Any]]) -> bool | None:
    """What a list in `x` means, from the first of these (id, data) pairs whose sizes leave no doubt."""
    for client, data in population:
        if isinstance(data, tf.data.Dataset):
            return True
        x, y, weight = unpack(client, data)
        items = first_list(x)
        verdict = True if items is None else list_is_nest(items, label_count(y, weight)) if items else None
        if verdict is not None:
            return verdict
    return None


def map_arrays(function: Callable[[Any, str], Any], value: Any, name: str, count: int | None, nests: bool) -> Any:
    """Applies `function(array, its name)` throughout a nest. `nests` settles a list that could be either."""
    if value is None:
        return None
    if isinstance(value, Mapping):
        mapped = {key: map_arrays(function, item, f"{name}[{key!r}]", count, nests) for key, item in value.items()}
        return Table(mapped, value.client) if isinstance(value, Table) else mapped
    verdict = list_is_nest(value, count) if isinstance(value, list) else isinstance(value, tuple)
    if verdict or (verdict is None and nests):
        items = [map_arrays(function, item, f"{name}[{i}]", count, nests) for i, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return function(value, name)


def count_examples(client: Any, data: Any, nests: bool = False) -> int:
    if isinstance(data, tf.data.Dataset):
        return sum(count_examples(client, batch) for batch in data)
    x, y, weight = unpack(client, data)
    count = label_count(y, weight)
    lengths: dict[str, int | None] = {}
    for name, value in ("x", x), ("y", y), ("sample_weight", weight):
        map_arrays(lambda array, at: lengths.setdefault(at, length(array)), value, name, count, nests or name != "x")
    return common_length(client, lengths)


def common_length(client: Any, lengths: Mapping[str, int | None]) -> int:
    counts = set(lengths.values())
    if len(counts) != 1 or None in counts:
        found = ", ".join(f"{name} has {'no length' if n is None else n}" for name, n in lengths.items())
        raise DataError(
            f"Client {client!r}: every input, label and weight must have the same number of examples, "
            f"but {found or 'there are none'}. Give each one entry per example along its first dimension."
        )
    return counts.pop() or 0


def take(client: Any, data: Any, indices: np.ndarray, nests: bool = False) -> Any:
    """Those examples of in-memory data, in the form that it came in."""
    x, y, weight = unpack(client, data)
    count = label_count(y, weight)

    def select(value: Any, name: str) -> Any:
        return map_arrays(lambda array, _: take_from_array(array, indices), value, name, count, nests or name != "x")

    taken = select(x, "x"), select(y, "y"), select(weight, "sample_weight")
    return taken[0] if data is x else taken[: len(data)]


def take_from_array(array: Any, indices: np.ndarray) -> Any:
    if isinstance(array, list):
        return [array[i] for i in indices]
    if columns.is_scipy_sparse(array):
        return array.tocsr()[indices]
    if isinstance(array, tf.SparseTensor):
        where, values, shape = columns.to_column(array).take(indices).pack(np.array([len(indices)]))
        return tf.SparseTensor(where.values.reshape(where.shapes[0]), tf.constant(values[0], array.dtype), shape[0])
    if tf.is_tensor(array):
        return tf.gather(array, indices)
    return getattr(array, "iloc", array)[indices]
