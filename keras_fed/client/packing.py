"""Packs the message of an update transform into few bytes, without loss.

Row numbers become their gaps, and are left out if they are those that the client asked for. Integers, and arrays that
are mostly zeros, are then deflated. So a transform saves bytes just by making its values small or zero.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_fed.client.named_arrays import InvalidUpdate

_DTYPES = {"bool", *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)), "float16", "float32", "float64"}


class Packed(NamedTuple):
    """Named arrays as bytes, with a list that says how to read them: `[name, dtype, shape, coding, bytes]` for each."""

    parts: list[list[Any]]
    content: bytes


def pack(arrays: Mapping[str, np.ndarray], known: Mapping[str, np.ndarray] | None = None) -> Packed:
    """Packs named arrays. Those that equal the `known` ones, which the other side holds already, take no bytes."""
    parts, pieces = [], []
    for name, array in arrays.items():
        if known and name in known and np.array_equal(array, known[name]):
            coding, piece = "known", b""
        else:
            array = _gaps(array) if _is_rows(name) else array
            coding, piece = _encode(array)
        parts.append([name, array.dtype.name, list(array.shape), coding, len(piece)])
        pieces.append(piece)
    return Packed(parts, b"".join(pieces))


def unpack(packed: Packed, known: Mapping[str, np.ndarray], max_bytes: int) -> dict[str, np.ndarray]:
    """Unpacks bytes that may come from anyone, and refuses arrays that take more than `max_bytes` together."""
    arrays, start = {}, 0
    try:
        for name, dtype, shape, coding, size in packed.parts:
            if coding == "known":
                arrays[name] = known[name]
                continue
            if dtype not in _DTYPES or not all(type(n) is int and n >= 0 for n in (*shape, size)):
                raise ValueError(f"{name!r} has no valid type, shape or size")
            length = math.prod(shape) * np.dtype(dtype).itemsize
            if (max_bytes := max_bytes - length) < 0:
                raise ValueError("it would be too large")
            array = _decode(packed.content[start : (start := start + size)], coding, np.dtype(dtype), length)
            arrays[name] = (array.cumsum(dtype=np.int64) if _is_rows(name) else array).reshape(shape)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, zlib.error) as error:
        raise InvalidUpdate(f"the packed arrays cannot be read ({error!r:.200})") from None
    return arrays


def _is_rows(name: str) -> bool:
    return name.rpartition(".")[2] == "rows"


def _gaps(rows: np.ndarray) -> np.ndarray:
    gaps = np.diff(rows.astype(np.int64), prepend=0)
    return gaps.astype(np.min_scalar_type(gaps.max(initial=0)) if gaps.min(initial=0) >= 0 else np.int64)


def _encode(array: np.ndarray) -> tuple[str, bytes]:
    """Returns the coding and the bytes. Integers are deflated with their first bytes together, then their second."""
    raw = np.ascontiguousarray(array).reshape(-1)
    if array.dtype.kind == "f" and 4 * np.count_nonzero(raw) > 3 * raw.size:
        return "raw", raw.tobytes()
    by_plane = array.dtype.kind != "f"  # a zero among floats is better left as one run
    source = raw.view(np.uint8).reshape(-1, raw.itemsize).T if by_plane else raw
    deflater = zlib.compressobj(wbits=-15, strategy=zlib.Z_RLE)
    deflated = deflater.compress(source.tobytes()) + deflater.flush()
    return ("deflate", deflated) if len(deflated) < raw.nbytes else ("raw", raw.tobytes())


def _decode(piece: bytes, coding: str, dtype: np.dtype, length: int) -> np.ndarray:
    if coding not in ("raw", "deflate"):
        raise ValueError(f"{coding!r} is no coding")
    if coding == "deflate":
        piece = zlib.decompressobj(wbits=-15).decompress(piece, length + 1)
        if dtype.kind != "f":
            piece = np.frombuffer(piece, np.uint8).reshape(dtype.itemsize, -1).T.tobytes()
    if len(piece) != length:
        raise ValueError(f"an array of {length} bytes has {len(piece)}")
    return np.frombuffer(piece, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(piece, dtype)
