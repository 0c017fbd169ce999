"""Packs the batches of several clients into a few flat arrays, so that one call can train them all."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from keras_fed.data import columns
from keras_fed.data.batches.client_batches import BatchSpan, ClientBatches
from keras_fed.data.batches.signature import Signature
from keras_fed.data.columns import Column, Dense, PackedTensor, Sequences, starts_of
from keras_fed.data.matching import conversion
from keras_fed.plumbing import aligned


@dataclasses.dataclass(frozen=True)
class PackedBatches:
    """The batches of several clients, one after the other."""

    group: Sequence[ClientBatches]
    parts: list[PackedTensor]
    sizes: np.ndarray  # examples in each batch
    epoch_starts: np.ndarray  # the first batch of each epoch of each client, and the end
    first_step: int = 0  # as for a `ClientPiece`
    # By the number of a part whose examples are cached on a device: their buffer. The part has their places in it.
    buffers: Mapping[int, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def pack(
        cls, group: Sequence[ClientBatches], signature: Signature, names: Collection[str], real_padding: bool = False
    ) -> PackedBatches:
        """Packs the columns `names` of a group of clients.

        With `real_padding`, sequences are padded with one of their client's own values, so that padding reads no other
        row.
        """
        each = [c.epochs if c.replay is None else [*map(list, c.replay())] for c in group]
        most = max(map(len, each))  # all clients of a call need as many epochs, so some begin with empty ones
        epochs = [epoch for own in each for epoch in (own if len(own) == most else [[]] * (most - len(own)) + own)]
        spans = [span for epoch in epochs for span in epoch]
        sizes, parts = np.concatenate([span.sizes for span in spans]), []
        for name, spec in signature.specs.items():
            if name not in names:
                continue
            taken = [column_of(span, name, spec, real_padding) for span in spans]
            if spec.shared:
                packed = [_pack_shared(column, span, spec) for column, span in zip(taken, spans, strict=True)]
                parts += [PackedTensor.join(list(same)) for same in zip(*packed, strict=True)]
            elif spec.kind == "dense" and None not in spec.shape and all(type(column) is Dense for column in taken):
                parts += Dense(aligned.joined([column.values for column in taken])).pack(sizes)
            else:
                packed = [column.pack(span.sizes) for column, span in zip(taken, spans, strict=True)]
                parts += [PackedTensor.join(list(same)) for same in zip(*packed, strict=True)]
        return cls(group, parts, sizes, starts_of([sum(len(span.sizes) for span in epoch) for epoch in epochs]))

    @property
    def epochs(self) -> int:
        """The number of epochs, which is the same for every client."""
        return (len(self.epoch_starts) - 1) // len(self.group)

    def client_starts(self) -> np.ndarray:
        """Returns the number of each client's first batch, followed by the number of batches."""
        return self.epoch_starts[:: self.epochs]

    def seeds(self) -> np.ndarray:
        """Returns each client's seed, cut to fit a signed 64-bit integer."""
        return np.array([client_batches.seed >> 1 for client_batches in self.group], np.int64)

    def of_client(self, number: int) -> PackedBatches:
        """Returns the batches of the client at this position in the group."""
        starts = self.epoch_starts[number * self.epochs : (number + 1) * self.epochs + 1]
        parts = [part.of_batches(starts[0], starts[-1]) for part in self.parts]
        return PackedBatches([self.group[number]], parts, self.sizes[starts[0] : starts[-1]], starts - starts[0])

    def arrays(self, number: int) -> list[np.ndarray]:
        """Returns the dense arrays that make up one batch, as views."""
        arrays = []
        for values, shapes in self.parts:
            start, shape = shapes[:number].prod(axis=1).sum(), shapes[number]
            arrays.append(values[start : start + shape.prod()].reshape(shape))
        return arrays

    def is_padded(self) -> bool:
        """Returns whether any column holds sequences that are padded."""
        spans = (span for client_batches in self.group for span in client_batches.epochs[-1])
        return any(isinstance(column, Sequences) for span in spans for column in span.examples.columns.values())


def _pack_shared(column: Column, span: BatchSpan, spec: columns.ColumnSpec) -> list[PackedTensor]:
    """Packs a shared input. Only a ready-made batch, which is a span by itself, can give it its own length."""
    parts = column.pack(np.array([len(column)]) if len(span.sizes) == 1 else span.sizes)
    if spec.kind != "dense":
        return parts
    return [PackedTensor(values, np.insert(shapes, 0, 1, axis=1)) for values, shapes in parts]


def column_of(span: BatchSpan, name: str, spec: columns.ColumnSpec, real_padding: bool = False) -> Column:
    """Returns one column of a span in the order of its batches, converted to `spec`."""
    column = span.examples.columns.get(name)
    if column is None:  # only some clients have sample weights
        column = Dense(np.ones((span.examples.size, *(size or 1 for size in spec.shape)), spec.dtype))
    if span.order is not None:
        column = column.take(span.order)
    if (given := span.examples.signature.specs.get(name)) is not spec and given != spec:
        column, rank = conversion.to_kind(columns.cast(column, spec.dtype), spec.kind), len(spec.of_rows().shape)
        if isinstance(column, Dense) and column.values.ndim != 1 + rank:
            column = Dense(column.values.reshape(len(column), *(1,) * rank))
    if real_padding and isinstance(column, Sequences) and len(column.values):
        column = dataclasses.replace(column, pad_value=column.values[0])
    return column
