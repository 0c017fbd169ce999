"""Cuts a client's examples into the batches of one round."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from keras_fed.core.task import ALL, Batching
from keras_fed.data import columns
from keras_fed.data.batches import client_batches
from keras_fed.data.batches.client_batches import (
    SPAN_BYTES,
    BatchSpan,
    ClientBatches,
    Epochs,
    data_bytes,
    examples_in,
)
from keras_fed.data.batches.signature import WEIGHT, Signature
from keras_fed.data.batches.spool import Spool
from keras_fed.data.columns import STRING, Dense, starts_of
from keras_fed.data.info import ExampleInfo, ListInfo, classes_of
from keras_fed.data.matching.inputs import Examples
from keras_fed.errors import ArgumentError, DataError
from keras_fed.plumbing import checks

MAX_AMOUNT = 1_000_000  # the most epochs or steps that a client can be asked for in one round
_MAX_STEPS = 100 * MAX_AMOUNT  # the most steps that its epochs can add up to
_ORDER_BYTES = 2**18  # a client's shuffled orders are held in memory up to this size
_MAX_SPOOL_BYTES = 8 * 10**9  # the most that is stored of what a sampler or `collate` has made for one client
_COLUMN_BYTES = 1000  # the Python objects around a column that `collate` has made


class SamplerError(DataError):
    """A built-in sampler cannot work on a client's examples. `Batcher` adds the client's id to the message."""


def checked_amount(name: str, value: Any) -> int:
    """Returns a number of local epochs or steps as an int, or raises if it is not a whole number in range."""
    if checks.whole_number(name, value) > MAX_AMOUNT:
        raise ArgumentError(
            f"`{name}` must be at most {MAX_AMOUNT:,}. Received: {value!r}. Lower it, and train for more rounds."
        )
    return int(value)


@dataclasses.dataclass(slots=True)
class Batcher:
    """Cuts one client's examples into batches, as the arguments of `fit` say."""

    settings: Batching
    round: int = 0

    def orders(self, client: Any, info: Any, seed: int) -> Iterator[tuple[Any, np.ndarray]]:
        """Yields, for pass after pass, the order of the examples (None if unchanged) and the sizes of the batches."""
        count, settings = len(info), self.settings
        batch_size, rng = settings.batch_size or count, np.random.default_rng(seed)
        while settings.sampler is None:
            yield rng.permutation(count) if settings.shuffle and count > 1 else None, even_sizes(count, batch_size)
        while True:
            try:
                yield _checked(client, count, settings.sampler(info, batch_size, rng))
            except SamplerError as error:
                raise DataError(f"Client {client!r}: {error}.") from None

    def of_examples(self, client: Any, examples: Examples, seed: int) -> ClientBatches:
        """Returns the batches of a client whose data is arrays."""
        if not examples.size:
            return ClientBatches(client, [[]], 0, seed)
        examples = self._weighted(client, examples)
        count, settings = examples.size, self.settings
        batch_size, is_plain = settings.batch_size or count, settings.sampler is None
        # The usual case, which a round may meet thousands of times.
        if is_plain and settings.steps is None and settings.by_client is None and self._is_short(examples):
            spans = [
                [BatchSpan(examples, order, even_sizes(count, batch_size))] for order in self._shuffles(count, seed)
            ]
            return ClientBatches(client, spans, count, seed, _all_sizes(count, batch_size, settings.epochs))

        def passes() -> Iterator[list[BatchSpan]]:
            orders = self.orders(client, ExampleInfo(examples, client, self.round), seed)
            return ([BatchSpan(examples, *pair)] if len(pair[1]) else [] for pair in orders)

        return self._of_passes(client, passes, seed, repeatable=is_plain)

    def _is_short(self, examples: Examples) -> bool:
        """Returns whether all epochs are small enough to be held in memory and packed at once."""
        epochs = self.settings.epochs
        return epochs == 1 or (
            epochs * (SPAN_BYTES + 16 * examples.size) <= _ORDER_BYTES
            and epochs * data_bytes(examples, self.settings.batch_size or examples.size) <= client_batches.PIECE_BYTES
        )

    def _shuffles(self, count: int, seed: int) -> list[np.ndarray | None]:
        if not self.settings.shuffle or count == 1:
            return [None] * self.settings.epochs
        rng = np.random.default_rng(seed)
        return [rng.permutation(count) for _ in range(self.settings.epochs)]

    def of_collated(
        self, client: Any, items: Sequence[Any], collate: Callable[[list[Any]], Examples], seed: int
    ) -> ClientBatches:
        """Returns the batches of a client whose single examples are put together by `collate`."""

        def collated(order: Any, sizes: np.ndarray) -> list[BatchSpan]:
            chosen = items if order is None else [items[i] for i in order]
            return self._spans(client, (collate(list(chosen[a:b])) for a, b in itertools.pairwise(starts_of(sizes))))

        if not items:
            return ClientBatches(client, [[]], 0, seed)
        info = ListInfo(items, client, self.round)
        return self._of_passes(
            client, lambda: itertools.starmap(collated, self.orders(client, info, seed)), seed, copies=True
        )

    def of_batches(self, client: Any, batches: Iterable[Examples], seed: int, shuffle: bool = False) -> ClientBatches:
        """Returns the batches of a client whose data is already batched. `shuffle` reorders them in each pass."""
        spans = self._spans(client, batches)
        if self.settings.batch_size == ALL and len(spans) > 1:
            raise DataError(
                f'Client {client!r}: its dataset keeps its own {len(spans)} batches, so batch_size="all" cannot take '
                "effect. Give the client as arrays, or make its dataset one batch."
            )

        def passes() -> Iterator[list[BatchSpan]]:
            rng = np.random.default_rng(seed)
            return ([spans[i] for i in rng.permutation(len(spans))] if shuffle else spans for _ in itertools.count())

        return self._of_passes(client, passes, seed, repeatable=True)

    def _spans(self, client: Any, batches: Iterable[Examples]) -> list[BatchSpan]:
        return [
            BatchSpan(self._weighted(client, batch), None, np.array([batch.size])) for batch in batches if batch.size
        ]

    def _of_passes(
        self,
        client: Any,
        passes: Callable[[], Iterator[list[BatchSpan]]],
        seed: int,
        repeatable: bool = False,
        copies: bool = False,
    ) -> ClientBatches:
        """Takes a client's local epochs, or its local steps as one epoch, from endless passes over its data.

        The client's size is that of a whole pass, however few steps it takes. If its batches are too many to hold, they
        are made again when they are needed, or else stored in a file.

        Args:
            repeatable: Whether each call of `passes` gives the same passes, and these differ only in their order.
            copies: Whether each pass has examples of its own.
        """
        name = "local_epochs" if self.settings.steps is None else "local_steps"
        amount, made = checked_amount(name, self.settings.amount(client)), passes()
        first = next(made)
        batches, size = sum(len(span.sizes) for span in first), examples_in(first)
        count = amount if self.settings.steps is None else -(-amount // (batches or amount))  # of passes
        if count > 1 and count * batches > _MAX_STEPS:
            raise ArgumentError(
                f"Client {client!r}: with `{name}={amount}` it would take {count * batches:,} steps in one round, and "
                f"the limit is {_MAX_STEPS:,}. Lower `{name}`, and train for more rounds."
            )
        packed = count * sum(map(BatchSpan.packed_bytes, first)) if count > 1 else 0
        if copies:
            stored = packed
            is_long = count > 1 and packed + count * sum(map(_object_bytes, first)) > client_batches.PIECE_BYTES
        else:
            stored = count * sum(map(BatchSpan.order_bytes, first)) if count > 1 else 0
            is_long = packed > client_batches.PIECE_BYTES or (count > 2 and stored > _ORDER_BYTES)
        if is_long and repeatable:
            return ClientBatches(
                client, [first], size, seed, is_long=True, replay=lambda: self._epochs(amount, passes())
            )
        if stored > _MAX_SPOOL_BYTES:
            raise ArgumentError(
                f"Client {client!r}: with `{name}={amount}`, the batches that the sampler or `collate` makes for one "
                f"round would take {stored / 1e9:,.1f} GB, and at most {_MAX_SPOOL_BYTES / 1e9:.0f} GB are stored. "
                f"Lower `{name}`, and train for more rounds."
            )

        def measured() -> Iterator[list[BatchSpan]]:
            nonlocal size
            for spans in itertools.chain([first], made):
                size = examples_in(spans) if spans or self.settings.steps is None else size
                yield spans

        if not is_long:
            epochs = [list(epoch) for epoch in self._epochs(amount, measured())]
            return ClientBatches(client, epochs, size, seed)
        spool = Spool(self._epochs(amount, measured()), (span.examples for span in first))
        return ClientBatches(
            client,
            [first],
            size,
            seed,
            is_long=True,
            replay=lambda: (itertools.starmap(BatchSpan, epoch) for epoch in spool.epochs()),
            spool=spool,
        )

    def _epochs(self, amount: int, passes: Iterator[list[BatchSpan]]) -> Epochs:
        """Returns `amount` passes, or one epoch of `amount` batches if the client takes a number of steps."""

        def steps(left: int) -> Iterator[BatchSpan]:
            while left and (spans := next(passes)):
                for span in spans:
                    if left:
                        yield span.first(left)
                    left = max(left - len(span.sizes), 0)

        return itertools.islice(passes, amount) if self.settings.steps is None else [steps(amount)]

    def _weighted(self, client: Any, examples: Examples) -> Examples:
        """Returns the examples with `class_weight` multiplied into their sample weights."""
        if self.settings.class_weight is None:
            return examples
        labels = examples.labels()
        if len(labels) != 1 or not isinstance(labels[0], Dense) or labels[0].values.dtype == STRING:
            raise DataError(
                f"Client {client!r}: `class_weight` needs one dense array of numeric labels. "
                "For several outputs, or a label for each step of a sequence, give sample weights instead."
            )
        classes = classes_of(labels[0].values)
        weights = np.ones(classes.shape, columns.floatx())
        for label, weight in self.settings.class_weight.items():
            weights[classes == label] = weight
        if WEIGHT in examples.columns:
            given = examples.columns[WEIGHT].values
            weights = (weights.T * (given[..., 0] if given.ndim > weights.ndim else given).T).T
        column, old = Dense(weights), examples.signature
        signature = Signature((*old.structure[:2], WEIGHT), {**old.specs, WEIGHT: column.spec()}, client)
        return examples._replace(columns={**examples.columns, WEIGHT: column}, signature=signature)


@functools.lru_cache(maxsize=4096)
def even_sizes(count: int, batch_size: int) -> np.ndarray:
    """Returns the sizes of full batches and of the short one that ends them. The result is shared: do not change it."""
    return np.minimum(batch_size, count - np.arange(0, count, batch_size))


@functools.lru_cache(maxsize=1024)
def _all_sizes(count: int, batch_size: int, epochs: int) -> tuple[int, ...]:
    """Returns `ClientBatches.sizes` for several epochs of even batches."""
    return ((*even_sizes(count, batch_size).tolist(), 0) * epochs)[:-1]


def _object_bytes(span: BatchSpan) -> int:
    return _COLUMN_BYTES * len(span.examples.columns)


def _checked(client: Any, count: int, batches: Any) -> tuple[np.ndarray, np.ndarray]:
    """Checks the batches of indices that a sampler returned, and returns them as one order and the batches' sizes."""
    wanted = f"Return batches of whole numbers from 0 to {count - 1}, such as [[0, 1], [2]]."
    if not isinstance(batches, Iterable):
        raise DataError(f"Client {client!r}: the sampler returned {batches!r}. {wanted}")
    arrays = [array for array in map(np.asarray, batches) if array.size]
    for array in arrays:
        if array.ndim != 1 or array.dtype.kind not in "iu":
            raise DataError(f"Client {client!r}: the sampler returned the batch {array.tolist()!r:.80}. {wanted}")
    order = np.concatenate(arrays or [np.zeros(0, int)], dtype=np.int64, casting="unsafe")
    outside = order[(order < 0) | (order >= count)]
    if len(outside):
        raise DataError(
            f"Client {client!r}: the sampler returned index {outside[0]}, but the client has {count} examples. {wanted}"
        )
    return order, np.array([len(array) for array in arrays], np.int64)
