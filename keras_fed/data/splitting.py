"""Splits the examples of one client in two."""

from typing import Any

import numpy as np

from keras_fed.core import seeds
from keras_fed.data import datasets, examples, tf_values
from keras_fed.data.batches.collation import Collation
from keras_fed.data.matching import shared


def split(
    client: Any, data: Any, collation: Collation, nests: examples.Nests, fraction: float, seed: int | None
) -> tuple[Any, Any]:
    """Returns one client's data as (the rest, the fraction held out). Without a seed, the last ones are held out."""
    if collation.is_list_of_examples(data):
        held = _held_out(client, len(data), fraction, seed)
        return [data[i] for i in np.flatnonzero(~held)], [data[i] for i in np.flatnonzero(held)]
    if not datasets.is_dataset(data):
        held = _held_out(client, examples.count_examples(client, data, nests), fraction, seed)
        kept = examples.take(client, data, np.flatnonzero(~held), nests)
        return kept, examples.take(client, data, np.flatnonzero(held), nests)
    batches = list(datasets.batches(client, data))  # once, since a dataset may shuffle anew at every pass
    nests = examples.lists_are_nests([(client, data)])
    counts, whole = _counts(client, batches, nests)
    masks = np.split(_held_out(client, sum(counts), fraction, seed), np.cumsum(counts))

    def take(batch: Any, at: np.ndarray) -> Any:
        def part(array: Any, name: str) -> Any:
            return array if name in whole else examples.take_from_array(array, at)

        return examples.map_data(part, client, batch, nests)

    def side(wanted: bool) -> Any:
        chosen = (np.flatnonzero(mask == wanted) for mask in masks)
        taken = [take(batch, at) for batch, at in zip(batches, chosen, strict=False) if len(at)]
        if datasets.yields_arrays(data):
            return datasets.holding(taken, client, data)
        dataset = tf_values.dataset_of(taken, data.element_spec)
        if classes := datasets.class_names(client, data):
            dataset.class_names = list(classes)
        return dataset

    return side(False), side(True)


def _counts(client: Any, batches: list[Any], nests: examples.Nests) -> tuple[list[int], set[str]]:
    """Returns the number of examples in each batch, and the names of shared inputs, which both sides get whole."""
    counts, whole = [], set[str]()
    for batch in batches:
        lengths = examples.lengths_of(client, batch, nests)
        labels = ("x['y']", "x['sample_weight']") if examples.is_keyed(batch) else ()
        inputs = {name: n for name, n in lengths.items() if name.startswith("x") and not name.startswith(labels)}
        if len(set(inputs.values())) < 2:
            counts.append(examples.common_length(client, lengths))
            continue
        targets = {name: n for name, n in lengths.items() if name not in inputs}
        counts.append(shared.batch_size(client, inputs, targets, tuple))
        whole.update(name for name, n in inputs.items() if n != counts[-1])
    return counts, whole


def _held_out(client: Any, count: int, fraction: float, seed: int | None) -> np.ndarray:
    """Returns a mask of the examples to hold out, which leaves at least one."""
    order = np.arange(count)[::-1] if seed is None else seeds.generator(seed, "split", client).permutation(count)
    held = np.zeros(count, bool)
    held[order[: min(int(count * fraction + 0.5), count - 1)]] = True
    return held
