"""What secure aggregation needs of an engine."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from keras_fed.aggregation import Aggregator, UpdateBatch
from keras_fed.aggregation.aggregator import AggregationContext
from keras_fed.backends.contract import Program
from keras_fed.client.results import Failure
from keras_fed.client.state import ClientState
from keras_fed.engines.contract import AdaptPass, Job
from keras_fed.engines.secure.groups import Group
from keras_fed.engines.secure.vectors import (
    SumRequest,
)

T = TypeVar("T")


class Members:
    """One group at work on one job.

    Attributes:
        ids: The members that the threshold goes by. Those without examples are left out, unless everyone counts.
        marks: For each, a name for it together with its data, by which it is known in the record of sums.
        present: Those that have not dropped out.
        purpose: Tells apart the kinds of task that read different rows.
        program: The one that they run, if they run any.
        counted: Those whose vectors are in the last sum.
        idle: Where everyone counts, those that are known to add only zeros.
        failures: Those that have dropped out, and why.
        lost: Why the group is left out, if it is.
        states: What stays with each member, if it counts.
    """

    def __init__(self, group: Group, marks: Mapping[Any, str], purpose: str, program: Program | None) -> None:
        self.group, self.ids, self.marks, self.purpose, self.program = group, list(marks), dict(marks), purpose, program
        self.present = set(marks)
        self.counted: Sequence[Any] = ()
        self.idle: Collection[Any] = ()
        self.failures: list[Failure] = []
        self.lost: Exception | None = None
        self.states: dict[Any, ClientState] = {}

    def sum(self, step: SumRequest, threshold: int, approve: Callable[[Sequence[Any]], None]) -> np.ndarray:
        """Sums over those that are present. Raises `GroupLost` if fewer than `threshold` stay to its end.

        Args:
            approve: Gets those whose vectors have come, before anything is unmasked. It raises to give the sum up.
        """
        raise NotImplementedError

    def marks_of(self, ids: Iterable[Any]) -> frozenset[str]:
        """The marks of these members, without those that are known to add nothing."""
        return frozenset(self.marks[client] for client in ids if client not in self.idle)

    def leave_out(self, ids: Collection[Any], cause: Exception) -> None:
        self.present.difference_update(ids)
        self.failures += [Failure(client, cause) for client in ids]

    def count_instead(self, marks: Collection[str]) -> None:
        """Has the members of an earlier sum count. One that is no longer in the population goes by its mark."""
        self.marks |= {mark: mark for mark in set(marks).difference(self.marks.values())}
        self.counted = [client for client, mark in self.marks.items() if mark in marks]
        self.idle = set(self.idle).difference(self.counted)
        self.failures[:] = [failure for failure in self.failures if failure.client not in self.counted]


@dataclasses.dataclass(frozen=True)
class Assignment:
    """What the groups of a cohort are to do.

    Attributes:
        kind: That of the task, such as "train" or "reads".
        everyone_counts: Whether a member without a result adds zeros, and does not drop out. Differential privacy needs
            that, since one client's data must not decide whether its whole group is left out.
        private: Whether the run has differential privacy.
        survey: For the kind "adapt".
    """

    kind: str
    job: Job
    groups: Sequence[Group]
    everyone_counts: bool = False
    private: bool = False
    survey: AdaptPass | None = None


class Transport(Protocol):
    """An engine's way to the members of groups."""

    note: str  # for the summary
    store: Any  # what all runs with the same real workers have in common, or None in a simulation

    def each(self, assignment: Assignment, course: Callable[[Members], T]) -> Iterator[T]:
        """What `course` makes of each group, in the order of the groups. It may be called on several threads."""


@dataclasses.dataclass(frozen=True)
class Unaggregated(Aggregator):
    """Stands for the server's aggregator where clients' results are kept whole. It knows which tables go by rows."""

    by_rows: Collection[int]

    def add(self, partial: Any, updates: UpdateBatch, context: AggregationContext) -> None:
        return None

    def merge(self, one: Any, other: Any) -> None:
        return None

    def needs_rows(self) -> Collection[int]:
        return self.by_rows
