"""Cuts clients' examples into batches, and packs the batches of several clients into a few arrays."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_fed import _seeds, compat
from keras_fed.data import columns, inputs
from keras_fed.data.columns import STRING, Column, Dense, Part, Sequences, starts_of
from keras_fed.data.inputs import Examples
from keras_fed.data.signature import WEIGHT, Signature
from keras_fed.errors import DataError


class ExampleInfo:
    """What a sampler may know of one client's examples: `len()`, `.labels` and `.lengths`."""

    def __init__(self, examples: Examples) -> None:
        self._examples = examples

    def __len__(self) -> int:
        return self._examples.size

    @functools.cached_property
    def labels(self) -> np.ndarray | None:
        """The labels (of the first output), with a last axis of size 1 dropped. None if they are no dense array."""
        first = next(iter(self._examples.labels()), None)
        if not isinstance(first, Dense):
            return None
        return first.values[:, 0] if first.values.shape[1:] == (1,) else first.values

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """Each example's length in the first input of unequal lengths, or else the second dimension of the first."""
        every = list(self._examples.columns.values())
        for column in sorted(every, key=lambda column: isinstance(column, columns.Sparse)):
            if not isinstance(column, Dense):
                return column.lengths()
        return np.full(len(self), (*every[0].values.shape, 1)[1])


Sampler = Callable[[ExampleInfo, int, np.random.Generator], Iterable[Any]]


