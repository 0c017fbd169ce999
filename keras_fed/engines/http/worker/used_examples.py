"""Counts the distinct examples that a task really uses, from the batches that it is about to run."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Iterator

import numpy as np

from keras_fed.core.task import Batching
from keras_fed.data.batches.batching import Batcher, BatchSpan, ClientBatches
from keras_fed.data.batches.signature import WEIGHT
from keras_fed.data.clients import Clients
from keras_fed.data.columns import Dense
from keras_fed.data.datasets import is_dataset
from keras_fed.data.info import ListInfo
from keras_fed.data.matching.inputs import Examples

_NEGLIGIBLE = 1e-3  # of the heaviest example's weight. Else a weight of 1e-30 would pass where one of 0 does not
_GAP, _SHARE = 100, 0.9  # examples that each weigh so many times any other, and so much of the whole, hide the others


def count(batches: ClientBatches, clients: Clients, batching: Batching, round_index: int = 0) -> int:
    """That of the epoch with the fewest, since the metrics that leave are those of a single epoch."""
    held = batches.held_examples()
    epochs = (_used(runs, held) for runs in batches.varied_epochs())
    data = None if clients._collation.collate is None else clients[batches.client]
    if data is None or is_dataset(data):
        return min(_count(numbers, weights) for numbers, weights in epochs if len(numbers))

    # `collate` makes new examples for each batch, so a repeat shows only in what it was given.
    items = ListInfo(clients._collation.single_examples(batches.client, data), batches.client, round_index)
    counts = []
    for (numbers, weights), given in zip(epochs, _given(batches, items, batching), strict=False):
        if len(given) and len(given) == len(numbers):
            counts.append(_count(given, weights))
        elif len(given):  # it adds or drops examples, so each that has a weight may be a copy of the most repeated
            copies = int(np.bincount(given).max())
            counts.append(min(_count(given, np.ones(len(given))), _count(numbers, weights) // copies))
    return min(counts)


def _given(batches: ClientBatches, items: ListInfo, batching: Batching) -> Iterator[np.ndarray]:
    """For each epoch, the numbers of the items that `collate` got."""
    passes = (
        np.split(np.arange(sizes.sum()) if order is None else order, sizes.cumsum()[:-1])
        for order, sizes in Batcher(batching).orders(batches.client, items, batches.seed)
    )
    if batching.steps:
        return iter([np.concatenate(list(itertools.islice(itertools.chain.from_iterable(passes), batching.steps)))])
    return map(np.concatenate, passes)


def _count(numbers: np.ndarray, weights: np.ndarray) -> int:
    """An example that comes several times has the sum of its weights."""
    totals = np.sort(np.bincount(numbers, weights))[::-1]
    totals = totals[(totals > 0) & (totals >= _NEGLIGIBLE * totals.max(initial=0))]
    (cuts,) = np.nonzero((totals[:-1] >= _GAP * totals[1:]) & (totals.cumsum()[:-1] >= _SHARE * totals.sum()))
    return int(cuts[0]) + 1 if len(cuts) else len(totals)


def _used(runs: Iterable[BatchSpan], held: Container[int]) -> tuple[np.ndarray, np.ndarray]:
    """For each place in an epoch's batches: a number that stands for its example, and that example's weight."""
    numbers, weights = [np.zeros(0, np.int64)], [np.zeros(0)]
    firsts: dict[int, int] = {}  # by `id` of an `Examples`, the number of its first example
    total = 0
    for run in runs:
        if id(run.examples) not in firsts or id(run.examples) not in held:  # another's `id` may be used again
            firsts[id(run.examples)] = total
            total += run.examples.size
        order = np.arange(run.sizes.sum()) if run.order is None else run.order
        numbers.append(firsts[id(run.examples)] + order)
        weights.append(_weights(run.examples)[order])
    return np.concatenate(numbers), np.concatenate(weights)


def _weights(examples: Examples) -> np.ndarray:
    """Sample weights times class weights. An example with several, for its steps or outputs, has the largest."""
    columns = [column for name, column in examples.columns.items() if name.startswith(WEIGHT)]
    if not columns:
        return np.ones(examples.size)
    largest = np.zeros(examples.size)
    for column in columns:
        owners = np.arange(examples.size)
        if not isinstance(column, Dense):
            owners = np.repeat(owners, column.lengths())
        values = np.abs(column.values.astype(np.float64))
        np.maximum.at(largest, owners, values.max(axis=tuple(range(1, values.ndim)), initial=0))
    return largest
