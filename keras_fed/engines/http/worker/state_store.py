"""A worker's local weights and other state, in several versions: only the server knows which rounds counted."""

from __future__ import annotations

import pathlib
import secrets
from collections.abc import Sequence

import numpy as np

from keras_fed.client.state import NO_STATE, ClientState, LocalRows
from keras_fed.core import serializer
from keras_fed.core.run import RunIdentity
from keras_fed.engines.http.protocol.wire import Message, Refusal
from keras_fed.errors import ArgumentError, CheckpointError
from keras_fed.plumbing import atomic

_VERSION = 2  # version 1 has only local weights


class ClientStateStore:
    """The versions of one client's state. With a directory they outlast the process, in a folder for each run."""

    def __init__(self, directory: pathlib.Path | None) -> None:
        self._directory = directory
        self._versions: dict[str, ClientState] = {}
        self._named: dict[str, set[str]] = {}  # by run, the versions that its last task kept or made

    def get(self, version: str | None) -> ClientState | None:
        """Returns a version of the state, the empty state for None, or None if that version is lost."""
        if version is None:
            return NO_STATE
        if version not in self._versions:
            # Versions are random, so any folder may be searched: a run's earlier name, or the top, as in 0.2.0.
            for path in self._files("runs/*/", version) or self._files("", version):
                self._versions[version] = _read(path)
        return self._versions.get(version)

    def put(self, run: RunIdentity, state: ClientState, keep: Sequence[str]) -> str:
        """Stores a state, and returns its new version.

        Deletes the versions that this run's last task kept or made, unless they are in `keep`.
        """
        version = secrets.token_hex(8)
        if self._directory is not None:
            folder = self._directory / run.folder
            with atomic.file(folder / _file_name(version), secret=True) as stream:
                stream.write(_as_message(state).encode())
            atomic.remove_drafts(folder, _file_name("*"))
        for old in self._named.get(run.id, set()).difference(keep):
            self._versions.pop(old, None)
            for path in self._files("runs/*/", old):
                path.unlink()
        self._versions[version], self._named[run.id] = state, {version, *keep}
        return version

    def _files(self, folders: str, version: str) -> list[pathlib.Path]:
        if self._directory is None or not version.isalnum():
            return []
        return list(self._directory.glob(folders + _file_name(version)))


def _file_name(version: str) -> str:
    return f"local-{version}.safetensors"


def _as_message(state: ClientState) -> Message:
    arrays: list[np.ndarray] = []
    try:
        rest = serializer.encode({"payloads": state.payloads, "transforms": state.transforms}, arrays)
    except serializer.Unsupported as error:
        raise ArgumentError(
            f"A transform's state cannot be stored: {error}. Keep only arrays and numbers in it."
        ) from None
    tensors = {f"state.{number}": array for number, array in enumerate(arrays)}
    for i, weight in state.weights.items():
        is_table = isinstance(weight, LocalRows)
        parts = {name: getattr(weight, name) for name in ("rows", "values", "scale")} if is_table else {"whole": weight}
        tensors |= {f"{i}.{name}": np.asarray(part) for name, part in parts.items()}
    return Message({"version": _VERSION, "state": rest}, tensors)


def _read(path: pathlib.Path) -> ClientState:
    try:
        message = Message.decode(path.read_bytes())
    except Refusal as error:
        raise CheckpointError(
            f"{str(path)!r} is damaged. Restore it, or remove it to start from the initial values."
        ) from error
    if message.fields.get("version") not in (1, _VERSION):
        raise CheckpointError(f"{str(path)!r} was written by a newer keras_fed. Upgrade this one.")
    tensors, weights = message.tensors, {}
    for i in {int(name.partition(".")[0]) for name in tensors if not name.startswith("state.")}:
        if (whole := tensors.get(f"{i}.whole")) is None:
            whole = LocalRows(tensors[f"{i}.rows"], tensors[f"{i}.values"], float(tensors[f"{i}.scale"]))  # type: ignore[assignment]
        weights[i] = whole
    rest = serializer.decode(message.fields.get("state", {}), lambda number: tensors[f"state.{number}"])
    return ClientState(weights, **rest)  # type: ignore[arg-type]
