"""The file that says which clients may join, and which operators may watch. It holds hashes, never a token."""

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
_CLIENTS, _OPERATORS = "sha256", "operators"  # the keys of the hashes of each kind

Hashes = dict[str, dict[str, str]]  # by kind and name


def _hash(token: str) -> str:
    """Returns the hash of a token. A token has 256 random bits, so the hash need not be a slow one."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def read_token(path: pathlib.Path) -> str:
    """Returns the token in a file that its holder keeps."""
    try:
        (token,) = path.read_text("utf-8-sig").split()
    except OSError as error:
        raise MissingFileError(f"token_file: {str(path)!r} cannot be read: {error.strerror}.") from None
    except ValueError:
        raise ArgumentError(
            f"token_file: {str(path)!r} must have nothing but the one line that `keras-fed token` printed, in UTF-8."
        ) from None
    return token


def read(path: pathlib.Path) -> Hashes:
    """Returns the hashes in the file."""
    try:
        content = json.loads(path.read_bytes())
        version = content["version"]
        hashes = {_CLIENTS: dict(content[_CLIENTS]), _OPERATORS: dict(content.get(_OPERATORS, {}))}
        digests = [digest for kind in hashes.values() for digest in kind.values()]
        if version == _VERSION and not all(re.fullmatch("[0-9a-f]{64}", digest) for digest in digests):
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


def issue(path: pathlib.Path, *clients: str, operator: bool = False) -> list[str]:
    """Returns a new token for each client or operator, and stores their hashes. If one is refused, none gets any."""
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
            if any(client in kind for kind in hashes.values()):
                raise ArgumentError(f"{client!r} has a token already. To replace it, revoke it first with --revoke.")
            issued[client] = f"kf_{secrets.token_urlsafe(32)}"
            hashes[_OPERATORS if operator else _CLIENTS][client] = _hash(issued[client])
    return list(issued.values())


def revoke(path: pathlib.Path, *clients: str) -> None:
    """Removes these clients' tokens. If one of them has none, nothing is removed."""
    read(path)
    with _editing(path) as hashes:
        for client in dict.fromkeys(clients):
            if not (hashes[_CLIENTS].pop(client, None) or hashes[_OPERATORS].pop(client, None)):
                known = [*hashes[_CLIENTS], *hashes[_OPERATORS]]
                raise ArgumentError(
                    f"{client!r} has no token in {str(path)!r}, so none was revoked.{suggestion(client, known)}"
                )


@contextlib.contextmanager
def _editing(path: pathlib.Path) -> Iterator[Hashes]:
    """Yields the hashes under a lock, and writes them back unless the block raises."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32" and path.parent.is_dir():  # commands that run at once take turns
            import fcntl

            stack.callback(os.close, folder := os.open(path.parent, os.O_RDONLY))
            fcntl.flock(folder, fcntl.LOCK_EX)
        hashes = read(path) if path.exists() else {_CLIENTS: {}, _OPERATORS: {}}
        yield hashes
        kinds = hashes if hashes[_OPERATORS] else {_CLIENTS: hashes[_CLIENTS]}
        with atomic.file(path, secret=True) as stream:
            stream.write(json.dumps({"version": _VERSION, **kinds}, indent=1).encode() + b"\n")


class TokenFile:
    """A store's view of the file. A change takes effect with the next request, and an unreadable file admits nobody."""

    def __init__(self, path: pathlib.Path) -> None:
        self._path = path
        self._stamp: tuple[int, ...] = ()
        self._names = self._read()

    def client(self, token: str) -> str | None:
        """Returns the client whose token this is, or None."""
        return self._current()[_CLIENTS].get(_hash(token))

    def operator(self, token: str) -> str | None:
        """Returns the operator whose token this is, or None."""
        return self._current()[_OPERATORS].get(_hash(token))

    def clients(self) -> set[str]:
        """Returns all clients that have a token."""
        return set(self._current()[_CLIENTS].values())

    def _read(self) -> Hashes:
        """Returns the names of each kind, by hash."""
        return {kind: {digest: name for name, digest in own.items()} for kind, own in read(self._path).items()}

    def _current(self) -> Hashes:
        try:
            status = self._path.stat()
            if (stamp := (status.st_ino, status.st_mtime_ns, status.st_size)) != self._stamp:
                self._names, self._stamp = self._read(), stamp
        except (OSError, Error):
            raise Unreadable from None
        return self._names


class Unreadable(Exception):
    """The file of tokens has gone, or is being edited by hand."""
