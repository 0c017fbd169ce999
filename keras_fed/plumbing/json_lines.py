"""Appends to a log that has one JSON value on each line, and reads it back, also after a crash."""

import contextlib
import datetime
import json
import os
import pathlib
from collections.abc import Iterator
from typing import Any


def now() -> str:
    """Returns the time as logs and records have it: in UTC, in a form that sorts."""
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")


def append(path: pathlib.Path, value: Any, sync: bool) -> None:
    """Adds a line to a file that only its owner can read. With `sync`, the line is on the disk when this returns."""
    line = json.dumps(value).encode() + b"\n"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a+b", opener=lambda path, flags: os.open(path, flags, 0o600)) as stream:
        if stream.seek(0, os.SEEK_END):
            stream.seek(-1, os.SEEK_END)
            if stream.read(1) != b"\n":  # a crash has cut the last line short
                line = b"\n" + line
        stream.write(line)
        if sync:
            stream.flush()
            os.fsync(stream.fileno())


def read(path: pathlib.Path) -> Iterator[Any]:
    """Yields the value of each line that is whole. A file that is missing has none."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as stream:
        for line in stream:
            with contextlib.suppress(ValueError):
                yield json.loads(line)
