"""Random numbers that cannot be predicted from others: the key stream of AES in counter mode."""

import collections
import hmac
import math
import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_fed.core import seeds
from keras_fed.core.rows import Rows, as_matrix
from keras_fed.core.update import Change, values_of
from keras_fed.errors import require
from keras_fed.privacy.ledger import Ledger

_BLOCK_PAIRS = 2**15  # how many pairs of normal numbers are made at a time, so that they stay in the cache
_TOLERANCE = 1e-4


def library() -> Any:
    return require("cryptography.hazmat.primitives.ciphers", "privacy", "Privacy")


class SecretRandom:
    """A cryptographic generator. Two that have the same 32-byte key give the same numbers."""

    def __init__(self, key: bytes) -> None:
        ciphers = library()
        self._stream = ciphers.Cipher(ciphers.algorithms.AES(key), ciphers.modes.CTR(bytes(16))).encryptor()

    def _words(self, count: int, dtype: str) -> np.ndarray:
        return np.frombuffer(self._stream.update(bytes(count * np.dtype(dtype).itemsize)), dtype)

    def coins(self, count: int, chance: float) -> np.ndarray:
        """Returns independent booleans, each True with this chance."""
        return (self._words(count, "<u8") >> 11) < chance * 2**53

    def normal(self, shape: tuple[int, ...], deviation: float) -> np.ndarray:
        """Returns Gaussian noise by the Box-Muller transform. With 63 bits, its tails pass nine deviations."""
        size = math.prod(shape)
        pairs = np.empty((2, (size + 1) // 2), np.float32)
        for start in range(0, pairs.shape[1], _BLOCK_PAIRS):
            block = pairs[:, start : start + _BLOCK_PAIRS]
            words = self._words(block.shape[1], "<i8").astype(np.float32)
            uniform = np.abs(words + np.float32(0.5)) * np.float32(2**-63)
            radius = np.sqrt(-2 * np.log(uniform)) * np.float32(deviation)
            angle = self._words(block.shape[1], "<i4").astype(np.float32) * np.float32(np.pi / 2**31)
            np.multiply(radius, np.cos(angle), out=block[0])
            np.multiply(radius, np.sin(angle), out=block[1])
        return pairs.reshape(-1)[:size].reshape(shape)


class Generators:
    """Makes a generator for each use: from the user's `key`, or without one from the operating system's randomness."""

    def __init__(self, key: bytes | str | int | None, ledger: Ledger) -> None:
        self._key, self._ledger = key, ledger
        self._attempts: collections.Counter[tuple[str, int]] = collections.Counter()

    def new(self, purpose: str, round_index: int) -> SecretRandom:
        """Returns a new generator. With a key, a resumed run draws as it would have, but a retried round does not."""
        if self._key is None:
            return SecretRandom(secrets.token_bytes(32))
        self._attempts[purpose, round_index] += 1
        return SecretRandom(self._secret(self._use(purpose, round_index, self._attempts[purpose, round_index])))

    def claim(self, purpose: str, round_index: int, values: Mapping[Any, Change], deviation: float, unit: float) -> int:
        """Makes sure that the next generator's noise was never added to other values, where a difference cancels it.

        If it was, the run moves on to another branch of the key's numbers. Returns how many branches it has skipped.

        Args:
            unit: The most that one client adds. Values that differ by far less, as on two engines, count as the same.
        """
        if self._key is None:
            return 0
        ledger, digest = self._ledger, round(_projection(values) / unit / _TOLERANCE)
        known = collections.ChainMap(ledger.draws, *(other.draws for other in ledger.relatives()))
        first = ledger.branch
        while True:
            use = self._use(purpose, round_index, self._attempts[purpose, round_index] + 1)
            name, mask = self._secret(f"name of {use}")[:8].hex(), self._secret(f"mask of {use} {deviation:.6g}")
            masked = (digest + int.from_bytes(mask[:8], "little")) % 2**64
            if abs(known.setdefault(name, masked) - masked) <= 1:
                return ledger.branch - first
            ledger.branch += 1

    def _use(self, purpose: str, round_index: int, attempt: int) -> str:
        return f"{purpose} {round_index} {attempt}" + f" {self._ledger.branch}" * bool(self._ledger.branch)

    def _secret(self, use: str) -> bytes:
        return hmac.digest(repr(self._key).encode(), use.encode(), "sha256")


def _projection(values: Mapping[Any, Change]) -> float:
    """Returns one number that depends on every entry, and is the same for a table whole or by rows."""
    total = 0.0
    for key, change in values.items():
        matrix = as_matrix(np.atleast_1d(values_of(change)))
        rows = change.rows if isinstance(change, Rows) else np.arange(len(matrix))
        phase = seeds.stable_hash(key) % 1000
        total += float(np.sin(rows + phase) @ (matrix @ np.cos(np.arange(matrix.shape[1]), dtype=matrix.dtype)))
    return total if math.isfinite(total) else 0.0
