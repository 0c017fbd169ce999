"""What the operator of a store is told about its clients."""

from __future__ import annotations

import dataclasses
import math
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

_NAMED = 5  # clients in one line


@dataclasses.dataclass
class ClientStatus:
    """The record of one client since the store opened, over all the workers that have used its token.

    Attributes:
        heard: The time of its last request, in seconds since 1970.
        left: Why its worker stopped, if it said so.
    """

    heard: float | None = None
    rounds_done: int = 0
    rounds_failed: int = 0
    last_failure: str = ""
    left: str = ""
    has_final_model: bool = False

    def silence(self) -> float:
        """Returns the seconds since its last request."""
        return math.inf if self.heard is None else time.time() - self.heard


def frame(rows: Mapping[str, tuple[str, str, ClientStatus]]) -> Any:
    """Returns the DataFrame of `TaskStore.status`, from each client's state, the reason for it, and its record."""
    import pandas as pd

    records = [record for _, _, record in rows.values()]
    heard = pd.to_datetime([math.nan if r.heard is None else round(r.heard) for r in records], unit="s", utc=True)
    columns = {
        "state": [state for state, _, _ in rows.values()],
        "why": [why for _, why, _ in rows.values()],
        "last_heard": heard,
        **{
            name: [getattr(record, name) for record in records]
            for name in ("rounds_done", "rounds_failed", "last_failure", "has_final_model")
        },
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
