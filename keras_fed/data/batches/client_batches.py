"""The batches that one client works through in a round, and how much memory they take."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_fed.core.task import Batching
from keras_fed.data.batches.signature import Signature
from keras_fed.data.batches.spool import Spool
from keras_fed.data.columns import STRING, Column, Dense, Sequences, Sparse, starts_of
from keras_fed.data.matching.inputs import Examples

PIECE_BYTES = 2**24  # a client whose repeated epochs pack to more than this trains in pieces of a quarter of it
SPAN_BYTES = 400  # the Python objects around the arrays of one span
_BATCH_BYTES = 200  # the indexes of one packed batch
_MEASURED_CLIENTS, _MEASURED_TEXTS = 64, 16  # how many are looked at to estimate the size of all
_size = operator.attrgetter("size")


class BatchSpan(NamedTuple):
    """Consecutive batches that are all taken from the same `Examples`."""

    examples: Examples
    order: np.ndarray | None  # the indices of the examples, or None to take them in order
    sizes: np.ndarray

    def first(self, batches: int) -> BatchSpan:
        """Returns the span cut down to its first batches."""
        if batches >= len(self.sizes):  # a single batch may have shared inputs, of which no examples can be taken
            return self
        count = self.sizes[:batches].sum()
        return BatchSpan(
            self.examples, np.arange(count) if self.order is None else self.order[:count], self.sizes[:batches]
        )

    def packed_bytes(self) -> int:
        """Estimates the memory that the batches take once they are packed."""
        share = (self.examples.size if self.order is None else len(self.order)) / self.examples.size
        return int(share * data_bytes(self.examples, int(self.sizes[0]))) + _BATCH_BYTES * len(self.sizes)

    def order_bytes(self) -> int:
        """Estimates the memory of the span itself, without its examples."""
        return SPAN_BYTES + self.sizes.nbytes + (0 if self.order is None else self.order.nbytes)


Epochs = Iterable[Iterable[BatchSpan]]


def data_bytes(examples: Examples, batch_size: int = 1) -> int:
    """Estimates the memory that the examples take as tensors, padded in batches of this size."""
    return sum(_column_bytes(column, batch_size) for column in examples.columns.values())


def _column_bytes(column: Column, batch_size: int) -> int:
    values = column.values
    count, each = values.size, values.itemsize
    if count and values.dtype == STRING:  # an array only points to its texts, but a tensor copies them
        some = values.flat[:: count // _MEASURED_TEXTS + 1]
        each = 32 + sum(map(len, some)) // len(some)
    if type(column) is Dense:
        return count * each
    if count and isinstance(column, Sequences):
        padded = len(column) * (column.length or int(column.lengths().max())) * (count // len(values))
        count = padded if column.length else min(padded, count * batch_size)
    return 8 * len(column) + count * (each + (8 + 8 * len(column.shape) if isinstance(column, Sparse) else 0))


def examples_in(spans: Iterable[BatchSpan]) -> int:
    return sum(int(span.sizes.sum()) for span in spans)


@dataclasses.dataclass(slots=True)
class ClientBatches:
    """The batches that one client works through in one round.

    Attributes:
        epochs: All its batches. If it has a `replay`, only its first pass.
        is_long: Whether it repeats its data so often that it is to span in `pieces`.
        replay: Makes all its epochs again, one span at a time.
        spool: What `replay` reads, if the passes may differ in more than their order.
    """

    client: Any
    epochs: list[list[BatchSpan]]
    size: int  # examples in one pass, which is its weight in the average
    seed: int
    _sizes: tuple[int, ...] | None = dataclasses.field(default=None, repr=False, compare=False)
    is_long: bool = False
    replay: Callable[[], Epochs] | None = None
    spool: Spool | None = None

    def all_epochs(self) -> Epochs:
        return self.epochs if self.replay is None else self.replay()

    def varied_epochs(self) -> Epochs:
        """Returns the client's epochs, without those that only repeat the first in another order."""
        return self.epochs if self.spool is None else self.all_epochs()

    def held_examples(self) -> dict[int, Examples]:
        """Returns the examples that stay in memory, by their `id`."""
        return {id(span.examples): span.examples for epoch in self.epochs for span in epoch}

    def all_examples(self) -> Iterator[Examples]:
        held = self.held_examples()
        yield from held.values()
        yield from (span.examples for epoch in self.varied_epochs() for span in epoch if id(span.examples) not in held)

    def with_examples(self, function: Callable[[Examples], Examples]) -> ClientBatches:
        """Returns the same batches, with `function` applied to the examples that they are taken from."""
        new = {key: function(examples) for key, examples in self.held_examples().items()}

        def replaced(epochs: Epochs) -> Epochs:
            return (
                (span._replace(examples=new.get(id(span.examples)) or function(span.examples)) for span in epoch)
                for epoch in epochs
            )

        replay = None if self.replay is None else lambda: replaced(self.all_epochs())
        return dataclasses.replace(self, epochs=[*map(list, replaced(self.epochs))], replay=replay)

    def packed_bytes(self) -> int:
        """Estimates the memory that the client's batches take in one call of a loop."""
        return PIECE_BYTES if self.is_long else sum(span.packed_bytes() for epoch in self.epochs for span in epoch)

    def pieces(self, one_size: bool = False) -> Iterator[ClientPiece]:
        """Cuts the client's work into pieces of bounded size. With `one_size`, a piece has one size of batch."""
        epochs: list[list[BatchSpan]] = []
        steps, first_step, held, continues, size = 0, 0, 0, False, 0

        def piece() -> ClientPiece:
            return ClientPiece(ClientBatches(self.client, epochs, self.size, self.seed), first_step, continues)

        for epoch in self.all_epochs():
            for i, span in enumerate(itertools.chain.from_iterable(map(_by_size, epoch)) if one_size else epoch):
                if epochs and (held + span.packed_bytes() > PIECE_BYTES // 4 or (one_size and span.sizes[0] != size)):
                    yield piece()
                    epochs, first_step, held, continues = [], steps, 0, i > 0
                if not (i and epochs):
                    epochs.append([])
                epochs[-1].append(span)
                steps, held, size = steps + len(span.sizes), held + span.packed_bytes() + SPAN_BYTES, span.sizes[0]
        yield piece()

    @property
    def sizes(self) -> tuple[int, ...]:
        """The size of each batch, with a 0 between epochs."""
        if self._sizes is None:
            sizes: list[int] = []
            for epoch in self.epochs:
                for span in epoch:
                    sizes += span.sizes.tolist()
                sizes.append(0)
            self._sizes = tuple(sizes[:-1])
        return self._sizes

    def signatures(self) -> list[Signature]:
        held = [span.examples.signature for epoch in self.epochs for span in epoch]
        return held if self.spool is None else held + [examples.signature for examples in self.spool.forms]

    def cost(self) -> int:
        """Estimates how long the client takes: its steps in one epoch, plus the padded length of each batch."""
        total = 1
        for span in self.epochs[-1]:
            padded = [column for column in span.examples.columns.values() if isinstance(column, Sequences)]
            if padded and len(padded[0]) == span.examples.size:  # else they are shared by the examples
                lengths = padded[0].lengths()[slice(None) if span.order is None else span.order]
                total += int(np.maximum.reduceat(lengths, starts_of(span.sizes)[:-1]).sum())
            total += len(span.sizes)
        return total

    def first_batch(self) -> ClientBatches:
        span = self.epochs[-1][0].first(1)
        return ClientBatches(self.client, [[span]], int(span.sizes[0]), self.seed)

    def seen(self) -> int:
        """Returns the number of examples that the client's metrics cover. With `local_steps` it is not `size`."""
        return collections.deque(map(examples_in, self.all_epochs()), maxlen=1)[0]


class ClientPiece(NamedTuple):
    """Consecutive batches of one client."""

    batches: ClientBatches
    first_step: int  # how many steps the client has taken before
    continues: bool  # whether its first epoch is the rest of the previous piece's last


def _by_size(span: BatchSpan) -> Iterator[BatchSpan]:
    """Cuts a span wherever the size of its batches changes."""
    cuts = [0, *(np.flatnonzero(np.diff(span.sizes)) + 1).tolist(), len(span.sizes)]
    if len(cuts) == 2:
        yield span
        return
    starts, order = starts_of(span.sizes), np.arange(span.examples.size) if span.order is None else span.order
    for first, end in itertools.pairwise(cuts):
        yield BatchSpan(span.examples, order[starts[first] : starts[end]], span.sizes[first:end])


def estimated(group: Sequence[ClientBatches], measure: Callable[[ClientBatches], int]) -> int:
    """Estimates the sum of `measure` over the clients from a sample of them, scaled by the number of examples."""
    some = group[:: len(group) // _MEASURED_CLIENTS + 1]
    return sum(map(measure, some)) * sum(map(_size, group)) // max(sum(map(_size, some)), 1)


def held_bytes(client_batches: ClientBatches) -> int:
    """Estimates the memory of a client's examples and orders. A spool counts extra, as few files can be open."""
    spans = [span for epoch in client_batches.epochs for span in epoch]
    in_file = 0 if client_batches.spool is None else max(client_batches.spool.size, PIECE_BYTES // 8)
    data = sum(map(data_bytes, client_batches.held_examples().values()))
    return data + sum(map(BatchSpan.order_bytes, spans[1:])) + in_file


def full_size(group: Sequence[ClientBatches], batching: Batching) -> int:
    """Returns the size of a full batch: that of the clients' datasets if they have one, else `batch_size`."""
    for first, second, *_ in (
        client_batches.epochs[-1] for client_batches in group if len(client_batches.epochs[-1]) > 1
    ):
        if first.examples is not second.examples and first.sizes[0] == second.sizes[0]:
            return int(first.sizes[0])
    return batching.batch_size
