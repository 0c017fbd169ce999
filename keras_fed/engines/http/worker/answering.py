"""Does one task and sends its result, for `run_worker` and for a standing site."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from keras_fed.engines.http.protocol import tasks
from keras_fed.engines.http.protocol.wire import Declined, Message, Refusal
from keras_fed.engines.http.worker.connection import Connection, Unreachable
from keras_fed.errors import ClientWarning, EngineError, Error, gist


class Performer(Protocol):
    """Carries out tasks of some kind."""

    def describe(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a task as `accept` gets it and the audit records it."""

    def perform(self, client: str, message: Message, connection: Connection) -> Message:
        """Does a task, and returns its result. Raises `Declined` if the site does not take it."""


def warn(text: str) -> None:
    warnings.warn(text, ClientWarning, stacklevel=3)


@dataclasses.dataclass(frozen=True)
class Session:
    """A worker's time with one store, from its `join` on.

    Attributes:
        leaves: Whether the worker leaves the population after one of our own errors, which is raised in any case.
    """

    connection: Connection
    joined: Message  # the store's answer to `join`
    say: Callable[[str], None]
    warn: Callable[[str], None] = warn
    leaves: bool = True

    @property
    def client(self) -> str:
        return self.joined.field("client", str)

    @property
    def lease_seconds(self) -> float:
        return self.joined.field("lease_seconds", int, float)

    def poll(self) -> Message | None:
        """Returns the next task, or None after a while without one."""
        return self.connection.call("poll", Message({"session": self.joined.field("session", str)}))

    def take(self, performer: Performer, task: Message) -> None:
        """Does a task, and sends its result or the reason for none."""
        began, fields = time.monotonic(), task.fields
        if self.connection.audit is not None:
            self.connection.audit.begin_task(performer.describe(fields))
        try:
            with self.renewing(f"tasks/{fields['lease']}/renew"):
                done = self._answer(performer, task)
        except Refusal as refusal:
            if refusal.code != "stale":
                raise
            self.say("The round has gone on without this worker")
        else:
            self.say(f"{tasks.label(fields)} - {done} - {time.monotonic() - began:.2f}s")

    def _answer(self, performer: Performer, task: Message) -> str:
        """Returns the outcome in a few words."""
        connection, name, path = self.connection, tasks.label(task.fields), f"tasks/{task.fields['lease']}/result"
        try:
            result = performer.perform(self.client, task, connection)
        except Refusal:
            raise
        except Declined as declined:
            connection.call(path, Message({"error": str(declined), "declined": True}))
            self.warn(f"{name} was declined here: {declined}.{declined.detail}")
            return "declined"
        except Exception as error:
            failure = {
                "error": told(error, "secure" in task.fields),
                "leaving": self.leaves and isinstance(error, Error),
            }
            with contextlib.suppress(Refusal, Unreachable):
                connection.once(path, Message(failure).encode())
            if isinstance(error, Error):
                raise
            self.warn(f"{name} failed here ({gist(error)}).")
            return "failed"
        try:
            connection.call(path, result)
        except Refusal as refusal:
            if refusal.code != "not_finite":
                raise
            self.warn(f"{name} left this client out. {refusal}")
            return "failed"
        if "examples" not in result.fields:
            return "secure" if "secure" in result.fields else "names only"
        return f"{result.fields['examples']:,} examples"

    @contextlib.contextmanager
    def renewing(self, path: str, when: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """Shows on a thread that the worker is alive. If the store closes meanwhile, the connection takes note."""
        done, connection = threading.Event(), self.connection

        def renew() -> None:
            while not done.wait(min(self.lease_seconds / 4, 2)):
                try:
                    if when():
                        connection.once(path)
                except Refusal as refusal:
                    if refusal.code == "closed" and not done.is_set():
                        connection.ended = refusal
                except (Unreachable, Error, RuntimeError):
                    continue

        threading.Thread(target=renew, name="keras_fed_lease", daemon=True).start()
        try:
            yield
        finally:
            done.set()


def told(error: Exception, is_secure: bool) -> str:
    """Returns what the server is told of an error. Its text can quote the data, except in two classes."""
    if is_secure and type(error) is not EngineError:  # even its class can reveal something
        return "it has failed, and only its own log says why"
    return gist(error) if type(error) in (EngineError, FloatingPointError) else type(error).__name__
