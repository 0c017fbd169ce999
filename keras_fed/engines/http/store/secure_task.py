"""One group's task under secure aggregation, as the store holds it: a mailbox for each member."""

from __future__ import annotations

import dataclasses
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keras_fed.engines.http.protocol.joining import Introduction
from keras_fed.engines.http.protocol.wire import Message, Refusal, malformed
from keras_fed.engines.http.store.posted_task import PostedTask

END = "end"  # the stage of the last order, which a worker answers with its result
FINISHED = "finished"
FIELD_BYTES = 2**14  # more than the header of any answer or result has


@dataclasses.dataclass
class _Mailbox:
    """The orders of one member, which are numbered from 1."""

    answered: int = 0
    order: Message | None = None
    wake: Callable[[], Any] = lambda: None  # ends its long poll


class Mailboxes:
    """Passes orders to the members of a group. Each order gets at most one (client, answer) in `answers`."""

    def __init__(self, clients: Sequence[str], answers: queue.SimpleQueue[tuple[str, Any]]) -> None:
        self._mailboxes, self._answers = {client: _Mailbox() for client in clients}, answers
        self._lock = threading.Lock()

    def send(self, client: str, order: Message) -> None:
        with self._lock:
            self._mailboxes[client].order = order
            self._mailboxes[client].wake()

    def wake_all(self) -> None:
        for mailbox in self._mailboxes.values():
            mailbox.wake()

    def order(self, client: str, message: Message, wake: Callable[[], Any]) -> Message | None:
        """The member's next order, if there is one yet."""
        with self._lock:
            mailbox = self._mailboxes[client]
            if message.field("answered", int) != mailbox.answered:
                raise Refusal(409, "stale", "Its worker was started again, and so has lost the keys of this task.")
            mailbox.wake = wake
            return mailbox.order

    def answer(self, client: str, message: Message) -> None:
        number = message.field("number", int)
        with self._lock:
            mailbox = self._mailboxes[client]
            if number == mailbox.answered and number:  # the request has been repeated
                return
            if number != mailbox.answered + 1 or mailbox.order is None or self.is_at_end(client):
                raise malformed("'number' must be that of the order that is open")
            mailbox.answered, mailbox.order = number, None
            self._answers.put((client, message))

    def is_at_end(self, client: str) -> bool:
        order = self._mailboxes[client].order
        return order is not None and order.fields["stage"] == END


class SecureTask(PostedTask):
    """One group's form of a plain task. Its `results` also get the members' answers. It takes no rows and no update.

    Attributes:
        answer_bytes: More than any valid answer to the present orders has.
    """

    def __init__(self, plain: PostedTask, members: Sequence[str], everyone_counts: bool) -> None:
        fields = {**plain.fields, "secure": {"members": list(members), "everyone_counts": everyone_counts}}
        super().__init__(dataclasses.replace(plain._message, fields=fields), plain.adapted, FIELD_BYTES)
        self._plain, self.answer_bytes = plain, FIELD_BYTES
        self.mailboxes = Mailboxes(members, self.results)

    def close(self) -> None:
        self.mailboxes.wake_all()

    def weights(self, message: Message) -> Message:
        return self._plain.weights(message)

    def payloads(self) -> Message:
        return self._plain.payloads()

    def rows(self, client: str, message: Message) -> Message:
        if not message.field("norm", bool, None):
            raise malformed("in a secure task, rows come with the orders and are not asked for")
        return self._plain.rows(client, message)

    def _own_fields(self, client: str, worker: Introduction) -> Mapping[str, Any]:
        return self._plain._own_fields(client, worker)

    def _read(self, client: str, message: Message) -> Any:
        if message.tensors:
            raise malformed("the result of a secure task has no tensors")
        if message.fields.get("examples") == 0:
            return None
        if not self.mailboxes.is_at_end(client):
            raise malformed("a secure task has its result only after its last order")
        return FINISHED
