"""The store's adapter for secure aggregation: passes the messages of each secure sum to and from the workers."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import queue
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_fed.backends.contract import Program
from keras_fed.client.results import Failure
from keras_fed.client.state import ClientState
from keras_fed.engines.http.protocol.joining import Introduction
from keras_fed.engines.http.protocol.wire import Message, Refusal, malformed
from keras_fed.engines.http.store import collecting, open_task
from keras_fed.engines.http.store.posted_task import PostedTask, WorkerFailed
from keras_fed.engines.http.store.task_queue import TaskQueue
from keras_fed.engines.secure import record
from keras_fed.engines.secure.groups import Group
from keras_fed.engines.secure.members import Assignment, Members, T
from keras_fed.engines.secure.protocol import (
    END,
    SEALED_BYTES,
    STAGES,
    GroupLost,
    SumCollector,
    Violation,
    terms_of,
)
from keras_fed.engines.secure.vectors import (
    SumRequest,
    rows_name,
    union_name,
)

if TYPE_CHECKING:
    from keras_fed.engines.http.store.runner import StoreRunner

_GROUPS_AT_ONCE = 32
FINISHED = "finished"
FIELD_BYTES = 2**14  # an upper bound on the header of an answer or a result


@dataclasses.dataclass
class _Mailbox:
    """One member's open order, and how many it has answered. Orders are numbered from 1."""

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
        """Returns the member's next order, or None if there is none yet. `wake` is called when one comes."""
        with self._lock:
            mailbox = self._mailboxes[client]
            if message.field("answered", int) != mailbox.answered:
                raise Refusal(409, "stale", "Its worker was started again, and so has lost the keys of this task.")
            mailbox.wake = wake
            return mailbox.order

    def answer(self, client: str, message: Message) -> None:
        """Accepts a member's answer to its open order, and ignores a repeated one."""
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
    """A task as it is posted to one group. It accepts no request for rows and no update, only answers to orders.

    Attributes:
        answer_bytes: An upper bound on the size of a valid answer to the present orders.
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


class StoreTransport:
    """The `Transport` of a task store."""

    note = "Workers mask all that they send."

    def __init__(self, runner: StoreRunner, task_queue: TaskQueue) -> None:
        self.runner, self.task_queue = runner, task_queue
        self.store = task_queue

    def each(self, assignment: Assignment, course: Callable[[Members], T]) -> Iterator[T]:
        job, failures = assignment.job, list[Failure]()
        plain: PostedTask
        if assignment.survey is not None:
            program, plain = None, self.runner.open_survey(job, assignment.survey)
        elif (program := self.runner.prepare(job, failures)) is not None:
            plain = self.runner.open_task(assignment.kind, job, program)
        else:
            for group in assignment.groups:
                members = Members(group, {}, assignment.kind, None)
                members.failures = [failure for failure in failures if failure.client in group.members]
                yield course(members)
            return
        idle, groups = self.runner.without_data(job), []
        for group in assignment.groups:
            ids = [client for client in group.members if assignment.everyone_counts or client not in idle]
            groups.append(WorkerGroup(self.task_queue, group, ids, plain, assignment, program))
            groups[-1].idle = idle.intersection(ids)
        yield from run_groups(self.task_queue, groups, plain, course)
        kept = {client: state for workers in groups for client, state in workers.final_states.items()}
        self.runner.note_states(job, kept)


def run_groups(
    task_queue: TaskQueue, groups: Sequence[WorkerGroup], plain: PostedTask, course: Callable[[Members], T]
) -> Iterator[T]:
    """Yields `course(members)` for each group, in order. Each has a thread, so a slow member holds up only its own."""
    began = time.monotonic()
    with contextlib.closing(plain), concurrent.futures.ThreadPoolExecutor(_GROUPS_AT_ONCE) as pool:
        futures = [pool.submit(workers.run, course) for workers in groups]
        try:
            while futures:
                while not concurrent.futures.wait(futures[:1], 0.1).done:
                    collecting.watch(task_queue, began)
                yield futures.pop(0).result()
        finally:
            for workers in groups:
                workers.is_abandoned = True


class WorkerGroup(Members):
    """One group of real workers, from the posting of its task to its end. A task of no run has no `assignment`."""

    def __init__(
        self,
        task_queue: TaskQueue,
        group: Group,
        ids: Sequence[str],
        plain: PostedTask,
        assignment: Assignment | None = None,
        program: Program | None = None,
    ) -> None:
        kind, data = plain.fields["kind"], plain.fields["data"]
        super().__init__(group, {c: record.digest(data, c) for c in ids}, f"{kind} {data}", program)
        self._queue, self._deadline, self._assignment = task_queue, task_queue.deadline, assignment
        self._numbers = {client: number for number, client in enumerate(ids)}
        # Members that dropped out after their vectors arrived. They count as failed only if another sum follows.
        self._gone: list[Failure] = []
        self.final_states: Mapping[Any, ClientState] = {}
        self.is_abandoned = False
        self._task = SecureTask(plain, ids, assignment is not None and assignment.everyone_counts)

    def run(self, course: Callable[[Members], T]) -> T:
        """Posts the group's task, returns `course(self)`, and ends the task."""
        try:
            if not self.is_abandoned:
                self._queue.post(self._task, self.ids)
            found = course(self)
            if self.lost is None:
                self.final_states = {client: self.states[client] for client in self.counted if client in self.states}
                self._exchange(dict.fromkeys(self.present, Message({"stage": END})), lambda *_: None)
            return found
        finally:
            self._queue.end(self._task, self.ids, self.lost or GroupLost("the server has given the task up"))
            self._task.close()

    def leave_out(self, ids: Collection[Any], cause: Exception) -> None:
        super().leave_out(ids, cause)
        self._queue.end(self._task, ids, cause)

    def sum(self, step: SumRequest, threshold: int, approve: Callable[[Sequence[Any]], None]) -> np.ndarray:
        terms = terms_of(self._task.fields, step, threshold)
        collector = SumCollector(terms, [self._numbers[client] for client in self.present])
        self._task.answer_bytes = FIELD_BYTES + max(step.word_bytes * terms.masked_size, SEALED_BYTES * len(self.ids))
        described = {name: getattr(step, name) for name in ("name", "size", "word_bytes", "fields")}
        first = Message({"stage": STAGES[0], "step": described, "threshold": threshold}, self._with_rows(step))

        def take(client: str, answer: Message) -> None:
            version = open_task.local_version(answer)
            collector.take(self._numbers[client], answer.tensors)
            if version is not None:
                self.states[client] = ClientState(version=version)

        try:
            for stage in STAGES:
                requests = {self.ids[number]: arrays for number, arrays in collector.requests(stage).items()}
                if stage == STAGES[-1]:
                    approve([self.ids[number] for number in collector.survivors])
                orders = {c: Message({"stage": stage}, arrays) for c, arrays in requests.items()}
                self._exchange(dict.fromkeys(orders, first) if stage == STAGES[0] else orders, take)
            total = collector.total()
        except Exception:
            self.failures += self._gone
            self._gone = []
            raise
        self.counted = [self.ids[number] for number in collector.survivors]
        self.failures += [failure for failure in self._gone if failure.client not in self.counted]
        self._gone = [failure for failure in self._gone if failure.client in self.counted]
        return total

    def _with_rows(self, step: SumRequest) -> dict[str, np.ndarray]:
        """Returns the request's arrays. Just before members train, it adds the values of the union's rows."""
        arrays = dict(step.arrays)
        if step.name == "levels" and self.program is not None and self._assignment is not None:
            plan = self.program.plan
            for table in plan.sparse_tables():
                if (rows := step.arrays.get(union_name(plan.positions(table)[0]))) is not None:
                    rows = rows.astype(np.int64)
                    for i in plan.positions(table):
                        arrays[rows_name(i)] = self._assignment.job.source.rows(plan.weights[i].variable, rows)
        return arrays

    def _exchange(self, orders: Mapping[str, Message], take: Callable[[str, Message], None]) -> None:
        """Sends the orders, and returns when each member has answered or dropped out."""
        waiting, end = self.present.intersection(orders), time.monotonic() + self._deadline
        for client in waiting:
            self._task.mailboxes.send(client, orders[client])
        while waiting:
            if self.is_abandoned:
                raise GroupLost("the server has given the task up")
            try:
                client, found = self._task.results.get(timeout=0.1)
            except queue.Empty:
                if time.monotonic() > end:
                    late = TimeoutError(f"its answer did not come within {self._deadline:g} s (`deadline`)")
                    self._queue.end(self._task, list(waiting), late)
                continue
            if client not in self.present:
                continue
            waiting.discard(client)
            if isinstance(found, Message):
                try:
                    take(client, found)
                    continue
                except (Violation, Refusal) as problem:
                    found = problem if isinstance(problem, Refusal) else malformed(str(problem))
                    self._queue.end(self._task, [client], found)
            self.present.remove(client)
            if found != FINISHED:
                self._gone.append(Failure(client, found or WorkerFailed("it has no examples for this task")))
