"""Flattens nested lists and dicts in an order that depends on no framework."""

from collections.abc import Mapping, MappingView, Sequence
from typing import Any


def leaves(nest: Any) -> list[Any]:
    """Returns the values inside nested sequences and mappings. Those of a mapping come in the order of its sorted keys.

    That is the order of `tf.nest`, by which stored descriptions number their parts. `keras.tree` orders an
    `OrderedDict` otherwise, and does not look inside other mappings or `dict.values()`.
    """
    if isinstance(nest, Mapping):
        return leaves([nest[key] for key in sorted(nest)])
    if isinstance(nest, Sequence | MappingView) and not isinstance(nest, str | bytes):
        return [leaf for item in nest for leaf in leaves(item)]  # type: ignore[union-attr]
    return [nest]
