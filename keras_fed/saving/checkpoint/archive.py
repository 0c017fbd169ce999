"""Writes and reads a checkpoint's file.

The file is an uncompressed ZIP of a JSON manifest and `.npy` arrays, and ends in a digest of its own bytes.
"""

import hashlib
import json
import math
import os
import pathlib
import struct
import zipfile
from typing import IO, Any

import numpy as np

from keras_fed.core import serializer
from keras_fed.errors import CheckpointError, MissingFileError, gist
from keras_fed.plumbing import atomic
from keras_fed.plumbing.stored_array import OpenFile, StoredArray
from keras_fed.saving.checkpoint import migrations

VERSION = 3
_MANIFEST, _NAME = "keras_fed.json", "keras_fed checkpoint"
_MARK, _DIGITS = b"sha256:", 64
_CHUNK = 2**22
_STAY_BYTES = 2**22  # weights and slots of this size or more are read from the file on demand


class Damaged(CheckpointError):
    """The file is not as it was written."""


class Foreign(CheckpointError):
    """The file does not even begin like a checkpoint."""


def write(path: pathlib.Path, state: dict[str, Any], secret: bool = False) -> None:
    """Writes a checkpoint atomically. With `secret`, the file is never readable by everyone."""
    arrays: list[np.ndarray] = []
    manifest = {"format": _NAME, "version": VERSION, **serializer.encode(state, arrays)}
    with atomic.file(path, secret) as stream:
        with zipfile.ZipFile(stream, "w") as archive:
            archive.comment = _MARK + b"0" * _DIGITS
            archive.writestr(zipfile.ZipInfo(_MANIFEST), json.dumps(manifest, allow_nan=False))
            for number, array in enumerate(arrays):
                with archive.open(zipfile.ZipInfo(f"{number}.npy"), "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, np.asarray(array, order="C"), (2, 0), allow_pickle=False)
        digest = _digest(stream)
        stream.seek(-_DIGITS, os.SEEK_END)
        stream.write(digest)


def read(path: pathlib.Path) -> dict[str, Any]:
    """Returns a checkpoint's contents in the present format, with the file's `digest` added.

    The whole file is checked first. Large weights and optimizer slots are not loaded: each is a `StoredArray`, which
    reads from the file on demand.
    """
    if not path.is_file():
        raise MissingFileError(f"There is no checkpoint at {str(path)!r}. Pass a path that fed.save has written.")
    try:
        with open(path, "rb") as stream:
            return _read(stream, f"The checkpoint {str(path)!r}")
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        raise Damaged(
            f"The checkpoint {str(path)!r} has been altered or damaged ({gist(error)}). Use an earlier one."
        ) from error


def _read(stream: IO[bytes], subject: str) -> dict[str, Any]:
    """Checks and decodes an open file. `subject` names the file in error messages."""
    size, start = os.fstat(stream.fileno()).st_size, stream.read(30 + len(_MANIFEST))
    stream.seek(max(size - len(_MARK) - _DIGITS, 0))
    end = stream.read()
    foreign = Foreign(
        f"{subject} is not a file that fed.save wrote. For a Keras model, use keras.models.load_model and from_keras."
    )
    if not end.startswith(_MARK) and (_MARK in end or not zipfile.is_zipfile(stream)):
        if b"PK\x03\x04".startswith(start[:4]) and _MANIFEST.encode().startswith(start[30:]):
            raise Damaged(
                f"{subject} is truncated: it ends after {size:,} bytes. Copy it again, or use an earlier one."
            )
        raise foreign
    intact = end == _MARK + _digest(stream)
    with zipfile.ZipFile(stream) as archive:
        if _MANIFEST not in archive.namelist() and not end.startswith(_MARK):
            raise foreign
        members = archive.infolist()
        if any(m.compress_type != zipfile.ZIP_STORED for m in members) or sum(m.file_size for m in members) > size:
            raise ValueError(f"it declares more data than its {size:,} bytes can hold")
        manifest = json.loads(archive.read(_MANIFEST))
        if manifest["version"] > VERSION:  # checked first, since a newer format may compute its digest differently
            raise CheckpointError(
                f"{subject} has format version {manifest['version']}, which is newer than the version {VERSION} that "
                "this keras_fed reads. Upgrade keras_fed."
            )
        if not intact:
            raise Damaged(
                f"{subject} has been altered or damaged: its contents do not match its digest. Use an earlier one."
            )
        unread = {member.filename: member for member in members}  # so that no array can be asked for many times
        values = [*(weight["value"] for weight in manifest["model"]["weights"]), *manifest["optimizer"]["slots"]]
        may_stay = {value["$array"][0] for value in values if "$array" in value}
        kept = OpenFile(stream)
        manifest["digest"] = end[len(_MARK) :].decode()
        state = serializer.decode(
            manifest, lambda number: _array(archive, unread.pop(f"{number}.npy"), kept if number in may_stay else None)
        )
        return migrations.current(state)


def _array(archive: zipfile.ZipFile, info: zipfile.ZipInfo, stay_in: OpenFile | None) -> Any:
    """Reads one `.npy` member after checking its declared size. With `stay_in`, a large one stays in that file."""
    with archive.open(info) as member:
        np.lib.format.read_magic(member)
        shape, by_columns, dtype = np.lib.format.read_array_header_2_0(member)
        if math.prod(shape) * dtype.itemsize != info.file_size - member.tell():
            raise ValueError(f"it declares an array of shape {shape}, which {info.file_size:,} bytes cannot hold")
        if stay_in and info.file_size >= _STAY_BYTES and shape and not (by_columns or dtype.hasobject):
            name_length, extra_length = struct.unpack("<2H", stay_in.read(info.header_offset + 26, 4))
            start = info.header_offset + 30 + name_length + extra_length  # after the member's local header
            if start + info.file_size > stay_in.size:
                raise ValueError("it declares an array that ends after the file")
            return StoredArray(stay_in, start + member.tell(), shape, dtype)
        member.seek(0)
        return np.lib.format.read_array(member, allow_pickle=False)


def _digest(stream: IO[bytes]) -> bytes:
    """Returns the SHA-256 of the stream in hex, leaving out the last bytes, where the digest itself is stored."""
    digest, left = hashlib.sha256(), stream.seek(0, os.SEEK_END) - _DIGITS
    stream.seek(0)
    while left > 0 and (chunk := stream.read(min(left, _CHUNK))):
        digest.update(chunk)
        left -= len(chunk)
    return digest.hexdigest().encode()
