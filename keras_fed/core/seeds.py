"""Randomness as a function of names such as (seed, round, client id), so that there is no state to keep."""

import hashlib
from typing import Any

import numpy as np

_AS_THEY_ARE = {int, str}


def stable_hash(*names: Any) -> int:
    """Returns a 64-bit hash of the names. Unlike `hash`, it is the same in every process."""
    text = repr([*names] if _AS_THEY_ARE.issuperset(map(type, names)) else [*map(_plain, names)])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def generator(*names: Any) -> np.random.Generator:
    """Returns a random generator that is seeded by the names."""
    return np.random.default_rng(stable_hash(*names))


def _plain(name: Any) -> Any:
    if isinstance(name, np.generic):
        return name.item()
    return tuple(map(_plain, name)) if isinstance(name, tuple) else name
