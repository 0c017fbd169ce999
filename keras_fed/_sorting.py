"""A quick stable sort of row numbers."""

import numpy as np


def sort_with_order(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The keys, which are not negative, sorted, and where each came from."""
    bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + bits > 63:
        order = np.argsort(keys, kind="stable")
        return keys[order], order
    packed = keys.astype(np.int64) << bits  # sorting numbers is several times faster than `argsort`
    packed |= np.arange(len(keys))
    packed.sort()
    return packed >> bits, packed & ((1 << bits) - 1)


def is_first(keys: np.ndarray) -> np.ndarray:
    """Which of some sorted keys differ from the one before."""
    first = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=first[1:])
    return first


def unique(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `np.unique(keys, return_inverse=True)`."""
    ordered, order = sort_with_order(keys)
    first = is_first(ordered)
    inverse = np.empty(len(keys), np.int64)
    inverse[order] = first.cumsum() - 1
    return ordered[first], inverse
