"""Cuts clients' examples into batches, and packs the batches of several clients into a few arrays."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_fed.core.task import ALL, Batching
from keras_fed.data import columns
from keras_fed.data.batches.signature import WEIGHT, Signature
from keras_fed.data.batches.spool import Spool
from keras_fed.data.columns import STRING, Column, Dense, PackedTensor, Sequences, Sparse, starts_of
from keras_fed.data.info import ExampleInfo, ListInfo, classes_of
from keras_fed.data.matching import inputs
from keras_fed.data.matching.inputs import Examples
from keras_fed.errors import ArgumentError, DataError
from keras_fed.plumbing import aligned, checks

MAX_AMOUNT = 1_000_000  # of a client's epochs or steps in one round
_MAX_STEPS = 100 * MAX_AMOUNT  # that its epochs may come to
_MEASURED_CLIENTS, _MEASURED_TEXTS = 64, 16
_PIECE_BYTES = 2**24  # of packed batches. A client that repeats its data beyond this runs in pieces of a quarter
_ORDER_BYTES = 2**18  # of a client's orders of examples. Beyond this they are not held in memory
_MAX_SPOOL_BYTES = 8 * 10**9  # of what a sampler or `collate` has made for one client
_RUN_BYTES, _BATCH_BYTES = 400, 200  # of the objects around a run's arrays, and of a packed batch's indexes
_COLUMN_BYTES = 1000  # of the objects around a column that `collate` has made
_size = operator.attrgetter("size")


class SamplerError(DataError):
    """A built-in sampler cannot work on a client, whose name it does not know."""


class BatchSpan(NamedTuple):
    """Consecutive batches of one `Examples`."""

    examples: Examples
    order: np.ndarray | None  # None: as they stand
    sizes: np.ndarray

    def first(self, batches: int) -> BatchSpan:
        if batches >= len(self.sizes):  # a single batch may have shared inputs, of which no examples can be taken
            return self
        count = self.sizes[:batches].sum()
        return BatchSpan(
            self.examples, np.arange(count) if self.order is None else self.order[:count], self.sizes[:batches]
        )

    def packed_bytes(self) -> int:
        share = (self.examples.size if self.order is None else len(self.order)) / self.examples.size
        return int(share * _data_bytes(self.examples, int(self.sizes[0]))) + _BATCH_BYTES * len(self.sizes)

    def order_bytes(self) -> int:
        return _RUN_BYTES + self.sizes.nbytes + (0 if self.order is None else self.order.nbytes)


Epochs = Iterable[Iterable[BatchSpan]]


def _data_bytes(examples: Examples, batch_size: int = 1) -> int:
    """About what they take as tensors, in batches of this size."""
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


def _object_bytes(run: BatchSpan) -> int:
    return _COLUMN_BYTES * len(run.examples.columns)


def checked_amount(name: str, value: Any) -> int:
    """Checks a number of local epochs or steps."""
    if checks.whole_number(name, value) > MAX_AMOUNT:
        raise ArgumentError(
            f"`{name}` must be at most {MAX_AMOUNT:,}. Received: {value!r}. Lower it, and train for more rounds."
        )
    return int(value)


def _examples_in(runs: Iterable[BatchSpan]) -> int:
    return sum(int(run.sizes.sum()) for run in runs)


@dataclasses.dataclass(slots=True)
class ClientBatches:
    """The batches that one client works through in one round.

    Attributes:
        epochs: All its batches. If it has a `replay`, only its first pass.
        is_long: Whether it repeats its data so often that it is to run in `pieces`.
        replay: Makes all its epochs again, one run at a time.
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
        """Its epochs, less those that just repeat the first in another order."""
        return self.epochs if self.spool is None else self.all_epochs()

    def held_examples(self) -> dict[int, Examples]:
        """Those that stay in memory, by their `id`."""
        return {id(run.examples): run.examples for epoch in self.epochs for run in epoch}

    def all_examples(self) -> Iterator[Examples]:
        held = self.held_examples()
        yield from held.values()
        yield from (run.examples for epoch in self.varied_epochs() for run in epoch if id(run.examples) not in held)

    def with_examples(self, function: Callable[[Examples], Examples]) -> ClientBatches:
        """The same batches of other values."""
        new = {key: function(examples) for key, examples in self.held_examples().items()}

        def replaced(epochs: Epochs) -> Epochs:
            return (
                (run._replace(examples=new.get(id(run.examples)) or function(run.examples)) for run in epoch)
                for epoch in epochs
            )

        replay = None if self.replay is None else lambda: replaced(self.all_epochs())
        return dataclasses.replace(self, epochs=[*map(list, replaced(self.epochs))], replay=replay)

    def packed_bytes(self) -> int:
        """What its batches take in one call."""
        return _PIECE_BYTES if self.is_long else sum(run.packed_bytes() for epoch in self.epochs for run in epoch)

    def pieces(self, one_size: bool = False) -> Iterator[ClientPiece]:
        """Cuts its work into parts of bounded size. With `one_size`, all batches of a part are equally large."""
        epochs: list[list[BatchSpan]] = []
        steps, first_step, held, continues, size = 0, 0, 0, False, 0

        def piece() -> ClientPiece:
            return ClientPiece(ClientBatches(self.client, epochs, self.size, self.seed), first_step, continues)

        for epoch in self.all_epochs():
            for i, run in enumerate(itertools.chain.from_iterable(map(_by_size, epoch)) if one_size else epoch):
                if epochs and (held + run.packed_bytes() > _PIECE_BYTES // 4 or (one_size and run.sizes[0] != size)):
                    yield piece()
                    epochs, first_step, held, continues = [], steps, 0, i > 0
                if not (i and epochs):
                    epochs.append([])
                epochs[-1].append(run)
                steps, held, size = steps + len(run.sizes), held + run.packed_bytes() + _RUN_BYTES, run.sizes[0]
        yield piece()

    @property
    def sizes(self) -> tuple[int, ...]:
        """Those of its batches, with a 0 between epochs."""
        if self._sizes is None:
            sizes: list[int] = []
            for epoch in self.epochs:
                for run in epoch:
                    sizes += run.sizes.tolist()
                sizes.append(0)
            self._sizes = tuple(sizes[:-1])
        return self._sizes

    def signatures(self) -> list[Signature]:
        held = [run.examples.signature for epoch in self.epochs for run in epoch]
        return held if self.spool is None else held + [examples.signature for examples in self.spool.forms]

    def cost(self) -> int:
        """A measure of the time that it takes: its steps, each counted as often as its sequences are long."""
        total = 1
        for run in self.epochs[-1]:
            padded = [column for column in run.examples.columns.values() if isinstance(column, Sequences)]
            if padded and len(padded[0]) == run.examples.size:  # else they are shared by the examples
                lengths = padded[0].lengths()[slice(None) if run.order is None else run.order]
                total += int(np.maximum.reduceat(lengths, starts_of(run.sizes)[:-1]).sum())
            total += len(run.sizes)
        return total

    def first_batch(self) -> ClientBatches:
        run = self.epochs[-1][0].first(1)
        return ClientBatches(self.client, [[run]], int(run.sizes[0]), self.seed)

    def seen(self) -> int:
        """The examples that its metrics cover. That differs from `size` if it takes a fixed number of steps."""
        return collections.deque(map(_examples_in, self.all_epochs()), maxlen=1)[0]


class ClientPiece(NamedTuple):
    """Consecutive batches of one client."""

    batches: ClientBatches
    first_step: int  # how many steps the client has taken before
    continues: bool  # whether its first epoch is the rest of the previous piece's last


def _by_size(run: BatchSpan) -> Iterator[BatchSpan]:
    """Cuts a run wherever the size of its batches changes."""
    cuts = [0, *(np.flatnonzero(np.diff(run.sizes)) + 1).tolist(), len(run.sizes)]
    if len(cuts) == 2:
        yield run
        return
    starts, order = starts_of(run.sizes), np.arange(run.examples.size) if run.order is None else run.order
    for first, end in itertools.pairwise(cuts):
        yield BatchSpan(run.examples, order[starts[first] : starts[end]], run.sizes[first:end])


@dataclasses.dataclass(slots=True)
class Batcher:
    """Cuts one client's examples into batches, as the arguments of `fit` say."""

    settings: Batching
    round: int = 0

    def orders(self, client: Any, info: Any, seed: int) -> Iterator[tuple[Any, np.ndarray]]:
        """For each pass, without end: the examples' order, or None if they keep theirs, and the batches' sizes."""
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
        if not examples.size:
            return ClientBatches(client, [[]], 0, seed)
        examples = self._weighted(client, examples)
        count, settings = examples.size, self.settings
        batch_size, is_plain = settings.batch_size or count, settings.sampler is None
        # The usual case, which a round may meet thousands of times.
        if is_plain and settings.steps is None and settings.by_client is None and self._is_short(examples):
            runs = [
                [BatchSpan(examples, order, even_sizes(count, batch_size))] for order in self._shuffles(count, seed)
            ]
            return ClientBatches(client, runs, count, seed, _all_sizes(count, batch_size, settings.epochs))

        def passes() -> Iterator[list[BatchSpan]]:
            orders = self.orders(client, ExampleInfo(examples, client, self.round), seed)
            return ([BatchSpan(examples, *pair)] if len(pair[1]) else [] for pair in orders)

        return self._taken(client, passes, seed, repeatable=is_plain)

    def _is_short(self, examples: Examples) -> bool:
        epochs = self.settings.epochs
        return epochs == 1 or (
            epochs * (_RUN_BYTES + 16 * examples.size) <= _ORDER_BYTES
            and epochs * _data_bytes(examples, self.settings.batch_size or examples.size) <= _PIECE_BYTES
        )

    def _shuffles(self, count: int, seed: int) -> list[np.ndarray | None]:
        if not self.settings.shuffle or count == 1:
            return [None] * self.settings.epochs
        rng = np.random.default_rng(seed)
        return [rng.permutation(count) for _ in range(self.settings.epochs)]

    def of_collated(
        self, client: Any, items: Sequence[Any], collate: Callable[[list[Any]], Examples], seed: int
    ) -> ClientBatches:
        """For single examples, which `collate` puts together."""

        def collated(order: Any, sizes: np.ndarray) -> list[BatchSpan]:
            chosen = items if order is None else [items[i] for i in order]
            return self._runs(client, (collate(list(chosen[a:b])) for a, b in itertools.pairwise(starts_of(sizes))))

        if not items:
            return ClientBatches(client, [[]], 0, seed)
        info = ListInfo(items, client, self.round)
        return self._taken(
            client, lambda: itertools.starmap(collated, self.orders(client, info, seed)), seed, copies=True
        )

    def of_batches(self, client: Any, batches: Iterable[Examples], seed: int, shuffle: bool = False) -> ClientBatches:
        """For data that comes in batches of its own. With `shuffle`, each pass takes them in another order."""
        runs = self._runs(client, batches)
        if self.settings.batch_size == ALL and len(runs) > 1:
            raise DataError(
                f'Client {client!r}: its dataset keeps its own {len(runs)} batches, so batch_size="all" cannot take '
                "effect. Give the client as arrays, or make its dataset one batch."
            )

        def passes() -> Iterator[list[BatchSpan]]:
            rng = np.random.default_rng(seed)
            return ([runs[i] for i in rng.permutation(len(runs))] if shuffle else runs for _ in itertools.count())

        return self._taken(client, passes, seed, repeatable=True)

    def _runs(self, client: Any, batches: Iterable[Examples]) -> list[BatchSpan]:
        return [
            BatchSpan(self._weighted(client, batch), None, np.array([batch.size])) for batch in batches if batch.size
        ]

    def _taken(
        self,
        client: Any,
        passes: Callable[[], Iterator[list[BatchSpan]]],
        seed: int,
        repeatable: bool = False,
        copies: bool = False,
    ) -> ClientBatches:
        """The client's epochs, or its steps as one epoch. Its size is that of a whole pass, however far it goes.

        Args:
            repeatable: Whether each call of `passes` gives the same passes, and these differ only in their order.
            copies: Whether each pass has examples of its own.
        """
        name = "local_epochs" if self.settings.steps is None else "local_steps"
        amount, made = checked_amount(name, self.settings.amount(client)), passes()
        first = next(made)
        batches, size = sum(len(run.sizes) for run in first), _examples_in(first)
        count = amount if self.settings.steps is None else -(-amount // (batches or amount))  # of passes
        if count > 1 and count * batches > _MAX_STEPS:
            raise ArgumentError(
                f"Client {client!r}: with `{name}={amount}` it would take {count * batches:,} steps in one round, and "
                f"the limit is {_MAX_STEPS:,}. Lower `{name}`, and train for more rounds."
            )
        packed = count * sum(map(BatchSpan.packed_bytes, first)) if count > 1 else 0
        if copies:
            stored = packed
            is_long = count > 1 and packed + count * sum(map(_object_bytes, first)) > _PIECE_BYTES
        else:
            stored = count * sum(map(BatchSpan.order_bytes, first)) if count > 1 else 0
            is_long = packed > _PIECE_BYTES or (count > 2 and stored > _ORDER_BYTES)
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
            for runs in itertools.chain([first], made):
                size = _examples_in(runs) if runs or self.settings.steps is None else size
                yield runs

        if not is_long:
            epochs = [list(epoch) for epoch in self._epochs(amount, measured())]
            return ClientBatches(client, epochs, size, seed)
        spool = Spool(self._epochs(amount, measured()), (run.examples for run in first))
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
        def steps(left: int) -> Iterator[BatchSpan]:
            while left and (runs := next(passes)):
                for run in runs:
                    if left:
                        yield run.first(left)
                    left = max(left - len(run.sizes), 0)

        return itertools.islice(passes, amount) if self.settings.steps is None else [steps(amount)]

    def _weighted(self, client: Any, examples: Examples) -> Examples:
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


def estimated(group: Sequence[ClientBatches], measure: Callable[[ClientBatches], int]) -> int:
    """The sum of `measure` over the clients. Of many clients, some stand for all."""
    some = group[:: len(group) // _MEASURED_CLIENTS + 1]
    return sum(map(measure, some)) * sum(map(_size, group)) // max(sum(map(_size, some)), 1)


def held_bytes(client_batches: ClientBatches) -> int:
    """What a client's examples and their orders take. A file counts for much, since few can be open at once."""
    runs = [run for epoch in client_batches.epochs for run in epoch]
    in_file = 0 if client_batches.spool is None else max(client_batches.spool.size, _PIECE_BYTES // 8)
    data = sum(map(_data_bytes, client_batches.held_examples().values()))
    return data + sum(map(BatchSpan.order_bytes, runs[1:])) + in_file


def full_size(group: Sequence[ClientBatches], batching: Batching) -> int:
    """The size of a full batch, which for a dataset is its own."""
    for first, second, *_ in (
        client_batches.epochs[-1] for client_batches in group if len(client_batches.epochs[-1]) > 1
    ):
        if first.examples is not second.examples and first.sizes[0] == second.sizes[0]:
            return int(first.sizes[0])
    return batching.batch_size


@functools.lru_cache(maxsize=4096)
def even_sizes(count: int, batch_size: int) -> np.ndarray:
    """Full batches, then the rest."""
    return np.minimum(batch_size, count - np.arange(0, count, batch_size))


@functools.lru_cache(maxsize=1024)
def _all_sizes(count: int, batch_size: int, epochs: int) -> tuple[int, ...]:
    return ((*even_sizes(count, batch_size).tolist(), 0) * epochs)[:-1]


def _checked(client: Any, count: int, batches: Any) -> tuple[np.ndarray, np.ndarray]:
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


@dataclasses.dataclass(frozen=True)
class PackedBatches:
    """The batches of several clients, one after the other."""

    group: Sequence[ClientBatches]
    parts: list[PackedTensor]
    sizes: np.ndarray  # examples in each batch
    epoch_starts: np.ndarray  # the first batch of each epoch of each client, and the end
    first_step: int = 0  # as for a `ClientPiece`

    @classmethod
    def pack(
        cls, group: Sequence[ClientBatches], signature: Signature, names: Collection[str], real_padding: bool = False
    ) -> PackedBatches:
        """Packs the named columns. With `real_padding`, sequences are padded with one of their client's own values."""
        each = [c.epochs if c.replay is None else [*map(list, c.replay())] for c in group]
        most = max(map(len, each))  # all clients of a call need as many epochs, so some begin with empty ones
        epochs = [epoch for own in each for epoch in (own if len(own) == most else [[]] * (most - len(own)) + own)]
        runs = [run for epoch in epochs for run in epoch]
        sizes, parts = np.concatenate([run.sizes for run in runs]), []
        for name, spec in signature.specs.items():
            if name not in names:
                continue
            taken = [_column(run, name, spec, real_padding) for run in runs]
            if spec.shared:
                packed = [_pack_shared(column, run, spec) for column, run in zip(taken, runs, strict=True)]
                parts += [PackedTensor.join(list(same)) for same in zip(*packed, strict=True)]
            elif spec.kind == "dense" and None not in spec.shape and all(type(column) is Dense for column in taken):
                parts += Dense(aligned.joined([column.values for column in taken])).pack(sizes)
            else:
                packed = [column.pack(run.sizes) for column, run in zip(taken, runs, strict=True)]
                parts += [PackedTensor.join(list(same)) for same in zip(*packed, strict=True)]
        return cls(group, parts, sizes, starts_of([sum(len(run.sizes) for run in epoch) for epoch in epochs]))

    @property
    def epochs(self) -> int:
        """Of each client."""
        return (len(self.epoch_starts) - 1) // len(self.group)

    def client_starts(self) -> np.ndarray:
        """The first batch of each client, and the end."""
        return self.epoch_starts[:: self.epochs]

    def seeds(self) -> np.ndarray:
        """Each client's, as TensorFlow takes it."""
        return np.array([client_batches.seed >> 1 for client_batches in self.group], np.int64)

    def of_client(self, number: int) -> PackedBatches:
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

    def tensors(self, number: int) -> list[tf.Tensor]:
        """The parts of one batch."""
        tensors = []
        for values, shapes in self.parts:
            start, shape = shapes[:number].prod(axis=1).sum(), shapes[number]
            part = values[start : start + shape.prod()].reshape(shape)
            tensors.append(tf.constant(part, tf.string if part.dtype == STRING else None))
        return tensors

    def is_padded(self) -> bool:
        runs = (run for client_batches in self.group for run in client_batches.epochs[-1])
        return any(isinstance(column, Sequences) for run in runs for column in run.examples.columns.values())


def _pack_shared(column: Column, run: BatchSpan, spec: columns.ColumnSpec) -> list[PackedTensor]:
    """Only a ready-made batch, which is a run by itself, can have another length than its examples."""
    parts = column.pack(np.array([len(column)]) if len(run.sizes) == 1 else run.sizes)
    if spec.kind != "dense":
        return parts
    return [PackedTensor(values, np.insert(shapes, 0, 1, axis=1)) for values, shapes in parts]


def _column(run: BatchSpan, name: str, spec: columns.ColumnSpec, real_padding: bool) -> Column:
    column = run.examples.columns.get(name)
    if column is None:  # only some clients have sample weights
        column = Dense(np.ones((run.examples.size, *(size or 1 for size in spec.shape)), spec.dtype))
    if run.order is not None:
        column = column.take(run.order)
    if (given := run.examples.signature.specs.get(name)) is not spec and given != spec:
        column, rank = inputs.to_kind(columns.cast(column, spec.dtype), spec.kind), len(spec.of_rows().shape)
        if isinstance(column, Dense) and column.values.ndim != 1 + rank:
            column = Dense(column.values.reshape(len(column), *(1,) * rank))
    if real_padding and isinstance(column, Sequences) and len(column.values):
        column = dataclasses.replace(column, pad_value=column.values[0])
    return column
