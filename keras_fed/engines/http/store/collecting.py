"""Waits for a store's workers on the user's thread: for the results of a task, and for sites to approve a run."""

from __future__ import annotations

import queue
import time
from collections.abc import Collection, Generator, Sequence
from typing import Any

from keras_fed.client.results import Failure
from keras_fed.engines.http.protocol.joining import WAITING
from keras_fed.engines.http.store import status
from keras_fed.engines.http.store.offering import ASKED
from keras_fed.engines.http.store.posted_task import PostedTask
from keras_fed.engines.http.store.task_queue import TaskQueue


def watch(task_queue: TaskQueue, began: float, late: BaseException | None = None) -> None:
    """Ends the tasks of silent workers, warns of refusals, and updates the progress line.

    Call it several times a second while tasks are open. With `late`, all open tasks end with that error.
    """
    task_queue.expire(late)
    task_queue.tell_refusals()
    if (on_wait := task_queue.on_wait) is not None and (awaited := task_queue.awaited()):
        on_wait(status.named(awaited), time.monotonic() - began)


def results(
    task_queue: TaskQueue, task: PostedTask, cohort: Sequence[str], failures: list[Failure]
) -> Generator[tuple[str, Any], None, None]:
    """Posts a task, and yields each client that has examples with its result, as they arrive."""
    late = TimeoutError(f"its result did not come within {task_queue.deadline:g} s (`deadline`)")
    began, checked, left = time.monotonic(), 0.0, len(cohort)
    task_queue.post(task, cohort)
    try:
        while left:
            if (now := time.monotonic()) - checked > 0.1:
                watch(task_queue, began, late if now - began > task_queue.deadline else None)
                checked = now
            try:
                client, result = task.results.get(timeout=0.1)
            except queue.Empty:
                continue
            left -= 1
            if isinstance(result, BaseException):
                failures.append(Failure(client, result))
            elif result is not None:
                yield client, result
    finally:
        task_queue.expire(late)
        task.close()


def approvals(task_queue: TaskQueue, clients: Collection[str]) -> None:
    """Returns once each of these sites that is present has approved or declined the offer, or its time is up."""
    began, line, limits = time.monotonic(), status.WaitingLine(), task_queue.limits
    patience = {ASKED: limits.deadline, WAITING: limits.approval_deadline}
    try:
        while True:
            states, waited = task_queue.answers(task_queue.present().intersection(clients)), time.monotonic() - began
            awaited = {client: state for client, state in states.items() if waited < patience.get(state, 0)}
            task_queue.awaiting = began, awaited
            if not awaited:
                return
            if unapproved := sorted(client for client, state in awaited.items() if state == WAITING):
                whom = f"{status.named(unapproved)} to approve the run"
                if task_queue.on_wait is None:
                    line.show(f"Waiting for {whom}")
            task_queue.idle(began, whom if unapproved else status.named(sorted(awaited)))
    finally:
        line.end()
        task_queue.stop_awaiting()
