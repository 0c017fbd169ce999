"""A worker's side of the real protocol: answers the orders of one secure task."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from keras_fed import backends
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.contract import Program
from keras_fed.client.rows_read import ByTable
from keras_fed.engines import remote
from keras_fed.engines.http.protocol import tasks
from keras_fed.engines.http.protocol.wire import Message, Refusal
from keras_fed.engines.http.store import secure_task
from keras_fed.engines.http.worker.connection import Connection
from keras_fed.engines.http.worker.consent import Declined
from keras_fed.engines.secure import sums
from keras_fed.engines.secure.members import SumRequest
from keras_fed.engines.secure.participant import Participant
from keras_fed.engines.secure.protocol.layout import Values
from keras_fed.engines.secure.protocol.member import SumMember
from keras_fed.engines.secure.protocol.terms import STAGES, Terms, Violation
from keras_fed.errors import ClientWarning, Error, gist

T = TypeVar("T")


def terms_of(task: Mapping[str, Any], step: SumRequest, threshold: int) -> Terms:
    label = json.dumps([task["kind"], task["round"], step.name])
    return Terms(label, tuple(task["secure"]["members"]), threshold, step.size, step.word_bytes)


def rows_name(position: int) -> str:
    return f"weights.{position}"


class Work:
    """What a worker puts into a secure task. This class itself is that of a worker without examples.

    Attributes:
        version: That of the state which the worker has kept of the task, if any.
    """

    version: str | None = None

    def rows(self) -> ByTable | None:
        """None if there are no examples."""
        return None

    def values(self, step: SumRequest) -> Values:
        return {}


def take_part(
    task: Mapping[str, Any], client: str, work: Work, connection: Connection, floor: int, memory: dict[str, bytes]
) -> Message:
    """Returns the task's result, which says nothing. Keys live only in this call, so no later one can use them."""
    rows = _or_nothing(task, work.rows)
    if rows is None and not task["secure"]["everyone_counts"]:
        return Message({"examples": 0})

    def values(step: SumRequest) -> Values:
        return {} if rows is None else _or_nothing(task, lambda: work.values(step)) or {}

    participant, path = Participant(rows or {}, values, memory), f"tasks/{task['lease']}"
    member, answered = None, 0
    try:
        while (stage := (order := _next(connection, path, answered)).field("stage", str)) != secure_task.END:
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
    """Under differential privacy, a worker whose own work fails adds zeros, and the server is not told."""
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


class UnionSource:
    """The `WeightSource` of a secure task. It has the rows of the group's union, and never asks the store for any."""

    def __init__(self, store: remote.WeightSource) -> None:
        self._store = store
        self._fetched: set[int] = set()
        self._plan: ModelPlan | None = None
        self._arrays: Mapping[str, np.ndarray] = {}

    def fill(self, step: SumRequest, own: ByTable) -> None:
        for table, read in own.items():
            if (union := step.arrays.get(sums.union_name(table))) is not None and not np.isin(read.rows, union).all():
                raise Violation("the union lacks rows that this member needs")
        self._arrays = step.arrays

    def agree(self, program: Program) -> None:
        self._store.agree(program)
        self._plan = program.plan

    def whole(self, held: Mapping[int, str | None]) -> remote.Whole:
        """Each weight is fetched once, though the task looks at the model twice: for its rows, and to train."""
        wanted = {i: version for i, version in held.items() if i not in self._fetched}
        self._fetched.update(wanted)
        return self._store.whole(wanted) if wanted else {}

    def rows(self, position: int, rows: np.ndarray) -> np.ndarray:
        """Zeros for a row outside the union, which only the trial of a custom metric can draw."""
        assert self._plan is not None
        weight = self._plan.weights[position]
        if not weight.sparse or weight.table is None:
            return np.asarray(backends.active().variables.read(weight.variable))[rows]
        union = self._arrays[sums.union_name(self._plan.positions(weight.table)[0])]
        values, known = self._arrays[rows_name(position)], np.isin(rows, union)
        found = np.zeros((len(rows), *values.shape[1:]), values.dtype)
        found[known] = values[np.searchsorted(union, rows[known])]
        return found

    def squared_norm(self, position: int) -> float:
        return self._store.squared_norm(position)
