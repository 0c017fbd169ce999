"""A worker's local weights. It keeps several versions, since only the server knows which rounds have counted."""

from __future__ import annotations

import pathlib
import secrets
import warnings
from collections.abc import Sequence

import numpy as np

from keras_fed.client.own import Own, OwnRows
from keras_fed.core import atomic
from keras_fed.engines.http.wire import Message, Refusal
from keras_fed.errors import CheckpointError, ClientWarning

_VERSION = 1


class ClientStateStore:
    """Here weights go by their position. With a directory, versions outlast the process."""

    def __init__(self, directory: pathlib.Path | None) -> None:
        self._directory = directory
        self._versions: dict[str, Own] = {}

    def get(self, version: str | None) -> Own:
        if version is not None and version not in self._versions:
            if self._directory is not None and version.isalnum() and self._path(version).exists():
                self._versions[version] = self._read(self._path(version))
            else:
                warnings.warn(
                    "This worker lacks the local weights of its earlier rounds, so they start from their initial "
                    "values. To keep them when it is started again, give run_worker a `directory`.",
                    ClientWarning,
                    stacklevel=2,
                )
        return self._versions.get(version or "", {})

    def put(self, own: Own, keep: Sequence[str]) -> str:
        """Gives the new version, and forgets those that are not to be kept."""
        version = secrets.token_hex(8)
        self._versions = {name: held for name, held in self._versions.items() if name in keep} | {version: own}
        if self._directory is not None:
            tensors: dict[str, np.ndarray] = {}
            for i, value in own.items():
                parts = vars(value) if isinstance(value, OwnRows) else {"whole": value}
                tensors |= {f"{i}.{name}": np.asarray(part) for name, part in parts.items()}
            with atomic.file(self._path(version), secret=True) as stream:
                stream.write(Message({"version": _VERSION}, tensors).encode())
            for path in set(self._directory.glob(self._path("*").name)) - set(
                map(self._path, [version, *filter(str.isalnum, keep)])
            ):
                path.unlink()
            atomic.remove_drafts(self._directory, self._path("*").name)
        return version

    def _path(self, version: str) -> pathlib.Path:
        assert self._directory is not None
        return self._directory / f"local-{version}.safetensors"

    def _read(self, path: pathlib.Path) -> Own:
        try:
            message = Message.decode(path.read_bytes())
        except Refusal as error:
            raise CheckpointError(
                f"{str(path)!r} is damaged. Restore it, or remove it to start from the initial values."
            ) from error
        if message.fields.get("version") != _VERSION:
            raise CheckpointError(f"{str(path)!r} was written by a newer keras_fed. Upgrade this one.")
        t, own = message.tensors, Own()
        for i in {int(name.partition(".")[0]) for name in t}:
            whole = t.get(f"{i}.whole")
            own[i] = OwnRows(t[f"{i}.rows"], t[f"{i}.values"], float(t[f"{i}.scale"])) if whole is None else whole
        return own
