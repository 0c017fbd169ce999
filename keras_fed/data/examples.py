"""A client's data in the forms that `model.fit` takes: unpacking, counting and selecting examples."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_fed.data import columns, datasets, jax_torch_values, tf_values
from keras_fed.errors import DataError

Spellings = Mapping[str, Mapping[Any, str]]


class NamedColumns(dict[str, Any]):
    """The columns of a DataFrame or file, by name.

    Attributes:
        client: The name of the column that holds the client's id.
        spellings: For each column of whole numbers from a text file, the text of each number that was not written as
            `str` writes it, such as "02134". That of a missing value is under None.
    """

    def __init__(self, items: Any = (), client: str | None = None, spellings: Spellings | None = None) -> None:
        super().__init__(items)
        self.client, self.spellings = client, spellings or {}

    def text_of(self, name: str) -> Any:
        """Returns a column of whole numbers as the text that its file had, and any other column as it is."""
        values, spelt = self[name], self.spellings.get(name)
        if spelt is None or not isinstance(values, np.ndarray) or values.dtype.kind not in "iuf":
            return values
        distinct, codes = np.unique(values, return_inverse=True)
        numbers = [None if math.isnan(number) else number for number in distinct.tolist()]
        if any(number % 1 for number in filter(None, numbers)):
            return values
        texts = [spelt.get(number, "" if number is None else str(int(number))) for number in numbers]
        return np.array(texts, object)[codes].reshape(values.shape)

    def as_text(self) -> "NamedColumns":
        """Returns a copy in which each column is as `text_of` gives it."""
        return type(self)({name: self.text_of(name) for name in self}, self.client)


class KeyedColumns(NamedColumns):
    """A dict with the keys `x` and `y` that also has a column of client ids."""


@dataclasses.dataclass(frozen=True)
class Elsewhere:
    """A placeholder for the data of a client that keeps it on its worker."""

    store: Any
    validation: bool


def is_keyed(data: Any, client: str | None = None) -> bool:
    """Returns whether this is `{"x": ..., "y": ...}`, as in TFF and LEAF, perhaps with weights and client ids."""
    if not isinstance(data, Mapping) or type(data) is NamedColumns:  # a table's columns may have these names by chance
        return False
    client = data.client if isinstance(data, NamedColumns) else client
    return data.keys() - {client, "sample_weight"} == {"x", "y"}


def with_labels(data: Any) -> Any:
    """Turns a dict with the keys `x`, `y` and perhaps `sample_weight` into a tuple. Other data stays as it is."""
    keyed = data[0] if isinstance(data, tuple) and len(data) == 1 else data
    if not is_keyed(keyed):
        return data
    return tuple(keyed[key] for key in ("x", "y", "sample_weight") if key in keyed)


def unpack(client: Any, data: Any) -> tuple[Any, Any, Any]:
    """Returns a client's data as `(x, y, sample_weight)`, with None for what is absent."""
    if isinstance(data, tuple) or (isinstance(data, list) and len(data) in (2, 3)):
        if not 1 <= len(data) <= 3:
            raise DataError(
                f"Client {client!r}: expected (x, y) or (x, y, sample_weight), but got {len(data)} items. "
                "Put several inputs into one tuple or dict: ((x1, x2), y)."
            )
        x, y, weight = (*data, None, None)[:3]
        return x, y, weight
    if isinstance(data, Elsewhere):
        raise DataError(
            f"Client {client!r} keeps its data on its worker, so only its store can run it: pass the store as "
            "`engine=`."
        )
    if jax_torch_values.is_dataset(data):
        raise DataError(
            f"Client {client!r}: its torch Dataset yields single examples. Pass DataLoader(dataset, batch_size=...), "
            "or give its tensors as (x, y)."
        )
    if data is None or isinstance(data, str | bytes | int | float | Iterator) or datasets.is_py_dataset(data):
        raise DataError(
            f"Client {client!r}: expected (x, y), (x, y, sample_weight), a batched tf.data.Dataset, a PyDataset or "
            f"a torch DataLoader, but got {data!r}."
        )
    return data, None, None


