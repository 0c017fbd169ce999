"""A client's data in the forms that `model.fit` takes: unpacking, counting and selecting examples."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_fed.data import columns, datasets
from keras_fed.data.datasets import DATASETS as DATASETS
from keras_fed.data.datasets import ReadDataset as ReadDataset
from keras_fed.data.names import folded as folded
from keras_fed.errors import DataError

Spellings = Mapping[str, Mapping[Any, str]]


class NamedColumns(dict[str, Any]):
    """Named columns from a table.

    Attributes:
        client: The name of the column that holds the client's id.
        spellings: For each column of whole numbers from a text file: how those were written that `str` writes
            otherwise, such as "02134". A gap is under None.
    """

    def __init__(self, items: Any = (), client: str | None = None, spellings: Spellings | None = None) -> None:
        super().__init__(items)
        self.client, self.spellings = client, spellings or {}

    def text_of(self, name: str) -> Any:
        """The column as its file has it, if it was read as whole numbers and still holds those. Else as it is."""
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
        """The table with each column as `text_of` gives it."""
        return type(self)({name: self.text_of(name) for name in self}, self.client)


class KeyedColumns(NamedColumns):
    """A dict with the keys `x` and `y` that also has a column of client ids."""


@dataclasses.dataclass(frozen=True)
class Elsewhere:
    """Stands for the data of a client that keeps it."""

    store: Any
    validation: bool


def is_keyed(data: Any, client: str | None = None) -> bool:
    """Whether this is `{"x": ..., "y": ...}`, as in TFF and LEAF. It may also have weights and the `client` column."""
    if not isinstance(data, Mapping) or type(data) is NamedColumns:  # a table's columns may have these names by chance
        return False
    client = data.client if isinstance(data, NamedColumns) else client
    return data.keys() - {client, "sample_weight"} == {"x", "y"}


def with_labels(data: Any) -> Any:
    """`(x, y)` or `(x, y, sample_weight)` for a dict with these keys. Any other data stays as it is."""
    keyed = data[0] if isinstance(data, tuple) and len(data) == 1 else data
    if not is_keyed(keyed):
        return data
    return tuple(keyed[key] for key in ("x", "y", "sample_weight") if key in keyed)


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
    if isinstance(data, Elsewhere):
        raise DataError(
            f"Client {client!r} keeps its data on its worker, so only its store can run it: pass the store as "
            "`engine=`."
        )
    if data is None or isinstance(data, str | bytes | int | float | Iterator | datasets.PyDataset):
        raise DataError(
            f"Client {client!r}: expected (x, y), (x, y, sample_weight), a batched tf.data.Dataset or a PyDataset, "
            f"but got {data!r}."
        )
    return data, None, None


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


class Nests(NamedTuple):
    """Whether a list in `x`, and one in `y` or the weights, holds several arrays where its sizes leave that open."""

    x: bool | None = False
    y: bool | None = False


_NO_NESTS = Nests()


def list_is_nest(items: list[Any], count: int | None) -> bool | None:
    """Whether a list holds several arrays of examples rather than one entry per example. None: it could be both."""
    if not items or np.isscalar(items[0]):
        return False
    if isinstance(items[0], Mapping | tuple):
        return len(items) != count or isinstance(items[0], Mapping)
    lengths = {length(item) for item in items}
    if len(items) != count:  # no entry per example, so take it for a nest unless it is plainly sequences
        return count in lengths or (len(lengths) == 1 and not isinstance(items[0], list))
    return None if lengths == {count} else False


def _leaves(value: Any) -> list[Any]:
    """Arrays and lists."""
    if isinstance(value, Mapping | tuple):
        return [leaf for item in (value.values() if isinstance(value, Mapping) else value) for leaf in _leaves(item)]
    return [] if value is None else [value]


def _possible_counts(parts: tuple[Any, Any, Any]) -> list[int | None]:
    """The numbers of examples that the data could have. Of two, the second is that if its first list is a nest."""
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
    """The number of examples in (x, y, sample_weight), before lists are taken apart."""
    return _possible_counts(parts)[-1 if (nests.x if parts[1] is None else nests.y) else 0]


def lists_are_nests(population: Iterable[tuple[Any, Any]]) -> Nests:
    """What lists mean, from the first of these (id, data) pairs that leave no doubt. None where all do."""
    verdicts: list[bool | None] = [None, None]
    shapes: list[set[tuple[int, int | None]]] = [set(), set()]
    for client, data in population:
        if isinstance(data, DATASETS):
            return Nests(True, True) if isinstance(data, datasets.PyDataset) else Nests()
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
    """For where there is no model to ask."""
    if None in nests:
        raise DataError(
            "A list in the data could hold several inputs or outputs, or one sequence per example: its sizes fit both. "
            "Use a tuple for the first, or stack the sequences into one array."
        )
    return nests


def map_arrays(
    function: Callable[[Any, str], Any], value: Any, name: str, count: int | None, nests: bool, tables: bool = False
) -> Any:
    """Applies `function(array, its name)` throughout a nest.

    `nests` settles a list that could be either. With `tables`, a table is one array, and not a dict of them.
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
    if isinstance(data, tf.data.Dataset):
        return sum(count_examples(client, batch) for batch in data)
    if isinstance(data, DATASETS):
        return sum(count_examples(client, batch, Nests(True, True)) for batch in datasets.batches(client, data))
    return common_length(client, lengths_of(client, data, nests))


def lengths_of(client: Any, data: Any, nests: Nests) -> dict[str, int | None]:
    """That of each array in the data, by its name."""
    lengths: dict[str, int | None] = {}
    map_data(lambda array, at: lengths.setdefault(at, length(array)), client, data, nests)
    return lengths


def map_data(function: Callable[[Any, str], Any], client: Any, data: Any, nests: Nests = _NO_NESTS) -> Any:
    """`map_arrays` on all of a client's in-memory data."""
    parts = unpack(client, data)
    count, names = likely_count(parts, nests), ("x", "y", "sample_weight")
    mapped = tuple(
        map_arrays(function, part, name, count, bool(nests[name != "x"]))
        for part, name in zip(parts, names, strict=True)
    )
    return mapped[0] if data is parts[0] else mapped[: len(data)]


def common_length(client: Any, lengths: Mapping[str, int | None]) -> int:
    counts = set(lengths.values())
    if len(counts) != 1 or None in counts:
        found = ", ".join(f"{name} has {'no length' if n is None else n}" for name, n in lengths.items())
        raise DataError(
            f"Client {client!r}: every input, label and weight must have the same number of examples, "
            f"but {found or 'there are none'}. Give each one entry per example along its first dimension."
        )
    return counts.pop() or 0


def take(client: Any, data: Any, indices: np.ndarray, nests: Nests = _NO_NESTS) -> Any:
    """Those examples of in-memory data, in the form that it came in."""
    return map_data(lambda array, _: take_from_array(array, indices), client, data, nests)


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
