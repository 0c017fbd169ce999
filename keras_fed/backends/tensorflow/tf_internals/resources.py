"""Reads what TensorFlow keeps private in a hash table."""

from typing import Any

import tensorflow as tf


def default_of(table: Any) -> tf.Tensor:
    """Returns what a hash table gives for an unknown key. Only static tables have a public name for it."""
    return table.default_value if isinstance(table, tf.lookup.StaticHashTable) else table._default_value
