"""What a store knows of each client, and how its operator is told."""

from __future__ import annotations

import dataclasses
import math
import shutil
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keras_fed.engines.http.protocol import tasks
from keras_fed.engines.http.protocol.final_model import FinalModel
from keras_fed.engines.http.protocol.joining import WAITING, Introduction
from keras_fed.engines.http.protocol.wire import Refusal
from keras_fed.engines.http.store.offering import ASKED

QUIET = 10.0  # seconds until a worker that is awaited is called silent. A busy worker is heard far more often
_NAMED = 5  # clients in one line
STATES = "connected", "training", "waiting", "declined", "silent", "refused", "finished"
RECORDED = "rounds_done", "rounds_failed", "last_failure", "has_final_model", "approval", "asked_for"


@dataclasses.dataclass
class JoinedWorker:
    """A worker that has joined."""

    introduction: Introduction
    session: str
    heard: float = dataclasses.field(default_factory=time.monotonic)
    refusal: Refusal | None = None
    lease: str | None = None
    wake: Callable[[], Any] = lambda: None  # ends its long poll
    dismissed: bool = False  # it has been told that the store has closed, or that it is refused
    gone: bool = False  # it has also finished with the final model, so closing need not wait for it
    final: FinalModel | None = None  # the one that a standing site is fetching


@dataclasses.dataclass
class ClientStatus:
    """The record of one client since the store opened, over all the workers that have used its token.

    Attributes:
        heard: The time of its last request, in seconds since 1970.
        last_cause: Why its last task failed, if it did.
        left: Why its worker stopped, if it said so.
        approval: Where a standing site stands on the run that is offered, whose name is `asked_for`.
        awaited: If the run waits for it, why.
    """

    heard: float | None = None
    rounds_done: int = 0
    rounds_failed: int = 0
    last_failure: str = ""
    last_cause: str | None = None
    left: str = ""
    has_final_model: bool = False
    approval: str = ""
    asked_for: str = ""
    state: str = ""
    why: str = ""
    awaited: str = ""
    awaited_seconds: float = 0

    def silence(self) -> float:
        """Returns the seconds since its last request."""
        return math.inf if self.heard is None else time.time() - self.heard


def state_of(
    record: ClientStatus, member: JoinedWorker | None, refused: str | None, declined: Exception | None, lease: float
) -> tuple[str, str]:
    """Returns one of `STATES`, and why the client takes no part if it does not."""
    if refused is not None:
        return "refused", refused
    if member is None:
        return "silent", f"Its worker has stopped ({record.left})." if record.left else "It has not joined."
    if member.dismissed:
        return "finished", ""
    if record.silence() > lease:
        return "silent", f"It has not been heard from for more than {lease:g} s (`lease`)."
    if declined is not None and not member.lease:
        return record.approval, f"{str(declined)[:1].upper()}{str(declined)[1:]}."
    return "training" if member.lease else "connected", ""


def why_awaited(record: ClientStatus, member: JoinedWorker | None, task: Mapping[str, Any] | None) -> str:
    """Returns why the run waits for a client: for the task with these fields, or else for its answer to an offer."""
    approval = record.approval if task is None or task["run"] else ""
    if member is None:
        return "it is not connected"
    if approval == WAITING:  # it then polls only now and then
        return "it has yet to approve the run"
    if record.silence() > QUIET:
        return f"it has not been heard from for {record.silence():.0f} s"
    if approval == ASKED or task is None:
        return "it is building the model"
    return f"it {'is working on' if member.lease else 'has yet to fetch'} its task ({tasks.label(task)})"


def frame(rows: Mapping[str, ClientStatus]) -> Any:
    """Returns the DataFrame of `TaskStore.status`."""
    import pandas as pd

    records = list(rows.values())
    heard = pd.to_datetime([math.nan if r.heard is None else round(r.heard) for r in records], unit="s", utc=True)
    columns = {
        "state": [record.state for record in records],
        "why": [record.why for record in records],
        "last_heard": heard,
        **{name: [getattr(record, name) for record in records] for name in RECORDED},
    }
    return pd.DataFrame(columns, index=pd.Index(list(rows), name="client"))


def named(clients: Sequence[str]) -> str:
    """Returns the first few clients as text, with the number of the others."""
    more = f" and {len(clients) - _NAMED:,} more" if len(clients) > _NAMED else ""
    return ", ".join(clients[:_NAMED]) + more


class WaitingLine:
    """The line that `store.clients` shows while it waits. A terminal redraws it, and a log gets each change."""

    def __init__(self) -> None:
        self._redraws = sys.stdout.isatty() or "ipykernel" in sys.modules
        self._text, self._shown_at = "", -math.inf

    def show(self, text: str) -> None:
        if text == self._text or time.monotonic() - self._shown_at < (0.1 if self._redraws else 1):
            return
        if self._redraws:
            width = shutil.get_terminal_size().columns - 1 if sys.stdout.isatty() else None
            print(f"\r{text:<{len(self._text)}}"[:width], end="", flush=True)
        else:
            print(text, flush=True)
        self._text, self._shown_at = text, time.monotonic()

    def end(self, text: str | None = None) -> None:
        """Ends the line, so that other output can follow. If it has been shown, `text` becomes its final text."""
        if self._text and text is not None:
            self._shown_at = -math.inf
            self.show(text)
        if self._text and self._redraws:
            print(flush=True)
        self._text = ""
