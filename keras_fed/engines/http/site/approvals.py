"""The runs that a site has been asked to approve, and its decisions. The service and the command share these files."""

from __future__ import annotations

import dataclasses
import json
import pathlib
from typing import Any

from keras_fed.errors import ArgumentError, suggestion
from keras_fed.plumbing import atomic, json_lines

FORMAT = 1
MAX_WAITING = 100


@dataclasses.dataclass(frozen=True)
class ApprovalRequest:
    """One run as it was described to the site.

    Attributes:
        code: The start of the digest of all that an approval covers.
        text: That description, for people.
        waits: False if the site took the run without asking, under `approve = "stock"`.
    """

    code: str
    name: str | None
    time: str
    text: str
    waits: bool


class Approvals:
    """The folder `approvals` of a site. The service writes `<code>.json`, and the command `<code>.decision`."""

    def __init__(self, directory: pathlib.Path) -> None:
        self._folder = directory / "approvals"

    def decision(self, code: str) -> bool | None:
        """Returns whether the site has approved a run, or None if it has not decided."""
        found = _read(self._folder / f"{code}.decision").get("approved")
        return found if isinstance(found, bool) else None

    def ask(self, code: str, name: str | None, text: str, waits: bool) -> bool:
        """Lists a run for the site to decide on. Returns False, and does not, if too many wait already."""
        if _read(path := self._folder / f"{code}.json").get("waits") != waits:
            if waits and len(self.waiting()) >= MAX_WAITING:
                return False
            _write(path, {"name": name, "text": text, "waits": waits})
        return True

    def requests(self) -> list[ApprovalRequest]:
        """Returns all runs that the site has been asked about, oldest first."""
        found = ((path.stem, _read(path)) for path in self._folder.glob("*.json"))
        each = [
            ApprovalRequest(code, own["name"], own["time"], own["text"], own["waits"]) for code, own in found if own
        ]
        return sorted(each, key=lambda request: (request.time, request.code))

    def waiting(self) -> list[ApprovalRequest]:
        return [request for request in self.requests() if request.waits and self.decision(request.code) is None]

    def decide(self, run: str, approved: bool) -> ApprovalRequest:
        """Records a decision on the run with this code, or on the only one of this name that it could be about."""
        every = self.requests()
        named = [each for each in every if each.name == run]
        undecided = [each for each in named if self.decision(each.code) is None]
        found = [each for each in every if each.code == run] or undecided or named
        if not found:
            choices = [each.name or each.code for each in every]
            raise ArgumentError(
                f"This site has not been asked about a run {run!r}.{suggestion(run, choices)} Without a run, this "
                "command lists those that wait."
            )
        if len(found) > 1:
            raise ArgumentError(
                f"The site has been asked about {len(found)} different runs named {run!r}. List them again, and "
                f"name one by its code: {', '.join(each.code for each in found)}."
            )
        _write(self._folder / f"{found[0].code}.decision", {"approved": approved})
        return found[0]


def _write(path: pathlib.Path, fields: dict[str, Any]) -> None:
    time = json_lines.now()
    with atomic.file(path) as stream:
        stream.write(json.dumps({"format": FORMAT, "time": time, **fields}, indent=1).encode())


def _read(path: pathlib.Path) -> dict[str, Any]:
    """Returns the fields of a file. One that is missing, damaged or too new has none, and so approves nothing."""
    try:
        fields = json.loads(path.read_bytes())
        return fields if fields["format"] == FORMAT else {}
    except (OSError, ValueError, LookupError, TypeError):
        return {}
