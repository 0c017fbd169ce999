"""The life of a worker: it joins a store, answers its tasks until that closes, and fetches the final weights."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import time
import warnings
from collections.abc import Callable, Iterator

from keras_fed.engines.http.protocol import tasks
from keras_fed.engines.http.protocol.wire import Declined, Message, Refusal
from keras_fed.engines.http.worker.connection import Connection, Unreachable
from keras_fed.engines.http.worker.final_fetch import FinalFetch
from keras_fed.engines.http.worker.task_handler import TaskHandler
from keras_fed.errors import ClientWarning, EngineError, Error, gist

_PASSING = ("stale", "unknown")  # refusals that do not end the worker: the round has moved on, or the store restarted


class _NoFinalModel(Exception):
    """Raised inside `LentModel.lending`, so that the model gets its own weights back as after an error."""


@dataclasses.dataclass
class WorkerLoop:
    """The state of one call of `run_worker`.

    Attributes:
        final: Fetches the final weights. It is None if they are not wanted.
    """

    connection: Connection
    handler: TaskHandler
    final: FinalFetch | None
    say: Callable[[str], None]
    _joined: Message = dataclasses.field(default_factory=Message)  # the store's last answer to `join`
    _run: str | None = None  # the run id of its last task

    def run(self) -> bool:
        """Works until the store closes. Returns whether the model has the final weights; if not, it is unchanged."""
        with contextlib.suppress(_NoFinalModel), self.handler.lent.lending():
            self._work_until_closed()
            self.say("The store has closed")
            self._finish()
            return True
        return False

    def _work_until_closed(self) -> None:
        introduction = {**self.handler.introduction().fields, "final_weights": self.final is not None}
        try:
            while True:
                self._session(Message({**introduction, "run": self._run}))
        except Refusal as refusal:
            if refusal.code != "closed":
                raise EngineError(f"The store at {self.connection.url} refused this worker. {refusal}") from None

    def _session(self, introduction: Message) -> None:
        """Joins, and does tasks. Returns when the store no longer knows this worker, which must then join again."""
        self._joined = joined = self.connection.call("join", introduction) or Message()
        client, poll = joined.field("client", str), Message({"session": joined.field("session", str)})
        self.say(f"Joined as {client!r}")
        while True:
            try:
                if (task := self.connection.call("poll", poll)) is not None:
                    self._take(client, task)
            except Refusal as refusal:
                if refusal.code not in _PASSING:
                    raise
                if refusal.code == "unknown":
                    return
                self.say("The round has gone on without this worker")

    def _take(self, client: str, task: Message) -> None:
        began, fields = time.monotonic(), task.fields
        self._run = fields["run"]
        if self.connection.audit is not None:
            self.connection.audit.begin_task(self.handler.describe(fields))
        with _renewing(self.connection, fields["lease"], self._joined.fields["lease_seconds"] / 4):
            done = self._answer(client, task)
        self.say(f"{tasks.label(fields)} - {done} - {time.monotonic() - began:.2f}s")

    def _answer(self, client: str, task: Message) -> str:
        """Does a task, and sends its result or the reason for none. Returns the outcome in a few words."""
        connection, name, path = self.connection, tasks.label(task.fields), f"tasks/{task.fields['lease']}/result"
        try:
            result = self.handler.perform(client, task, connection)
        except Refusal:
            raise
        except Declined as declined:
            connection.call(path, Message({"error": str(declined), "declined": True}))
            _warn(f"{name} was declined here: {declined}.{declined.detail}")
            return "declined"
        except Exception as error:
            # An error's text can quote the data, so it is sent only for the two classes whose text does not.
            told = gist(error) if type(error) in (EngineError, FloatingPointError) else type(error).__name__
            if "secure" in task.fields and type(error) is not EngineError:  # even its class can reveal something
                told = "it has failed, and only its own log says why"
            with contextlib.suppress(Refusal, Unreachable):
                connection.once(path, Message({"error": told, "leaving": isinstance(error, Error)}).encode())
            if isinstance(error, Error):
                raise
            _warn(f"{name} failed here ({gist(error)}).")
            return "failed"
        try:
            connection.call(path, result)
        except Refusal as refusal:
            if refusal.code != "not_finite":
                raise
            _warn(f"{name} left this client out. {refusal}")
            return "failed"
        return "secure" if "secure" in result.fields else f"{result.fields['examples']:,} examples"

    def _finish(self) -> None:
        """Fetches the final weights, or raises `_NoFinalModel`."""
        if self.final is None:
            raise _NoFinalModel
        try:
            self._fetch(self.final)
        except (Refusal, Error) as error:
            if self._run is not None or getattr(error, "code", None) != "no_model":
                _warn(f"This worker did not get the final weights, so run_worker returns None. {error}")
            raise _NoFinalModel from None
        self.say("The model has the final weights")

    def _fetch(self, final: FinalFetch) -> None:
        connection, complete = self.connection, False
        connection.patience = min(connection.patience, self._joined.fields["lease_seconds"])  # as the store does
        try:
            outline = connection.call("final") or Message()
            if connection.audit is not None:
                connection.audit.begin_run(outline.fields)
            if self.handler.is_unadapted:
                self.handler.take_adapted("final", connection)
            self.handler.lent.note()
            final.run(outline)
            complete = True
        finally:
            with contextlib.suppress(Refusal, Unreachable, Error):
                connection.once("final/done", Message({"complete": complete}).encode())


def _warn(text: str) -> None:
    warnings.warn(text, ClientWarning, stacklevel=3)


@contextlib.contextmanager
def _renewing(connection: Connection, lease: str, interval: float) -> Iterator[None]:
    """Renews a task's lease on a thread. If the store closes meanwhile, the connection takes note of that."""
    done = threading.Event()

    def renew() -> None:
        while not done.wait(min(interval, 2)):
            try:
                connection.once(f"tasks/{lease}/renew")
            except Refusal as refusal:
                if refusal.code == "closed":
                    connection.ended = refusal
            except (Unreachable, Error, RuntimeError):
                continue

    threading.Thread(target=renew, name="keras_fed_lease", daemon=True).start()
    try:
        yield
    finally:
        done.set()
