"""A worker's record of everything that it sends."""

from __future__ import annotations

import hashlib
import json
import pathlib
import threading
import time
from collections.abc import Mapping
from typing import Any

from keras_fed.core.run import RunIdentity
from keras_fed.errors import WriteError
from keras_fed.plumbing import json_lines

_IDLE_REQUESTS, _IDLE_SECONDS = ("join", "poll"), 3600


class AuditLog:
    """A file with one JSON line for each request, which is on the disk before the request leaves.

    Args:
        by_run: For a site that stands for weeks. Each run's lines then go into its own folder beside `path`, and a
            `join` or `poll` that repeats the line before it is recorded once an hour.
    """

    def __init__(self, path: pathlib.Path, by_run: bool = False) -> None:
        self._path, self._by_run = path, by_run
        self._last: tuple[Any, float] = None, 0.0  # the request in the last line of that file, and its time
        self._run: dict[str, Any] = {"run": None, "run_name": None}
        self._task: Mapping[str, Any] = {}
        self._is_recorded = True  # whether a line has recorded the current task's settings
        self._lock = threading.Lock()  # another thread renews the lease

    def begin_run(self, fields: Mapping[str, Any]) -> None:
        """Attributes later requests to the run that these fields name."""
        self._run = {name: fields[name] for name in self._run}

    def begin_task(self, described: Mapping[str, Any]) -> None:
        """Attributes later requests under a lease to this task."""
        self.begin_run(described)
        self._task, self._is_recorded = described, False

    def record(self, path: str, content: bytes) -> None:
        """Appends the line for a request. It is made from the bytes that are sent, so it cannot differ from them."""
        of_task = path.startswith("tasks/")
        task, request = (self._task, path.rpartition("/")[2]) if of_task else ({}, path)
        with_settings = of_task and (request == "result" or not self._is_recorded)  # a task may never get to its result
        self._is_recorded |= of_task
        outline = {name: task.get(name) for name in ("round", "kind")}
        line = {
            "time": json_lines.now(),
            **(
                self._run
                if of_task or (path.startswith("final/") and path != "final/offer")
                else dict.fromkeys(self._run)
            ),
            **outline,
            "settings": {k: v for k, v in task.items() if k not in outline | self._run} if with_settings else None,
            "request": request,
            **_contents(content),
            "bytes": len(content),
            "sha256": hashlib.sha256(content).hexdigest(),
        }
        try:
            with self._lock:
                if self._by_run and line["run"] is not None:
                    folder = self._path.parent / RunIdentity(line["run"], line["run_name"]).folder
                    json_lines.append(folder / self._path.name, line, sync=True)
                elif not (self._by_run and self._repeats(path, line["sha256"])):
                    json_lines.append(self._path, line, sync=True)
                    self._last = (path, line["sha256"]), time.monotonic()
        except OSError as error:
            raise WriteError(
                error.errno,
                f"Could not write to the audit file {str(self._path)!r}: {error.strerror or error}. Nothing is sent "
                "without its line there. Make room, or choose another path for `audit`.",
            ) from error

    def _repeats(self, path: str, digest: str) -> bool:
        last, since = self._last
        return path in _IDLE_REQUESTS and last == (path, digest) and time.monotonic() - since < _IDLE_SECONDS


def _contents(content: bytes) -> dict[str, Any]:
    """Returns the fields of an encoded message, and the names, types and sizes of its tensors."""
    if not content:
        return {"fields": {}, "tensors": []}
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    fields = json.loads(header.pop("__metadata__")["json"])
    fields.pop("session", None)  # a secret shared with the store, which says nothing about the site
    tensors = []
    for name, tensor in sorted(header.items()):
        start, end = tensor["data_offsets"]
        tensors.append({"name": name, "dtype": tensor["dtype"], "shape": tensor["shape"], "bytes": end - start})
    return {"fields": fields, "tensors": tensors}
