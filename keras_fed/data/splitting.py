"""Splits the examples of one client in two."""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_fed.backends.tensorflow import tf_internals
from keras_fed.core import seeds
from keras_fed.data import datasets, examples
from keras_fed.data.batches.collation import Collation
from keras_fed.data.matching import shared


def split(
    client: Any, data: Any, collation: Collation, nests: examples.Nests, fraction: float, seed: int | None
) -> tuple[Any, Any]:
    """(the rest, the fraction held out): at random, or without a seed the last ones."""
    if collation.is_list_of_examples(data):
        held = _held_out(client, len(data), fraction, seed)
        return [data[i] for i in np.flatnonzero(~held)], [data[i] for i in np.flatnonzero(held)]
    if not isinstance(data, datasets.DATASETS):
        held = _held_out(client, examples.count_examples(client, data, nests), fraction, seed)
        return examples.take(client, data, np.flatnonzero(~held), nests), examples.take(
            client, data, np.flatnonzero(held), nests
        )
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
        if isinstance(data, datasets.PyDataset):
            return datasets.ReadPyDataset(taken, datasets.class_names(client, data))
        spec = tf.nest.map_structure(tf_internals.with_any_batch_size, data.element_spec)
        dataset = tf.data.Dataset.from_generator(lambda: iter(taken), output_signature=spec)
        if classes := datasets.class_names(client, data):
            dataset.class_names = list(classes)
        return dataset

    return side(False), side(True)


def _counts(client: Any, batches: list[Any], nests: examples.Nests) -> tuple[list[int], set[str]]:
    """The number of examples in each batch, and the inputs that examples share, which both sides get whole."""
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
    order = np.arange(count)[::-1] if seed is None else seeds.generator(seed, "split", client).permutation(count)
    held = np.zeros(count, bool)
    held[order[: min(int(count * fraction + 0.5), count - 1)]] = True
    return held
