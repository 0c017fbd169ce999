"""The record of a study. It is a log of events, from which the runs and their curves are read back."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import json
import logging
import math
import numbers
import pathlib
import threading
from collections.abc import Mapping
from typing import Any

from keras_fed.core.run import RunIdentity
from keras_fed.errors import ArgumentError, EngineError, gist
from keras_fed.plumbing import atomic, json_lines, terminal

FORMAT = 1
_LOG = logging.getLogger("keras_fed.study")
_RECENT = 100  # events that are kept in memory


class StopRequested(EngineError):
    """An operator has stopped a run that was waiting for its sites."""


@dataclasses.dataclass
class RunRecord:
    """What the events say of one run.

    Attributes:
        state: "training", "finished", "stopped", "failed", or "interrupted" if its server died.
        last_round: The round with which its last `fit` was to end.
        curves: By metric, the rounds that have a finite value of it, and those values.
    """

    id: str
    name: str | None
    started: str
    state: str = "training"
    ended: str | None = None
    round: int = 0
    last_round: int = 0
    round_seconds: float | None = None
    checkpoint: str | None = None
    curves: dict[str, tuple[list[int], list[float]]] = dataclasses.field(default_factory=dict)

    def go_back_to(self, number: int) -> None:
        """Forgets the rounds after this one, which a run that resumes from a checkpoint trains again."""
        for rounds, values in self.curves.values():
            kept = bisect.bisect_right(rounds, number)
            del rounds[kept:], values[kept:]
        self.round = number

    def outline(self) -> dict[str, Any]:
        """Returns its fields, with the last value of each metric in place of the curves."""
        fields = {name: value for name, value in vars(self).items() if name != "curves"}
        return fields | {"metrics": {name: values[-1] for name, (_, values) in self.curves.items() if values}}


class Study:
    """Writes events to `events.jsonl` in a folder and to `logging`. Without a folder it keeps nothing.

    Attributes:
        runs: By id, with the one that began a `fit` last at the end. Hold `lock` to read this or `recent`.
        recent: The last events, apart from rounds.
        stopped_by: The operator who has asked the present run to stop.
    """

    def __init__(self, folder: pathlib.Path | None) -> None:
        self.folder, self.lock = folder, threading.RLock()
        self.runs: dict[str, RunRecord] = {}
        self.recent: collections.deque[Mapping[str, Any]] = collections.deque(maxlen=_RECENT)
        self.stopped_by: str | None = None
        self._can_write = True
        if folder is None:
            return
        if folder.exists() and not folder.is_dir():
            raise ArgumentError(f"`study` must be a folder, but {str(folder)!r} is a file. Name another.")
        atomic.check_writable(folder)
        for event in json_lines.read(path := folder / "events.jsonl"):
            try:
                if event.get("format", FORMAT) <= FORMAT:
                    self._apply(event)
                    continue
                problem = "by a newer keras_fed. Upgrade this one"
            except (LookupError, TypeError, AttributeError):
                problem = f"by something other than a store: it has the line {event!r:.80}. Restore it"
            raise ArgumentError(f"{str(path)!r} was written {problem}, or give `study` another folder.")

    @property
    def training(self) -> RunRecord | None:
        """The run that is in a `fit`, if any."""
        with self.lock:
            return next((run for run in reversed(self.runs.values()) if run.state == "training"), None)

    def tell(self, kind: str, message: str, **fields: Any) -> None:
        """Records an event. A disk that is full is reported, and does not end the run."""
        if self.folder is None:
            return
        time = json_lines.now()
        event = {"time": time, "event": kind, "message": terminal.plain(message[:2000]), **fields}
        _LOG.info("%s", event["message"], extra={"event": event})
        with self.lock:
            self._apply(event)
            try:
                json_lines.append(self.folder / "events.jsonl", event, sync=False)
                if kind in ("store_opened", "fit_began", "fit_ended"):
                    with atomic.file(self.folder / "runs.json", secret=True) as stream:
                        stream.write(json.dumps([run.outline() for run in self.runs.values()], indent=1).encode())
                self._can_write = True
            except OSError as error:
                if self._can_write:
                    _LOG.error("Events are missing from %r until it can be written (%s)", str(self.folder), gist(error))
                self._can_write = False

    def tell_of(self, run: RunIdentity, kind: str, what: str, **fields: Any) -> None:
        """Records an event of a run. `what` follows the run's name in the message."""
        self.tell(kind, f"Run {run.name or run.id!r} {what}", run=run.id, name=run.name, **fields)

    def tell_round(self, run: RunIdentity, number: int, seconds: float, logs: Mapping[str, Any]) -> None:
        """Records a round, with those of its metrics that are single numbers. One that is not finite becomes null."""
        single = {str(name): float(value) for name, value in logs.items() if isinstance(value, numbers.Real)}
        metrics = {name: value if math.isfinite(value) else None for name, value in single.items()}
        self.tell_of(run, "round", f"has done round {number}", round=number, seconds=seconds, metrics=metrics)

    def _apply(self, event: Mapping[str, Any]) -> None:
        kind = event["event"]
        if kind != "round":
            self.recent.append({name: event[name] for name in ("time", "event", "message")})
        if kind == "store_opened":
            for run in self.runs.values():
                run.state = "interrupted" if run.state == "training" else run.state
        if kind not in ("fit_began", "round", "fit_ended"):
            return
        run = self.runs.pop(event["run"], RunRecord(event["run"], event["name"], event["time"]))
        self.runs[run.id], run.name = run, event["name"]
        if kind == "fit_began":
            run.go_back_to(event["round"])
            run.state, run.ended, run.last_round = "training", None, event["last_round"]
        elif kind == "fit_ended":
            run.state, run.ended, run.checkpoint = event["state"], event["time"], event["checkpoint"]
        else:
            run.round, run.round_seconds = event["round"], event["seconds"]
            for name, value in event["metrics"].items():
                if value is not None:
                    rounds, values = run.curves.setdefault(name, ([], []))
                    rounds.append(run.round)
                    values.append(value)