class Run(NamedTuple):
    """Consecutive batches of one `Examples`."""

    examples: Examples
    order: np.ndarray | None  # None: as they stand
    sizes: np.ndarray


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The batches that one client works through in one round."""

    client: Any
    epochs: list[list[Run]]
    size: int  # examples in one epoch
    seed: int

    def signatures(self) -> list[Signature]:
        return [run.examples.signature for run in self.epochs[-1]]

    def bytes(self) -> int:
        """About what its batches take."""
        held = sum(column.values.nbytes for run in self.epochs[-1] for column in run.examples.columns.values())
        return held * len(self.epochs)

    def cost(self) -> int:
        """A measure of the time that it takes: its steps, each counted as often as its sequences are long."""
        total = 1
        for run in self.epochs[-1]:
            padded = [column for column in run.examples.columns.values() if isinstance(column, Sequences)]
            if padded:
                lengths = padded[0].lengths()[slice(None) if run.order is None else run.order]
                total += int(np.maximum.reduceat(lengths, starts_of(run.sizes)[:-1]).sum())
            total += len(run.sizes)
        return total

    def first_batch(self) -> Schedule:
        run = self.epochs[-1][0]
        order = np.arange(run.sizes[0]) if run.order is None else run.order[: run.sizes[0]]
        return Schedule(self.client, [[Run(run.examples, order, run.sizes[:1])]], len(order), self.seed)


@dataclasses.dataclass(frozen=True)
class Batching:
    batch_size: int = 32
    epochs: int = 1
    shuffle: bool = False
    sampler: Sampler | None = None
    class_weight: Mapping[int, float] | None = None

    def of_examples(self, client: Any, examples: Examples, seed: int) -> Schedule:
        if not examples.size:
            return Schedule(client, [[]], 0, seed)
        examples = self._weighted(client, examples)
        if self.sampler is not None:
            rng, info = _seeds.generator(seed), ExampleInfo(examples)
            runs = [_checked(client, examples, self.sampler(info, self.batch_size, rng)) for _ in range(self.epochs)]
            return Schedule(client, [[run] if len(run.sizes) else [] for run in runs], int(runs[-1].sizes.sum()), seed)
        sizes = even_sizes(examples.size, self.batch_size)
        orders: list[Any] = [None] * self.epochs
        if self.shuffle:
            rng = np.random.default_rng(seed)
            orders = [rng.permutation(examples.size) for _ in orders]
        return Schedule(client, [[Run(examples, order, sizes)] for order in orders], examples.size, seed)

    def of_batches(self, client: Any, batches: Iterable[Examples], seed: int) -> Schedule:
        """For data that comes in batches of its own."""
        runs = [Run(self._weighted(client, batch), None, np.array([batch.size])) for batch in batches if batch.size]
        return Schedule(client, [runs] * self.epochs, sum(run.examples.size for run in runs), seed)

    def _weighted(self, client: Any, examples: Examples) -> Examples:
        if self.class_weight is None:
            return examples
        labels = examples.labels()
        if len(labels) != 1 or not isinstance(labels[0], Dense) or labels[0].values.dtype == STRING:
            raise DataError(
                f"Client {client!r}: `class_weight` needs one dense array of numeric labels. "
                "For several outputs, give sample weights instead."
            )
        classes = classes_of(labels[0].values)
        weights = np.ones(classes.shape, columns.floatx())
        for label, weight in self.class_weight.items():
            weights[classes == label] = weight
        if WEIGHT in examples.columns:
            given = examples.columns[WEIGHT].values
            weights = (weights.T * (given[..., 0] if given.ndim > weights.ndim else given).T).T
        column, old = Dense(weights), examples.signature
        signature = Signature((*old.structure[:2], WEIGHT), {**old.specs, WEIGHT: column.spec()}, client)
        return Examples({**examples.columns, WEIGHT: column}, signature, examples.size)


def classes_of(labels: np.ndarray) -> np.ndarray:
    """Class numbers from plain or one-hot labels, as Keras finds them for `class_weight`."""
    if labels.ndim > 1:
        labels = labels[..., 0] if labels.shape[-1] == 1 else labels.argmax(axis=-1)
    return np.round(labels) if labels.dtype.kind == "f" else labels


@functools.lru_cache(maxsize=4096)
def even_sizes(count: int, batch_size: int) -> np.ndarray:
    """Full batches, then the rest."""
    return np.minimum(batch_size, count - np.arange(0, count, batch_size))


def _checked(client: Any, examples: Examples, batches: Any) -> Run:
    wanted = f"Return batches of whole numbers from 0 to {examples.size - 1}, such as [[0, 1], [2]]."
    if not isinstance(batches, Iterable):
        raise DataError(f"Client {client!r}: the sampler returned {batches!r}. {wanted}")
    arrays = [array for array in map(np.asarray, batches) if array.size]
    for array in arrays:
        if array.ndim != 1 or array.dtype.kind not in "iu":
            raise DataError(f"Client {client!r}: the sampler returned the batch {array.tolist()!r:.80}. {wanted}")
    order = np.concatenate(arrays or [np.zeros(0, int)], dtype=np.int64, casting="unsafe")
    outside = order[(order < 0) | (order >= examples.size)]
    if len(outside):
        raise DataError(
            f"Client {client!r}: the sampler returned index {outside[0]}, "
            f"but the client has {examples.size} examples. {wanted}"
        )
    return Run(examples, order, np.array([len(array) for array in arrays], np.int64))


@dataclasses.dataclass(frozen=True)
class Batches:
    """The batches of several clients, one after the other."""

    schedules: Sequence[Schedule]
    parts: list[Part]
    sizes: np.ndarray  # examples in each batch
    epoch_starts: np.ndarray  # the first batch of each epoch of each client, and the end

    @classmethod
    def pack(
        cls, schedules: Sequence[Schedule], signature: Signature, names: Collection[str], real_padding: bool = False
    ) -> Batches:
        """Packs the named columns. With `real_padding`, sequences are padded with one of their client's own values."""
        epochs = [epoch for schedule in schedules for epoch in schedule.epochs]
        runs = [run for epoch in epochs for run in epoch]
        sizes, parts = np.concatenate([run.sizes for run in runs]), []
        for name, spec in signature.specs.items():
            if name not in names:
                continue
            taken = [_column(run, name, spec, real_padding) for run in runs]
            if spec.kind == "dense" and None not in spec.shape and all(type(column) is Dense for column in taken):
                parts += Dense(compat.joined([column.values for column in taken])).pack(sizes)
            else:
                packed = [column.pack(run.sizes) for column, run in zip(taken, runs, strict=True)]
                parts += [Part.join(list(same)) for same in zip(*packed, strict=True)]
        return cls(schedules, parts, sizes, starts_of([sum(len(run.sizes) for run in epoch) for epoch in epochs]))

    def client_starts(self) -> np.ndarray:
        """The first batch of each client, and the end."""
        return self.epoch_starts[:: len(self.schedules[0].epochs)]

    def tensors(self, number: int) -> list[tf.Tensor]:
        """The parts of one batch."""
        tensors = []
        for values, shapes in self.parts:
            start, shape = shapes[:number].prod(axis=1).sum(), shapes[number]
            part = values[start : start + shape.prod()].reshape(shape)
            tensors.append(tf.constant(part, tf.string if part.dtype == STRING else None))
        return tensors

    def is_padded(self) -> bool:
        runs = (run for schedule in self.schedules for run in schedule.epochs[-1])
        return any(isinstance(column, Sequences) for run in runs for column in run.examples.columns.values())


def _column(run: Run, name: str, spec: columns.Spec, real_padding: bool) -> Column:
    column = run.examples.columns.get(name)
    if column is None:  # only some clients have sample weights
        column = Dense(np.ones((run.examples.size, *(size or 1 for size in spec.shape)), spec.dtype))
    if run.order is not None:
        column = column.take(run.order)
    if run.examples.signature.specs.get(name) != spec:
        column = inputs.to_kind(columns.cast(column, spec.dtype), spec.kind)
        if isinstance(column, Dense) and column.values.ndim != 1 + len(spec.shape):
            column = Dense(column.values.reshape(len(column), *(1,) * len(spec.shape)))
    if real_padding and isinstance(column, Sequences) and len(column.values):
        column = dataclasses.replace(column, pad_value=column.values[0])
    return column
