"""What the two sides of one secure sum have in common: its terms, the keys that derive from them, and its messages."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping

import numpy as np

from keras_fed.engines.secure.protocol import primitives, shamir

Arrays = Mapping[str, np.ndarray]

STAGES = ("keys", "shares", "masked", "unmask")  # rounds 0, 1, 2 and 4 of the paper
SEALED_BYTES = 2 * shamir.SHARE_BYTES + primitives.TAG_BYTES
CHECK_BYTES = 8  # of zeros after each vector, which are zeros again only if all masks have cancelled


class Violation(Exception):
    """A message that the protocol does not allow at this point."""


@dataclasses.dataclass(frozen=True)
class Terms:
    """What one sum is. Members are known by their numbers, which are their positions in `members`.

    Attributes:
        label: Says which sum this is, with the round in it.
        threshold: So many shares give a secret, and with fewer members left the sum is given up.
        size: The length of each member's vector.
        word_bytes: The bytes of each of its entries. Sums wrap around.
    """

    label: str
    members: tuple[str, ...]
    threshold: int
    size: int
    word_bytes: int

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"u{self.word_bytes}")

    @property
    def masked_size(self) -> int:
        return self.size + CHECK_BYTES // self.word_bytes

    def key(self, secret: bytes, use: str, *members: int) -> bytes:
        """A key that is bound to these terms, to one use, and to the names of the members that it is for."""
        names = [self.members[number] for number in members]
        return primitives.derive(secret, json.dumps([use, *names]).encode(), salt=self._digest)

    def pair_key(self, pair: primitives.KeyPair, number: int, other: int, public: bytes) -> bytes:
        """That of the mask which the lower of two members adds, and the higher subtracts."""
        return self.key(pair.agree(public), "pairwise mask", min(number, other), max(number, other))

    @functools.cached_property
    def _digest(self) -> bytes:
        return hashlib.sha256(json.dumps(["keras_fed secure sum 1", *dataclasses.astuple(self)]).encode()).digest()


def traffic(members: int, size: int, word_bytes: int) -> tuple[int, int]:
    """The bytes of the arrays that a member gets and sends in one sum, if so many take part to its end."""
    keys, sealed, numbers = 2 * primitives.KEY_BYTES, (members - 1) * SEALED_BYTES, 4 * (3 * members - 1)
    down = members * keys + sealed + numbers
    return down, keys + sealed + size * word_bytes + CHECK_BYTES + members * shamir.SHARE_BYTES


def read(message: Arrays, name: str, dtype: np.dtype | type, *shape: int | None) -> np.ndarray:
    array = message.get(name)
    fits = array is not None and array.ndim == len(shape) and array.dtype == dtype
    if array is None or not fits or any(n not in (None, size) for n, size in zip(shape, array.shape, strict=True)):
        raise Violation(f"{name!r} must be {np.dtype(dtype)} of shape {shape}")
    return array


def read_numbers(message: Arrays, name: str) -> list[int]:
    numbers = read(message, name, np.int32, None).tolist()
    if numbers != sorted(set(numbers)):
        raise Violation(f"{name!r} must be rising numbers of members")
    return numbers


def as_array(pieces: list[bytes], width: int) -> np.ndarray:
    return np.frombuffer(b"".join(pieces), np.uint8).reshape(len(pieces), width)
