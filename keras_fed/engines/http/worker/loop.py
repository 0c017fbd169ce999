"""The life of a worker: it joins a store, answers its tasks until that closes, and fetches the final weights."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable

from keras_fed.engines.http.protocol.wire import Message, Refusal
from keras_fed.engines.http.worker import final_fetch
from keras_fed.engines.http.worker.answering import Session, warn
from keras_fed.engines.http.worker.connection import Connection
from keras_fed.engines.http.worker.task_handler import TaskHandler
from keras_fed.errors import EngineError, Error


class _NoFinalModel(Exception):
    """Raised inside `LentModel.lending`, so that the model gets its own weights back as after an error."""


@dataclasses.dataclass
class WorkerLoop:
    """The state of one call of `run_worker`."""

    connection: Connection
    handler: TaskHandler
    wants_final: bool
    say: Callable[[str], None]
    _session: Session | None = None
    _run: str | None = None  # the id of the last run that gave it a task

    def run(self) -> bool:
        """Works until the store closes. Returns whether the model has the final weights; if not, it is unchanged."""
        with contextlib.suppress(_NoFinalModel), self.handler.lent.lending():
            self._work_until_closed()
            self.say("The store has closed")
            self._finish()
            return True
        return False

    def _work_until_closed(self) -> None:
        introduction = {**self.handler.introduction().fields, "final_weights": self.wants_final}
        while True:
            try:
                self._work(Message({**introduction, "run": self._run}))
            except Refusal as refusal:
                if refusal.code == "closed":
                    return
                if refusal.code != "unknown":  # which means that the store has restarted
                    raise EngineError(f"The store at {self.connection.url} refused this worker. {refusal}") from None

    def _work(self, introduction: Message) -> None:
        """Joins, and does tasks until the store refuses a request."""
        self._session = session = Session(
            self.connection, self.connection.call("join", introduction) or Message(), self.say
        )
        self.say(f"Joined as {session.client!r}")
        while True:
            if (task := session.poll()) is not None:
                self._run = task.fields["run"] or self._run
                session.take(self.handler, task)

    def _finish(self) -> None:
        """Fetches the final weights, or raises `_NoFinalModel`."""
        if not self.wants_final or self._session is None:
            raise _NoFinalModel
        try:
            with final_fetch.finishing(self._session) as fetch:
                fetch(self.handler)
        except (Refusal, Error) as error:
            if self._run is not None or getattr(error, "code", None) != "no_model":
                warn(f"This worker did not get the final weights, so run_worker returns None. {error}")
            raise _NoFinalModel from None
        self.say("The model has the final weights")
