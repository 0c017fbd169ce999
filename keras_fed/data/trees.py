"""Walks nests of dicts, tuples and lists by the rules of `tf.nest`, without TensorFlow or Keras.

The entries of any mapping come in the order of their sorted keys, and None is a leaf. Stored digests depend on this.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

_LEAVES = str, bytes, np.ndarray, int, float, type(None)  # the usual ones, which are quick to rule out


def is_nested(value: Any) -> bool:
    if isinstance(value, _LEAVES):
        return False
    return isinstance(value, Mapping | Sequence) or hasattr(type(value), "__attrs_attrs__")


def flatten(nest: Any) -> list[Any]:
    """Returns the leaves of a nest."""
    if not is_nested(nest):
        return [nest]
    if isinstance(nest, Mapping):
        nest = [nest[key] for key in sorted(nest)]
    elif not isinstance(nest, Sequence):  # an instance of an attrs class
        nest = [getattr(nest, field.name) for field in type(nest).__attrs_attrs__]
    return [leaf for item in nest for leaf in flatten(item)]


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """Returns a nest of the same types with `function(leaf)` in place of each leaf. Dicts keep their order."""
    if isinstance(nest, Mapping):
        kind = type(nest) if isinstance(nest, dict) and not isinstance(nest, collections.defaultdict) else dict
        return kind({key: map_leaves(function, item) for key, item in nest.items()})
    if isinstance(nest, tuple | list):
        items = [map_leaves(function, item) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    return function(nest)
