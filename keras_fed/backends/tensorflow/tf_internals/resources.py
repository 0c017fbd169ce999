"""Datasets, hash tables and the other objects of TensorFlow that are neither tensors nor ops."""

from typing import Any

import tensorflow as tf


def default_of(table: Any) -> tf.Tensor:
    """Returns what a hash table gives for an unknown key. Only static tables have a public name for it."""
    return table.default_value if isinstance(table, tf.lookup.StaticHashTable) else table._default_value


def was_batched(dataset: tf.data.Dataset) -> bool | None:
    """Whether the last step of its making that batches or unbatches does the first. None if there is none."""
    kind = type(dataset).__name__
    if "batch" in kind.lower():
        return "Unbatch" not in kind
    sources = dataset._inputs()
    return was_batched(sources[0]) if sources and "FlatMap" not in kind else None


def with_any_batch_size(spec: tf.TypeSpec) -> tf.TypeSpec:
    return spec._unbatch()._batch(None)
