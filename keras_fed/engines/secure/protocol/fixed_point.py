"""Real numbers as 64-bit integers that add up without overflow, at a scale that the group finds for itself.

An array's *level* is the order of magnitude of its largest entry, in powers of 16. A first sum shows the highest level
among the members and nothing else. The values are then rounded to 62 bits, less what the size of the group needs for
the sum. In a group of 100, that is within 2^-51 of the largest entry that any member has in that array.
"""

import secrets

import numpy as np

_STEP = 4  # bits from one level to the next
_LOWEST = -256  # at level 0, all entries are below 2 to this power
BEYOND = 129  # the level of an array with an entry that is not finite, or at least 2^256


def levels(magnitudes: np.ndarray) -> np.ndarray:
    found = np.clip(-((_LOWEST - np.frexp(magnitudes)[1]) // _STEP), 0, BEYOND) * (magnitudes != 0)
    return np.where(np.isfinite(magnitudes), found, BEYOND).astype(np.int32)


def votes(own_levels: np.ndarray) -> np.ndarray:
    """For each level, `BEYOND` words: random up to that level, and zero above it.

    A sum of words of which any is random is itself random, so it does not show how many members have reached a level.
    """
    reached = (np.arange(BEYOND) < own_levels[:, None]).reshape(-1)
    return random_words(len(reached)) * reached


def highest(summed_votes: np.ndarray) -> np.ndarray:
    reached = summed_votes.reshape(-1, BEYOND) != 0
    return (reached * np.arange(1, BEYOND + 1)).max(axis=1).astype(np.int32)


def random_words(count: int) -> np.ndarray:
    return np.frombuffer(secrets.token_bytes(8 * count), np.uint64)


def encode(values: np.ndarray, level: np.ndarray, members: int) -> np.ndarray:
    """`level` is the group's, for all values or for each. Rounding is towards zero, so that it never raises a norm."""
    if (level == BEYOND).any():
        values = np.where(level == BEYOND, 0, values)
    return np.asarray(np.multiply(values, _scale(level, members), dtype=np.float64)).astype(np.int64).view(np.uint64)


def decode(words: np.ndarray, level: np.ndarray, members: int) -> np.ndarray:
    """NaN where the level is `BEYOND`."""
    return np.asarray(words.view(np.int64) / np.where(level == BEYOND, np.nan, _scale(level, members)))


def _scale(level: np.ndarray, members: int) -> np.ndarray:
    """A power of two, so that whole numbers stay exact."""
    return np.ldexp(1.0, 62 - (members - 1).bit_length() - (_LOWEST + _STEP * level))
