"""Writes a file or a folder so that its path holds the old one or the new one, and never a part of either."""

import contextlib
import glob
import os
import pathlib
import secrets
import shutil
import stat
from collections.abc import Iterator
from typing import IO

from keras_fed.errors import WriteError
from keras_fed.plumbing import interrupts


@contextlib.contextmanager
def file(path: pathlib.Path, secret: bool = False) -> Iterator[IO[bytes]]:
    """Yields a stream whose content replaces the file when the block ends.

    A file that is replaced keeps its permissions. A new `secret` one can be read only by its owner.
    """
    with _draft(path) as (draft, target):
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
        with open(os.open(draft, flags, 0o600 if secret or target.exists() else 0o666), "w+b") as stream:
            yield stream
            _copy_permissions(target, draft, secret)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(draft, target)


@contextlib.contextmanager
def folder(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields a path at which to make a folder, which replaces the one at `path` when the block ends.

    No system call replaces a folder, so `path` is missing for the moment between two renames.
    """
    with _draft(path) as (draft, target):
        yield draft
        _copy_permissions(target, draft, secret=False)
        with interrupts.deferred():
            if target.exists():
                target.rename(_draft_name(target))
            draft.rename(target)


def check_writable(directory: pathlib.Path) -> None:
    """Makes the folder, and raises a `WriteError` unless a file can be written in it."""
    with _draft(directory / "probe") as (draft, _):
        draft.write_bytes(b"\0")


def _copy_permissions(old: pathlib.Path, new: pathlib.Path, secret: bool) -> None:
    """Gives the new file the group and mode of the old. A secret that all could read is closed to all but its owner."""
    if not old.exists():
        return
    status = old.stat()
    mode = stat.S_IMODE(status.st_mode)
    if hasattr(os, "chown") and status.st_gid != new.stat().st_gid:
        try:
            os.chown(new, -1, status.st_gid)
        except PermissionError:  # what the old group could do must not pass to another
            mode &= ~stat.S_IRWXG
    with contextlib.suppress(PermissionError):  # some file systems have no permissions
        new.chmod(mode & stat.S_IRWXU if secret and mode & stat.S_IROTH else mode)


def remove_drafts(directory: pathlib.Path, pattern: str) -> None:
    """Removes the unfinished files that a killed process has left, for the names that match the pattern."""
    for draft in directory.glob(f".{pattern}.{'?' * 8}.partial"):
        with contextlib.suppress(OSError):
            shutil.rmtree(draft) if draft.is_dir() else draft.unlink()


def _draft_name(target: pathlib.Path) -> pathlib.Path:
    return target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")


@contextlib.contextmanager
def _draft(path: pathlib.Path) -> Iterator[tuple[pathlib.Path, pathlib.Path]]:
    """Yields a temporary path and the real one. Removes the first afterwards, and makes an `OSError` a `WriteError`."""
    target = path.resolve()  # a link stays a link
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield _draft_name(target), target
        finally:
            remove_drafts(target.parent, glob.escape(target.name))
    except OSError as error:
        raise WriteError(
            error.errno,
            f"Could not write {str(path)!r}: {error.strerror or error}. What was there before is untouched. "
            "Make room, or choose another path.",
        ) from error
    with contextlib.suppress(OSError):  # not every system can flush a folder
        descriptor = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
