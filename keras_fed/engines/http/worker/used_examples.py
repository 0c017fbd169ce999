"""Counts the distinct examples that a task really uses, from the batches that it is about to run."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Iterator

import numpy as np

from keras_fed.core.task import Batching
from keras_fed.data.batches.batching import Batcher
from keras_fed.data.batches.client_batches import BatchSpan, ClientBatches
from keras_fed.data.batches.signature import WEIGHT
from keras_fed.data.clients import Clients
from keras_fed.data.columns import Dense
from keras_fed.data.datasets import is_dataset
from keras_fed.data.info import ListInfo
from keras_fed.data.matching.inputs import Examples

_NEGLIGIBLE = 1e-3  # examples below this share of the heaviest one's weight do not count, as if they weighed 0
# If some examples each weigh `_GAP` times any other, and have `_SHARE` of all the weight, only they count.
_GAP, _SHARE = 100, 0.9


def count(batches: ClientBatches, clients: Clients, batching: Batching, round_index: int = 0) -> int:
    """Returns the number of distinct examples in the epoch that has the fewest.

    Each epoch must have enough, since the metrics that are sent are those of a single epoch.
    """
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
        elif len(given):  # `collate` adds or drops examples, so assume that the most repeated one was kept
            copies = int(np.bincount(given).max())
            counts.append(min(_count(given, np.ones(len(given))), _count(numbers, weights) // copies))
    return min(counts)


def _given(batches: ClientBatches, items: ListInfo, batching: Batching) -> Iterator[np.ndarray]:
    """Yields, for each epoch, the numbers of the items that `collate` got."""
    passes = (
        np.split(np.arange(sizes.sum()) if order is None else order, sizes.cumsum()[:-1])
        for order, sizes in Batcher(batching).orders(batches.client, items, batches.seed)
    )
    if batching.steps:
        return iter([np.concatenate(list(itertools.islice(itertools.chain.from_iterable(passes), batching.steps)))])
    return map(np.concatenate, passes)


def _count(numbers: np.ndarray, weights: np.ndarray) -> int:
    """Counts the examples whose weight matters. One that occurs several times has the sum of its weights."""
    totals = np.sort(np.bincount(numbers, weights))[::-1]
    totals = totals[(totals > 0) & (totals >= _NEGLIGIBLE * totals.max(initial=0))]
    (cuts,) = np.nonzero((totals[:-1] >= _GAP * totals[1:]) & (totals.cumsum()[:-1] >= _SHARE * totals.sum()))
    return int(cuts[0]) + 1 if len(cuts) else len(totals)


def _used(runs: Iterable[BatchSpan], held: Container[int]) -> tuple[np.ndarray, np.ndarray]:
    """Returns, for each place in an epoch's batches, a number that identifies its example, and its weight."""
    numbers, weights = [np.zeros(0, np.int64)], [np.zeros(0)]
    firsts: dict[int, int] = {}  # by `id` of an `Examples`, the number of its first example
    total = 0
    for run in runs:
        if id(run.examples) not in firsts or id(run.examples) not in held:  # a freed object's `id` recurs
            firsts[id(run.examples)] = total
            total += run.examples.size
        order = np.arange(run.sizes.sum()) if run.order is None else run.order
        numbers.append(firsts[id(run.examples)] + order)
        weights.append(_weights(run.examples)[order])
    return np.concatenate(numbers), np.concatenate(weights)


def _weights(examples: Examples) -> np.ndarray:
    """Returns each example's sample weight times class weight. Of several, for steps or outputs, the largest."""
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
