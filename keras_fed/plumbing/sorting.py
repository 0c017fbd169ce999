"""A quick stable sort of row numbers."""

import numpy as np

_RADIX_UP_TO = 2**17  # keys; with more, its look-ups miss the cache


def sort_with_order(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sorted keys, and the position that each came from. No key may be negative."""
    bits, key_bits = len(keys).bit_length(), int(keys.max(initial=0)).bit_length()
    if len(keys) <= _RADIX_UP_TO or key_bits + bits > 63:
        order = _radix_order(keys, key_bits)
        return keys.take(order).astype(np.int64, copy=False), order
    packed = keys.astype(np.int64) << bits  # sorting numbers is several times faster than `argsort`
    packed |= np.arange(len(keys))
    packed.sort()
    return packed >> bits, packed & ((1 << bits) - 1)


def _radix_order(keys: np.ndarray, key_bits: int) -> np.ndarray:
    """Returns the stable order of the keys, sorting 16 bits at a time.

    NumPy sorts 16-bit numbers by counting. Its vector sort of wider ones takes three times as long on some CPUs.
    """
    order = np.argsort(keys.astype(np.uint16), kind="stable")
    for shift in range(16, key_bits, 16):
        order = order.take(np.argsort((keys >> shift).astype(np.uint16).take(order), kind="stable"))
    return order


def is_first(keys: np.ndarray) -> np.ndarray:
    """Returns whether each of the sorted keys differs from the one before it."""
    first = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=first[1:])
    return first


def unique(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns what `np.unique(keys, return_inverse=True)` does, for keys that are not negative."""
    ordered, order = sort_with_order(keys)
    first = is_first(ordered)
    inverse = np.empty(len(keys), np.int64)
    inverse[order] = first.cumsum() - 1
    return ordered[first], inverse
