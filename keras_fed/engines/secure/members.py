"""What secure aggregation needs of an engine: a `Transport`, which gives it each group's `Members`."""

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
    """The members of one group while they work on one job. Each transport has a subclass that implements `sum`.

    Attributes:
        ids: The members on which the threshold is based. Those without examples are left out, unless everyone counts.
        marks: For each member, the name under which it and its data appear in the record of sums.
        present: The members that have not dropped out.
        purpose: Distinguishes kinds of task that read different rows, such as training and evaluation.
        program: The client program that the members run, if the job needs one.
        counted: The members whose vectors are in the last sum.
        idle: The members that are known to add only zeros, in a job in which everyone counts.
        failures: The members that have dropped out, and why.
        lost: Why the whole group is left out, if it is.
        states: The new state of each member, which is kept only if that member counts.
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
        """Returns the sum of the present members' vectors. Raises `GroupLost` if fewer than `threshold` finish.

        Args:
            approve: Is called with the members whose vectors have arrived, before anything is unmasked. It raises to
                abandon the sum.
        """
        raise NotImplementedError

    def marks_of(self, ids: Iterable[Any]) -> frozenset[str]:
        """Returns the marks of these members, without those that are known to add nothing."""
        return frozenset(self.marks[client] for client in ids if client not in self.idle)

    def leave_out(self, ids: Collection[Any], cause: Exception) -> None:
        """Excludes these members from further sums, and reports them as failed."""
        self.present.difference_update(ids)
        self.failures += [Failure(client, cause) for client in ids]

    def count_instead(self, marks: Collection[str]) -> None:
        """Makes the members of an earlier sum the ones that count. One that has left is known by its mark."""
        self.marks |= {mark: mark for mark in set(marks).difference(self.marks.values())}
        self.counted = [client for client, mark in self.marks.items() if mark in marks]
        self.idle = set(self.idle).difference(self.counted)
        self.failures[:] = [failure for failure in self.failures if failure.client not in self.counted]


@dataclasses.dataclass(frozen=True)
class Assignment:
    """What the groups of a cohort are to do.

    Attributes:
        kind: The kind of task, such as "train" or "reads".
        everyone_counts: Whether a member without a result adds zeros instead of dropping out. Differential privacy
            needs that, since one client's data must not decide whether its whole group is left out.
        private: Whether the run has differential privacy.
        survey: The statistics to gather, if the kind is "adapt".
    """

    kind: str
    job: Job
    groups: Sequence[Group]
    everyone_counts: bool = False
    private: bool = False
    survey: AdaptPass | None = None


class Transport(Protocol):
    """Reaches the members of groups on one engine."""

    note: str  # a sentence for the summary
    store: Any  # an object that all runs with the same real workers share, or None in a simulation

    def each(self, assignment: Assignment, course: Callable[[Members], T]) -> Iterator[T]:
        """Yields `course(members)` for each group, in order. It may call `course` on several threads."""


@dataclasses.dataclass(frozen=True)
class Unaggregated(Aggregator):
    """Replaces the server's aggregator on members, whose updates are kept whole. It only says which need rows."""

    by_rows: Collection[int]

    def add(self, partial: Any, updates: UpdateBatch, context: AggregationContext) -> None:
        return None

    def merge(self, one: Any, other: Any) -> None:
        return None

    def needs_rows(self) -> Collection[int]:
        return self.by_rows
