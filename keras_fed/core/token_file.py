"""The file that says which clients may join. It holds a hash of each one's token, never the token."""

import contextlib
import hashlib
import json
import os
import pathlib
import re
import secrets
import sys
from collections.abc import Iterator

from keras_fed.errors import ArgumentError, Error, MissingFileError, suggestion
from keras_fed.plumbing import atomic

_VERSION = 1


def _hash(token: str) -> str:
    """Returns the hash of a token. A token has 256 random bits, so the hash need not be a slow one."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def read(path: pathlib.Path) -> dict[str, str]:
    """Returns the hashes in the file, by client."""
    try:
        content = json.loads(path.read_bytes())
        version, hashes = content["version"], dict(content["sha256"])
        if version == _VERSION and not all(re.fullmatch("[0-9a-f]{64}", digest) for digest in hashes.values()):
            raise ValueError("a hash is not 64 hex digits")
    except FileNotFoundError:
        raise MissingFileError(
            f"There is no file of tokens at {str(path)!r}. Make one with: keras-fed token NAME --file {path}"
        ) from None
    except (ValueError, LookupError, TypeError, OSError) as error:
        raise ArgumentError(
            f"{str(path)!r} is not a file that `keras-fed token` wrote ({error!r}). Restore it, or name another."
        ) from None
    if version != _VERSION:
        raise ArgumentError(f"{str(path)!r} has version {version!r}, which this keras_fed cannot read. Upgrade it.")
    return hashes


def issue(path: pathlib.Path, *clients: str) -> list[str]:
    """Returns a new token for each client, and stores their hashes. If one client is refused, none gets a token."""
    for client in clients:
        if not client.isprintable() or not 0 < len(client) <= 200 or client != client.strip():
            raise ArgumentError(
                f"A client's name has 1 to 200 printable characters, and no space at either end: {client!r}."
            )
    issued: dict[str, str] = {}
    with _editing(path) as hashes:
        for client in clients:
            if client in issued:
                raise ArgumentError(f"{client!r} is named twice. Give each client a name of its own.")
            if client in hashes:
                raise ArgumentError(f"{client!r} has a token already. To replace it, revoke it first with --revoke.")
            issued[client] = f"kf_{secrets.token_urlsafe(32)}"
            hashes[client] = _hash(issued[client])
    return list(issued.values())


def revoke(path: pathlib.Path, *clients: str) -> None:
    """Removes these clients' tokens. If one of them has none, nothing is removed."""
    read(path)
    with _editing(path) as hashes:
        for client in dict.fromkeys(clients):
            if hashes.pop(client, None) is None:
                raise ArgumentError(
                    f"{client!r} has no token in {str(path)!r}, so none was revoked.{suggestion(client, hashes)}"
                )


@contextlib.contextmanager
def _editing(path: pathlib.Path) -> Iterator[dict[str, str]]:
    """Yields the hashes under a lock, and writes them back unless the block raises."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32" and path.parent.is_dir():  # commands that run at once take turns
            import fcntl

            stack.callback(os.close, folder := os.open(path.parent, os.O_RDONLY))
            fcntl.flock(folder, fcntl.LOCK_EX)
        hashes = read(path) if path.exists() else {}
        yield hashes
        with atomic.file(path, secret=True) as stream:
            stream.write(json.dumps({"version": _VERSION, "sha256": hashes}, indent=1).encode() + b"\n")


class TokenFile:
    """A store's view of the file. A change takes effect with the next request, and an unreadable file admits nobody."""

    def __init__(self, path: pathlib.Path) -> None:
        self._path = path
        self._stamp: tuple[int, ...] = ()
        self._clients = {digest: client for client, digest in read(path).items()}

    def client(self, token: str) -> str | None:
        """Returns the client whose token this is, or None."""
        return self._current().get(_hash(token))

    def clients(self) -> set[str]:
        """Returns all clients that have a token."""
        return set(self._current().values())

    def _current(self) -> dict[str, str]:
        try:
            status = self._path.stat()
            if (stamp := (status.st_ino, status.st_mtime_ns, status.st_size)) != self._stamp:
                self._clients, self._stamp = {digest: client for client, digest in read(self._path).items()}, stamp
        except (OSError, Error):
            raise Unreadable from None
        return self._clients


class Unreadable(Exception):
    """The file of tokens has gone, or is being edited by hand."""
