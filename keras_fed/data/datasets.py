"""Data that comes in batches of its own: a `tf.data.Dataset`, a `keras.utils.PyDataset` or a torch `DataLoader`."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from keras_fed.data import jax_torch_values, names, tf_values
from keras_fed.errors import DataError


@dataclasses.dataclass(frozen=True)
class ReadDataset:
    """A dataset's batches in a list, which unlike the dataset can be sent to another process. They keep their order."""

    batches: list[Any]
    element_spec: Any  # None unless they are from a `tf.data.Dataset`
    class_names: tuple[str, ...]

    @staticmethod
    def of(client: Any, dataset: Any) -> Any:
        """Reads a dataset of any kind once, and returns its batches as a dataset that can be pickled."""
        return holding(list(batches(client, dataset)), client, dataset)


def holding(read: list[Any], client: Any, dataset: Any) -> Any:
    """Returns a dataset of the batches `read`, which is shuffled only if `dataset` would be, and has its classes."""
    if is_py_dataset(dataset):
        return py_dataset_of(read, class_names(client, dataset))
    return ReadDataset(read, getattr(dataset, "element_spec", None), class_names(client, dataset))


def is_dataset(data: Any) -> bool:
    """Returns whether a client's data comes in batches of its own."""
    if type(data) is tuple:  # the usual case, which a round may meet thousands of times
        return False
    return isinstance(data, ReadDataset) or tf_values.is_dataset(data) or yields_arrays(data)


def yields_arrays(data: Any) -> bool:
    """Returns whether this is a dataset that owes nothing to TensorFlow, and so has no specs."""
    if isinstance(data, ReadDataset):
        return data.element_spec is None
    return is_py_dataset(data) or jax_torch_values.is_loader(data)


def is_py_dataset(data: Any) -> bool:
    """Returns whether this is a `keras.utils.PyDataset`, without importing Keras."""
    utils = getattr(sys.modules.get("keras"), "utils", None)
    return isinstance(data, getattr(utils, "Sequence", ()))  # its name in both Keras 2 and 3


def py_dataset_of(batches: list[Any], class_names: tuple[str, ...]) -> Any:
    """Returns a `PyDataset` of these batches."""
    from keras_fed.data.py_datasets import ReadPyDataset

    return ReadPyDataset(batches, class_names)


def batches(client: Any, dataset: Any) -> Iterable[Any]:
    """Returns one pass through a dataset of any kind. Raises if it never ends or is plainly not batched."""
    if isinstance(dataset, ReadDataset):
        return dataset.batches
    if is_py_dataset(dataset):
        return _epoch(client, dataset)
    if jax_torch_values.is_loader(dataset):
        return jax_torch_values.elements(dataset)
    if tf_values.is_infinite(dataset):
        raise DataError(
            f"Client {client!r}: its tf.data.Dataset never ends. Take out .repeat(), and use `local_epochs`."
        )
    if tf_values.yields_scalars(dataset):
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
    """Returns whether the shapes of a `tf.data.Dataset` allow that its elements are single examples."""
    if yields_arrays(dataset):
        return False
    specs = tf_values.specs_of(dataset)
    return not any(getattr(spec, "shape", None) and spec.shape[0] is None for spec in specs)


def class_names(client: Any, dataset: Any) -> tuple[str, ...]:
    """Returns the class names that Keras's loaders put on a dataset, in the order of their numbers.

    A dataset that was made from another, as by `prefetch` or `map`, has that one's classes if it has its labels.
    """
    found = getattr(dataset, "class_names", None)
    if found is None and isinstance(numbers := getattr(dataset, "class_indices", None), Mapping):
        found = sorted(numbers, key=numbers.__getitem__)
    if found is None and jax_torch_values.is_loader(dataset):
        found = jax_torch_values.class_names(dataset)
    if found is not None:
        return tuple(names.composed(str(name)) for name in found)
    common: tuple[str, ...] = ()
    for source in tf_values.sources(dataset) if tf_values.is_dataset(dataset) else ():
        if (classes := class_names(client, source)) and tf_values.keeps_labels(dataset, source):
            if len(tf_values.specs_of(source)) < len(tf_values.specs_of(dataset)):
                return classes  # datasets that are zipped may each have labels of their own
            common = with_classes(client, classes, common)
    return common


def with_classes(client: Any, classes: tuple[str, ...], fixed: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the known class names extended by a dataset's, or raises if the two number a class differently."""
    try:
        return names.common_classes(classes, fixed)
    except ValueError as error:
        raise DataError(f"Client {client!r}: its dataset {error}.") from None
