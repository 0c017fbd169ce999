"""What a sampler may know of one client's examples: `len()`, `.labels`, `.lengths`, `.client` and `.round`."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_fed.data.columns import Dense, Sparse
from keras_fed.data.examples import with_labels
from keras_fed.data.matching.inputs import Examples


class ExampleInfo:
    """The examples of one client, as a sampler sees them.

    Attributes:
        client: The client's id.
        round: The round's number, from 0.
    """

    def __init__(self, examples: Examples, client: Any = None, round: int = 0) -> None:
        self._examples, self.client, self.round = examples, client, round

    def __len__(self) -> int:
        return self._examples.size

    @functools.cached_property
    def labels(self) -> np.ndarray | None:
        """The labels of the first output, without a last axis of size 1. None if they are not a dense array."""
        first = next(iter(self._examples.labels()), None)
        return _squeezed(first.values) if isinstance(first, Dense) else None

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """Each example's length in the first column where those differ, else the first input's second dimension."""
        every = [column for column in self._examples.columns.values() if len(column) == len(self)]  # none shared
        for column in sorted(every, key=lambda column: isinstance(column, Sparse)):
            if not isinstance(column, Dense):
                return column.lengths()
        return np.full(len(self), (*every[0].values.shape, 1)[1])


class ListInfo(ExampleInfo):
    """An `ExampleInfo` for single examples that `collate` has yet to batch. It understands those like `(x, y, ...)`."""

    def __init__(self, items: Sequence[Any], client: Any = None, round: int = 0) -> None:
        self._items, self.client, self.round = items, client, round

    def __len__(self) -> int:
        return len(self._items)

    @functools.cached_property
    def labels(self) -> np.ndarray | None:
        labels = [
            _first(item[1]) for item in map(with_labels, self._items) if isinstance(item, tuple) and len(item) > 1
        ]
        alike = len(labels) == len(self) and len(set(map(np.shape, labels))) == 1
        return _squeezed(np.array(labels)) if alike else None

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        inputs = map(_first, map(with_labels, self._items))
        return np.array([len(x) if isinstance(x, Sequence) or np.ndim(x) else 1 for x in inputs], np.int64)


def _first(value: Any) -> Any:
    while isinstance(value, tuple | Mapping):
        value = next(iter(value.values() if isinstance(value, Mapping) else value))
    return value


def _squeezed(labels: np.ndarray) -> np.ndarray:
    return labels[:, 0] if labels.shape[1:] == (1,) else labels


def classes_of(labels: np.ndarray) -> np.ndarray:
    """Returns the class of each plain or one-hot label, as Keras finds it for `class_weight`."""
    if labels.ndim > 1:
        labels = labels[..., 0] if labels.shape[-1] == 1 else labels.argmax(axis=-1)
    return np.round(labels) if labels.dtype.kind == "f" else labels


def class_numbers(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct classes, and each example's position among them. Ratings and the like are not rounded."""
    labels = labels if labels.ndim == 1 else _squeezed(labels)
    if labels.ndim > 2:
        raise ValueError(f"it needs one class per example, but the labels have shape {labels.shape}")
    return np.unique(labels if labels.ndim == 1 else labels.argmax(axis=-1), return_inverse=True)
