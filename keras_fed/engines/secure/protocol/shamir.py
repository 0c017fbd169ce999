"""Shamir's secret sharing (1979) of 32-byte secrets. Member `i` holds the polynomial's value at `i + 1`."""

import secrets
from collections.abc import Sequence

PRIME = 2**256 + 297
SHARE_BYTES = 33


def split(secret: bytes, holders: Sequence[int], threshold: int) -> list[bytes]:
    """A share for each holder. Any `threshold` of them give the secret, and fewer say nothing of it."""
    coefficients = [*(secrets.randbelow(PRIME) for _ in range(threshold - 1)), int.from_bytes(secret, "big")]
    shares = []
    for holder in holders:
        value = 0
        for coefficient in coefficients:
            value = (value * (holder + 1) + coefficient) % PRIME
        shares.append(value.to_bytes(SHARE_BYTES, "big"))
    return shares


def factors(holders: Sequence[int]) -> list[int]:
    """The Lagrange coefficients at 0, which serve for all secrets that these holders have shares of."""
    found = []
    for holder in holders:
        above = below = 1
        for other in holders:
            if other != holder:
                above, below = above * (other + 1) % PRIME, below * (other - holder) % PRIME
        found.append(above * pow(below, -1, PRIME) % PRIME)
    return found


def combine(shares: Sequence[bytes], lagrange: Sequence[int]) -> bytes:
    """Wrong shares give a wrong secret, not an error."""
    total = sum(int.from_bytes(share, "big") * factor for share, factor in zip(shares, lagrange, strict=True))
    return (total % PRIME).to_bytes(SHARE_BYTES, "big")[1:]
