"""The worker's adapter for secure aggregation: fetches the orders of one secure task, and answers them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from keras_fed.engines.http.protocol import tasks
from keras_fed.engines.http.protocol.wire import Declined, Message, Refusal
from keras_fed.engines.http.worker.connection import Connection
from keras_fed.engines.secure.participant import Participant
from keras_fed.engines.secure.protocol import (
    END,
    STAGES,
    SumMember,
    Violation,
    terms_of,
)
from keras_fed.engines.secure.vectors import (
    SumRequest,
    Values,
)
from keras_fed.engines.secure.work import MemberWork
from keras_fed.errors import ClientWarning, Error, gist

T = TypeVar("T")


def take_part(
    task: Mapping[str, Any], client: str, work: MemberWork, connection: Connection, floor: int, memory: dict[str, bytes]
) -> Message:
    """Answers a secure task's orders, and returns its result message, which holds nothing about the data.

    The keys live only in this call, so no later task can use them.

    Args:
        floor: The smallest threshold that the site accepts.
        memory: What `Participant` remembers between tasks of this kind.
    """
    rows = _or_nothing(task, work.rows)
    if rows is None and not task["secure"]["everyone_counts"]:
        return Message({"examples": 0})

    def values(step: SumRequest) -> Values:
        return {} if rows is None else _or_nothing(task, lambda: work.values(step)) or {}

    participant, path = Participant(rows or {}, values, memory), f"tasks/{task['lease']}"
    member, answered = None, 0
    try:
        while (stage := (order := _next(connection, path, answered)).field("stage", str)) != END:
            if stage == STAGES[0]:
                step = SumRequest(**order.field("step", dict), arrays=order.tensors)
                terms, vector = terms_of(task, step, order.field("threshold", int)), step.zeros()
                participant.add(step, vector)
                member = SumMember(terms, terms.members.index(client), vector, floor)
            if member is None:
                raise Violation("it begins in the middle of a sum")
            answered += 1
            # The version goes with the vector, since this worker counts from then on even if it is lost.
            kept = {"local_version": work.version} if work.version and stage == "masked" else {}
            connection.call(
                f"{path}/answer", Message({"number": answered, **kept}, member.answer(stage, order.tensors))
            )
    except Violation as violation:
        raise Declined(f"the site refuses an order of the secure sum, since {violation}") from None
    return Message({"secure": True})


def _next(connection: Connection, path: str, answered: int) -> Message:
    while (order := connection.call(f"{path}/order", Message({"answered": answered}))) is None:
        pass  # each call is a long poll
    return order


def _or_nothing(task: Mapping[str, Any], function: Callable[[], T]) -> T | None:
    """Returns `function()`. Under differential privacy, a failure returns None, and the server is not told."""
    try:
        return function()
    except (Refusal, Error, Violation):
        raise
    except Exception as error:
        if task["secure"]["everyone_counts"]:
            warnings.warn(f"{tasks.label(task)} adds zeros here ({gist(error)}).", ClientWarning, stacklevel=2)
            return None
        if isinstance(error, Declined):  # its reason can bound the number of examples
            raise Declined("the site has declined this task", f" That is because {error}.{error.detail}") from None
        raise
