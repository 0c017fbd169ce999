"""What stays with a worker. It keeps several versions, since only the server knows which rounds have counted."""

from __future__ import annotations

import pathlib
import secrets
import warnings
from collections.abc import Sequence

import numpy as np

from keras_fed.client.state import NO_STATE, ClientState, LocalRows
from keras_fed.core import atomic, serializer
from keras_fed.engines.http.wire import Message, Refusal
from keras_fed.errors import ArgumentError, CheckpointError, ClientWarning

_VERSION = 2  # version 1 has only local weights


class ClientStateStore:
    """The versions of one client's state. With a directory, they outlast the process."""

    def __init__(self, directory: pathlib.Path | None) -> None:
        self._directory = directory
        self._versions: dict[str, ClientState] = {}

    def get(self, version: str | None) -> ClientState:
        if version is not None and version not in self._versions:
            if self._directory is not None and version.isalnum() and self._path(version).exists():
                self._versions[version] = _read(self._path(version))
            else:
                warnings.warn(
                    "This worker lacks the local weights or other state of its earlier rounds, so they start from "
                    "their initial values. To keep them when it is started again, give run_worker a `directory`.",
                    ClientWarning,
                    stacklevel=2,
                )
        return self._versions.get(version or "", NO_STATE)

    def put(self, state: ClientState, keep: Sequence[str]) -> str:
        """Gives the new version, and forgets those that are not to be kept."""
        version = secrets.token_hex(8)
        self._versions = {name: held for name, held in self._versions.items() if name in keep} | {version: state}
        if self._directory is not None:
            with atomic.file(self._path(version), secret=True) as stream:
                stream.write(_as_message(state).encode())
            wanted = set(map(self._path, [version, *filter(str.isalnum, keep)]))
            for path in set(self._directory.glob(self._path("*").name)) - wanted:
                path.unlink()
            atomic.remove_drafts(self._directory, self._path("*").name)
        return version

    def _path(self, version: str) -> pathlib.Path:
        assert self._directory is not None
        return self._directory / f"local-{version}.safetensors"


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
        parts = vars(weight) if isinstance(weight, LocalRows) else {"whole": weight}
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
