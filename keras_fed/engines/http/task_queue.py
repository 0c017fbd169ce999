"""Who has joined the store, and which task each has. The HTTP side and the round both go through here, under a lock."""

from __future__ import annotations

import dataclasses
import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keras_fed.engines.http import capabilities, description
from keras_fed.engines.http.joining import Introduction
from keras_fed.engines.http.open_task import OpenTask
from keras_fed.engines.http.wire import Message, Refusal


@dataclasses.dataclass
class Member:
    """A worker that has joined."""

    introduction: Introduction
    session: str = dataclasses.field(default_factory=lambda: secrets.token_hex(16))
    heard: float = dataclasses.field(default_factory=time.monotonic)
    refusal: Refusal | None = None
    lease: str | None = None
    wake: Callable[[], Any] = lambda: None  # ends its long poll
    dismissed: bool = False  # it knows that the store has closed


class TaskQueue:
    """The workers of a store, and the task that each has yet to finish."""

    def __init__(self, lease: float) -> None:
        self.lease, self.changed = lease, threading.Condition()
        self._members: dict[str, Member] = {}
        self._open: dict[str, OpenTask] = {}  # by client, until it has a result
        self.refused: dict[str, str] = {}  # why, by client
        self._expected: Mapping[str, Any] | None = None
        self._needs: Sequence[str] = ()
        self._ended: Refusal | None = None

    # For the server.

    @property
    def is_open(self) -> bool:
        return self._ended is None

    def members(self) -> dict[str, Member]:
        with self.changed:
            return {client: member for client, member in self._members.items() if member.refusal is None}

    def present(self) -> set[str]:
        return {client for client, member in self.members().items() if time.monotonic() - member.heard < self.lease}

    def expect(self, model: Mapping[str, Any]) -> None:
        """Refuses those whose model differs, now and when they join. One without data need not have built its own."""
        with self.changed:
            self._expected = model
            self._refuse_unfit()

    def require(self, needs: Sequence[str]) -> None:
        """Refuses those that lack one of these capabilities, now and when they join."""
        with self.changed:
            if needs != self._needs:
                self._needs = needs
                self._refuse_unfit()

    def _refuse_unfit(self) -> None:
        for client, member in self.members().items():
            if refusal := self._why_unfit(member.introduction):
                self.refuse(client, refusal)

    def _why_unfit(self, worker: Introduction) -> Refusal | None:
        if problem := capabilities.lacking(self._needs, worker.capabilities):
            return Refusal(409, "unable", problem)
        if (
            self._expected
            and any(worker.forms.values())
            and (found := description.difference(self._expected, worker.model))
        ):
            return _other_model(found)
        return None

    def refuse(self, client: str, refusal: Refusal) -> None:
        with self.changed:
            self._members[client].refusal, self.refused[client] = refusal, str(refusal)
            self._members[client].wake()

    def post(self, open_task: OpenTask, cohort: Sequence[str]) -> None:
        with self.changed:
            self._open = dict.fromkeys(cohort, open_task)
            for member in filter(None, map(self._members.get, cohort)):
                member.lease = None
                member.wake()

    def expire(self, late: BaseException | None = None) -> None:
        """Ends the tasks of clients that are gone, and with `late` those of all."""
        with self.changed:
            for client in list(self._open):
                member = self._members.get(client)
                if member is None or time.monotonic() - member.heard > self.lease:
                    self._end(client, TimeoutError(f"its worker was not heard from for {self.lease:g} s (`lease`)"))
                elif (cause := member.refusal or late) is not None:
                    self._end(client, cause)

    def close(self, finished: bool, patience: float) -> None:
        """Workers are sent home if the run has finished. Otherwise they wait for a store to come back."""
        with self.changed:
            self._ended = (
                Refusal(410, "closed", "The store has closed.")
                if finished
                else Refusal(503, "stopping", "The store is stopping.")
            )
            present = [self._members[client] for client in self.present()]
            for member in self._members.values():
                member.wake()
            self.changed.wait_for(lambda: all(member.dismissed for member in present), patience * finished)

    def _end(self, client: str, result: Any) -> None:
        self._open.pop(client).results.put((client, result))
        if client in self._members:
            self._members[client].lease = None

    # For requests, whose client is known from their token.

    def join(self, client: str, introduction: Introduction) -> str:
        """A worker that has been started again takes the place of the old one, and its task."""
        with self.changed:
            if self._ended is not None:
                raise self._ended.again()
            if refusal := self._why_unfit(introduction):
                self.refused[client] = str(refusal)
                raise refusal
            self.refused.pop(client, None)
            if client in self._members:
                self._members[client].wake()
            self._members[client] = Member(introduction)
            self.changed.notify_all()
            return self._members[client].session

    def poll(self, client: str, session: str, wake: Callable[[], Any]) -> Message | None:
        """A worker polls only when it is idle, so any lease that it had is void."""
        with self.changed:
            member = self._member(client)
            if member.session != session:
                raise Refusal(409, "replaced", f"Another worker has joined as {client!r}. Give each its own token.")
            member.heard, member.wake = time.monotonic(), wake
            if client not in self._open:
                return None
            member.lease = secrets.token_hex(16)
            return self._open[client].task(client, member.lease, member.introduction.names)

    def leased(self, client: str, lease: str) -> OpenTask:
        """Also renews the lease."""
        with self.changed:
            member = self._member(client)
            if member.lease != lease or client not in self._open:
                raise Refusal(409, "stale", "This task is over, or is not this worker's. Poll for the next.")
            member.heard = time.monotonic()
            return self._open[client]

    def finish(self, client: str, lease: str, result: Any, leaving: bool = False) -> None:
        """The one way for a result to count, which ends its lease."""
        with self.changed:
            self.leased(client, lease)
            self._end(client, result)
            if leaving:
                del self._members[client]

    def _member(self, client: str) -> Member:
        member = self._members.get(client)
        if member is not None and self._ended is not None:
            member.dismissed = True
            self.changed.notify_all()
        if (refusal := self._ended or (member.refusal if member else None)) is not None:
            raise refusal.again()
        if member is None:
            raise Refusal(409, "unknown", "The store does not know this worker. Join again.")
        return member


def _other_model(difference: str) -> Refusal:
    return Refusal(
        409,
        "other_model",
        f"The worker's model differs: {difference}. Make and compile it as the server's, with the same vocabularies.",
    )
