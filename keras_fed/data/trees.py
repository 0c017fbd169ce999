"""Walks nests of dicts, tuples and lists by the rules of `tf.nest`, without TensorFlow or Keras.

The entries of any mapping come in the order of their sorted keys, and None is a leaf. Stored digests depend on this.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

_LEAVES = str, bytes, np.ndarray, int, float, type(None)  # the usual ones, which are quick to rule out


def is_nested(value: Any) -> bool:
    return not isinstance(value, _LEAVES) and isinstance(value, Mapping | Sequence)


def flatten(nest: Any) -> list[Any]:
    """Returns the leaves of a nest."""
    if not is_nested(nest):
        return [nest]
    items = [nest[key] for key in sorted(nest)] if isinstance(nest, Mapping) else nest
    return [leaf for item in items for leaf in flatten(item)]


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """Returns a nest of the same types with `function(leaf)` in place of each leaf. Dicts keep their order."""
    if isinstance(nest, dict):
        return type(nest)({key: map_leaves(function, item) for key, item in nest.items()})
    if isinstance(nest, tuple | list):
        items = [map_leaves(function, item) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    return function(nest)
