"""The cryptography of a secure sum: key agreement, encryption and masks from `cryptography`, and secret sharing."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_fed.errors import require

KEY_BYTES = 32
TAG_BYTES = 16
PRIME = 2**256 + 297  # the size of the field in which secrets are shared
SHARE_BYTES = 33
_CHUNK_BYTES = 2**17  # of a mask that is made at a time, so that it is added while it is still in the cache


def library(module: str = "ciphers") -> Any:
    """Returns a module of `cryptography.hazmat.primitives`, or raises an error that names the extra to install."""
    return require(f"cryptography.hazmat.primitives.{module}", "privacy", "Secure aggregation")


def new_secret() -> bytes:
    return secrets.token_bytes(KEY_BYTES)


class KeyPair:
    """An X25519 key pair (RFC 7748). Any 32 bytes are a valid secret key."""

    def __init__(self, secret: bytes) -> None:
        self._x25519 = library("asymmetric.x25519")
        self._key = self._x25519.X25519PrivateKey.from_private_bytes(secret)
        self.secret = secret
        self.public: bytes = self._key.public_key().public_bytes_raw()

    def agree(self, public: bytes) -> bytes:
        """Returns the secret shared with the owner of `public`. Raises ValueError if it would be all zeros."""
        return self._key.exchange(self._x25519.X25519PublicKey.from_public_bytes(public))


def derive(secret: bytes, info: bytes, salt: bytes | None = None) -> bytes:
    """Derives a key for the one use that `info` names, by HKDF with SHA-256 (RFC 5869)."""
    return library("kdf.hkdf").HKDF(library("hashes").SHA256(), KEY_BYTES, salt, info).derive(secret)


def seal(key: bytes, content: bytes) -> bytes:
    """Encrypts with AES-256-GCM. The nonce is fixed, so a key must seal only one message."""
    return library("ciphers.aead").AESGCM(key).encrypt(bytes(12), content, None)


def unseal(key: bytes, sealed: bytes) -> bytes:
    """Decrypts what `seal` made. Raises ValueError if the message was altered, or sealed with another key."""
    aead = library("ciphers.aead")
    from cryptography.exceptions import InvalidTag

    try:
        return aead.AESGCM(key).decrypt(bytes(12), sealed, None)
    except InvalidTag:
        raise ValueError("it is not authentic") from None


def key_stream(key: bytes, counter: bytes = bytes(16)) -> Any:
    """Returns an encryptor for AES-256 in counter mode. Encrypting zeros with it gives the key's mask."""
    ciphers = library()
    return ciphers.Cipher(ciphers.algorithms.AES(key), ciphers.modes.CTR(counter)).encryptor()


def apply_masks(vector: np.ndarray, added: Sequence[bytes], subtracted: Sequence[bytes]) -> None:
    """Adds and subtracts the mask of each key, in place and modulo the range of the vector's unsigned type."""
    streams = [(np.add, key_stream(key)) for key in added] + [(np.subtract, key_stream(key)) for key in subtracted]
    zeros, buffer = memoryview(bytes(_CHUNK_BYTES)), np.empty(_CHUNK_BYTES + 16, np.uint8)
    output, step = buffer.data, _CHUNK_BYTES // vector.itemsize
    for start in range(0, len(vector), step):
        chunk = vector[start : start + step]
        source, mask = zeros[: chunk.nbytes], buffer[: chunk.nbytes].view(vector.dtype.newbyteorder("<"))
        for operation, stream in streams:
            stream.update_into(source, output)
            operation(chunk, mask, out=chunk)


def split_secret(secret: bytes, holders: Sequence[int], threshold: int) -> list[bytes]:
    """Splits a 32-byte secret into a share for each holder, by Shamir's scheme (1979).

    Any `threshold` shares give the secret, and fewer reveal nothing. Holder `i` gets the polynomial's value at `i + 1`.
    """
    coefficients = [*(secrets.randbelow(PRIME) for _ in range(threshold - 1)), int.from_bytes(secret, "big")]
    shares = []
    for holder in holders:
        value = 0
        for coefficient in coefficients:
            value = (value * (holder + 1) + coefficient) % PRIME
        shares.append(value.to_bytes(SHARE_BYTES, "big"))
    return shares


def lagrange_factors(holders: Sequence[int]) -> list[int]:
    """Returns the Lagrange coefficients at 0, which serve for all secrets that these holders have shares of."""
    found = []
    for holder in holders:
        above = below = 1
        for other in holders:
            if other != holder:
                above, below = above * (other + 1) % PRIME, below * (other - holder) % PRIME
        found.append(above * pow(below, -1, PRIME) % PRIME)
    return found


def combine_shares(shares: Sequence[bytes], lagrange: Sequence[int]) -> bytes:
    """Returns the secret that these shares stand for. Wrong shares give a wrong secret, not an error."""
    total = sum(int.from_bytes(share, "big") * factor for share, factor in zip(shares, lagrange, strict=True))
    return (total % PRIME).to_bytes(SHARE_BYTES, "big")[1:]