def is_frame(value: Any) -> bool:
    return columns.is_instance(value, "pandas", "DataFrame")


def length(value: Any) -> int | None:
    """Returns the size of an array's first dimension, or None if the value is not an array."""
    if type(value) is np.ndarray:
        return len(value) if value.ndim else None
    if tf_values.is_sparse(value):
        return int(value.dense_shape[0])
    if tf_values.is_ragged(value):
        return int(value.nrows())
    shape: Any = (len(value),) if isinstance(value, list) else getattr(value, "shape", ())
    return shape[0] if len(shape) else None


class Nests(NamedTuple):
    """How to read a list whose sizes fit both meanings: True as several arrays, False as one entry per example.

    `x` is for lists in the inputs, and `y` for those in the labels and sample weights. None means not known.
    """

    x: bool | None = False
    y: bool | None = False


_NO_NESTS = Nests()


def list_is_nest(items: list[Any], count: int | None) -> bool | None:
    """Returns whether a list holds several arrays and not one entry per example, or None if it could be either."""
    if not items or np.isscalar(items[0]):
        return False
    if isinstance(items[0], Mapping | tuple):
        return len(items) != count or isinstance(items[0], Mapping)
    lengths = {length(item) for item in items}
    if len(items) != count:  # no entry per example, so take it for a nest unless it is plainly sequences
        return count in lengths or (len(lengths) == 1 and not isinstance(items[0], list))
    return None if lengths == {count} else False


def _leaves(value: Any) -> list[Any]:
    """Returns the arrays and lists in a nest of dicts and tuples."""
    if isinstance(value, Mapping | tuple):
        return [leaf for item in (value.values() if isinstance(value, Mapping) else value) for leaf in _leaves(item)]
    return [] if value is None else [value]


def _possible_counts(parts: tuple[Any, Any, Any]) -> list[int | None]:
    """Returns the numbers of examples that the data could have. A second one applies if its first list is a nest."""
    leaves = [*_leaves(parts[1:]), *_leaves(parts[0])]
    arrays = [leaf for leaf in leaves if not isinstance(leaf, list)]
    if arrays or not leaves:
        return [length(arrays[0]) if arrays else None]
    first = leaves[0]
    counts = dict.fromkeys([len(first), *(length(_leaves(item)[0]) for item in first[:1])])
    fitting = [
        n for n in counts if n is not None and all(len(leaf) == n or set(map(length, leaf)) == {n} for leaf in leaves)
    ]
    return [*fitting] or [len(first)]


def likely_count(parts: tuple[Any, Any, Any], nests: Nests) -> int | None:
    """Returns the number of examples in `(x, y, sample_weight)`, before its lists are taken apart."""
    return _possible_counts(parts)[-1 if (nests.x if parts[1] is None else nests.y) else 0]


def lists_are_nests(population: Iterable[tuple[Any, Any]]) -> Nests:
    """Finds out what lists mean from the first (id, data) pairs that leave no doubt. It stays None if none does."""
    verdicts: list[bool | None] = [None, None]
    shapes: list[set[tuple[int, int | None]]] = [set(), set()]
    for client, data in population:
        if datasets.is_dataset(data):
            return Nests(True, True) if datasets.yields_arrays(data) else Nests()
        parts = unpack(client, data)
        counts = _possible_counts(parts)
        for side, value in enumerate((parts[0], parts[1:])):
            items = next((leaf for leaf in _leaves(value) if isinstance(leaf, list)), None)
            if verdicts[side] is None and items != []:
                readings = {items is not None and list_is_nest(items, count) for count in counts}
                verdicts[side] = readings.pop() if len(readings) == 1 else None
                shapes[side].add((len(items), length(items[0])) if items else (0, 0))
                if verdicts[side] is None and len(shapes[side]) > 1:  # a model has as many inputs for every client
                    verdicts[side] = len({size for size, _ in shapes[side]}) == 1
        if None not in verdicts:
            break
    return Nests(*(verdict if shape else False for verdict, shape in zip(verdicts, shapes, strict=True)))


