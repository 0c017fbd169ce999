"""Data that comes in batches of its own: a `tf.data.Dataset`, or a `keras.utils.PyDataset`."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from keras_fed.data import dataset_graph as backend
from keras_fed.data import names
from keras_fed.errors import DataError

PyDataset = keras.utils.Sequence  # the name that it has in both Keras 2 and 3


@dataclasses.dataclass(frozen=True)
class ReadDataset:
    """The batches of a `tf.data.Dataset`, which unlike it can be sent to another process."""

    batches: list[Any]
    element_spec: Any
    class_names: tuple[str, ...]

    @staticmethod
    def of(client: Any, dataset: Any) -> ReadDataset | ReadPyDataset:
        """Reads any of `DATASETS` once."""
        read = list(batches(client, dataset))
        if isinstance(dataset, PyDataset):
            return ReadPyDataset(read, class_names(client, dataset))
        return ReadDataset(read, dataset.element_spec, class_names(client, dataset))


class ReadPyDataset(keras.utils.Sequence):
    """A `PyDataset` whose batches are held in a list."""

    def __init__(self, batches: list[Any], class_names: tuple[str, ...]) -> None:
        super().__init__()
        self._batches, self.class_names = batches, class_names

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int) -> Any:
        return self._batches[index]


DATASETS = tf.data.Dataset, ReadDataset, PyDataset


def is_dataset(data: Any) -> bool:
    """Returns whether a client's data comes in batches of its own."""
    return isinstance(data, DATASETS)


def batches(client: Any, dataset: Any) -> Iterable[Any]:
    """One pass through any of `DATASETS`."""
    if isinstance(dataset, ReadDataset):
        return dataset.batches
    if isinstance(dataset, PyDataset):
        return _epoch(client, dataset)
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise DataError(
            f"Client {client!r}: its tf.data.Dataset never ends. Take out .repeat(), and use `local_epochs`."
        )
    if any(isinstance(spec, tf.TensorSpec) and spec.shape.rank == 0 for spec in tf.nest.flatten(dataset.element_spec)):
        raise DataError(f"Client {client!r}: its tf.data.Dataset yields single examples. Call .batch(size) on it.")
    return dataset


def _epoch(client: Any, dataset: Any) -> Iterator[Any]:
    if hasattr(dataset, "on_epoch_begin"):  # Keras 2 has none
        dataset.on_epoch_begin()
    count = len(dataset) if hasattr(dataset, "__len__") else dataset.num_batches
    if count is None:
        raise DataError(f"Client {client!r}: its PyDataset never ends. Give it a `__len__`, and use `local_epochs`.")
    for index in range(count):
        yield copy.deepcopy(dataset[index])  # it may reuse a buffer, or shuffle its arrays in place afterwards
    dataset.on_epoch_end()


def may_be_unbatched(dataset: Any) -> bool:
    """Whether the shapes of a `tf.data.Dataset` leave open that its elements are single examples."""
    if isinstance(dataset, PyDataset):
        return False
    specs = tf.nest.flatten(dataset.element_spec)
    return not any(getattr(spec, "shape", None) and spec.shape[0] is None for spec in specs)


def class_names(client: Any, dataset: Any) -> tuple[str, ...]:
    """The classes that Keras's loaders note on a dataset, in the order of their numbers.

    A dataset that was made from another, as by `prefetch` or `map`, has that one's classes if it has its labels.
    """
    found = getattr(dataset, "class_names", None)
    if found is None and isinstance(numbers := getattr(dataset, "class_indices", None), Mapping):
        found = sorted(numbers, key=numbers.__getitem__)
    if found is not None:
        return tuple(names.composed(str(name)) for name in found)
    common: tuple[str, ...] = ()
    for source in backend.sources(dataset) if isinstance(dataset, tf.data.Dataset) else ():
        if (classes := class_names(client, source)) and _keeps_labels(dataset, source):
            if len(tf.nest.flatten(source.element_spec)) < len(tf.nest.flatten(dataset.element_spec)):
                return classes  # datasets that are zipped may each have labels of their own
            common = with_classes(client, classes, common)
    return common


def with_classes(client: Any, classes: tuple[str, ...], fixed: tuple[str, ...]) -> tuple[str, ...]:
    """The classes that are fixed once a dataset with these has been taken in."""
    try:
        return names.common_classes(classes, fixed)
    except ValueError as error:
        raise DataError(f"Client {client!r}: its dataset {error}.") from None


def _keeps_labels(dataset: tf.data.Dataset, source: tf.data.Dataset) -> bool:
    """A `map` that drops the labels, or looks up other numbers for them, ends their tie to the classes."""
    given = source.element_spec
    if isinstance(given, tf.TypeSpec) and hasattr(source, "class_names"):  # a loader's inputs alone
        return False
    parts = given[:2] if isinstance(given, tuple) and len(given) > 1 else ((), given)
    inputs, labels = (len(tf.nest.flatten(part)) for part in parts)
    return backend.passes_on(dataset, range(inputs, inputs + labels))