def settled(nests: Nests) -> Nests:
    """Returns `nests`, or raises if a list could mean either. It is used where there is no model to decide."""
    if None in nests:
        raise DataError(
            "A list in the data could hold several inputs or outputs, or one sequence per example: its sizes fit both. "
            "Use a tuple for the first, or stack the sequences into one array."
        )
    return nests


def map_arrays(
    function: Callable[[Any, str], Any], value: Any, name: str, count: int | None, nests: bool, tables: bool = False
) -> Any:
    """Applies `function(array, name)` to each array in a nest, and returns the results in the same nest.

    `count` is the number of examples, and `nests` decides a list that this leaves in doubt. With `tables`,
    `NamedColumns` count as one array and not as a dict of arrays.
    """
    if value is None:
        return None
    if isinstance(value, Mapping) and not (tables and isinstance(value, NamedColumns)):
        mapped = {k: map_arrays(function, item, f"{name}[{k!r}]", count, nests, tables) for k, item in value.items()}
        return type(value)(mapped, value.client, value.spellings) if isinstance(value, NamedColumns) else mapped
    verdict = list_is_nest(value, count) if isinstance(value, list) else isinstance(value, tuple)
    if verdict or (verdict is None and nests):
        items = [map_arrays(function, item, f"{name}[{i}]", count, nests, tables) for i, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return function(value, name)


def count_examples(client: Any, data: Any, nests: Nests = _NO_NESTS) -> int:
    if not datasets.is_dataset(data):
        return common_length(client, lengths_of(client, data, nests))
    if tf_values.is_dataset(data):
        return sum(count_examples(client, batch) for batch in data)
    return sum(count_examples(client, batch, Nests(True, True)) for batch in datasets.batches(client, data))


def lengths_of(client: Any, data: Any, nests: Nests) -> dict[str, int | None]:
    """Returns the length of each array in the data, by its name."""
    lengths: dict[str, int | None] = {}
    map_data(lambda array, at: lengths.setdefault(at, length(array)), client, data, nests)
    return lengths


def map_data(function: Callable[[Any, str], Any], client: Any, data: Any, nests: Nests = _NO_NESTS) -> Any:
    """Applies `map_arrays` to the inputs, labels and sample weights of a client's data in memory."""
    parts = unpack(client, data)
    count, names = likely_count(parts, nests), ("x", "y", "sample_weight")
    mapped = tuple(
        map_arrays(function, part, name, count, bool(nests[name != "x"]))
        for part, name in zip(parts, names, strict=True)
    )
    return mapped[0] if data is parts[0] else mapped[: len(data)]


def common_length(client: Any, lengths: Mapping[str, int | None]) -> int:
    """Returns the one length that all arrays have, or raises a `DataError` that lists them."""
    counts = set(lengths.values())
    if len(counts) != 1 or None in counts:
        found = ", ".join(f"{name} has {'no length' if n is None else n}" for name, n in lengths.items())
        raise DataError(
            f"Client {client!r}: every input, label and weight must have the same number of examples, "
            f"but {found or 'there are none'}. Give each one entry per example along its first dimension."
        )
    return counts.pop() or 0


def take(client: Any, data: Any, indices: np.ndarray, nests: Nests = _NO_NESTS) -> Any:
    """Returns the examples at `indices` of data in memory, in the form that the data has."""
    return map_data(lambda array, _: take_from_array(array, indices), client, data, nests)


def take_from_array(array: Any, indices: np.ndarray) -> Any:
    if isinstance(array, np.ndarray):
        return array[indices]
    if isinstance(array, list):
        return [array[i] for i in indices]
    if columns.is_scipy_sparse(array := jax_torch_values.plain(array)):
        return array.tocsr()[indices]
    for values_of in tf_values, jax_torch_values:
        if values_of.is_sparse(array):
            where, values, shape = columns.to_column(array).take(indices).pack(np.array([len(indices)]))
            return values_of.sparse_like(array, where.values.reshape(where.shapes[0]), values[0], shape[0])
    if tf_values.is_tensor(array):
        return tf_values.gather(array, indices)
    return getattr(array, "iloc", array)[indices]
