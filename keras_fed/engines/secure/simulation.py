"""Secure sums without the masks, for engines whose clients are simulated. The sums are the same, bit for bit."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from keras_fed.client.results import Failure
from keras_fed.client.rows_read import ByTable, RowsRead
from keras_fed.client.trainer import Reading, TablesByPosition
from keras_fed.data import digest
from keras_fed.data.clients import Clients
from keras_fed.engines.contract import Job, Runner
from keras_fed.engines.round_result import Details, RoundResult
from keras_fed.engines.secure import participant, record
from keras_fed.engines.secure.groups import Group
from keras_fed.engines.secure.members import Assignment, Members, T
from keras_fed.engines.secure.participant import Participant
from keras_fed.engines.secure.protocol import (
    too_few,
)
from keras_fed.engines.secure.vectors import (
    SumRequest,
    Values,
)

_KEEP_ALL = Details(update_bytes=math.inf, rows=True)
_SALT = secrets.token_bytes(16)


class Simulation:
    """The `Transport` of the local engine and of Ray. It runs a group as usual, and then adds its members' vectors."""

    note = "This engine only simulates it, without masks, so nothing is hidden from this process."
    store = None

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._memories: dict[tuple[str, Any], dict[str, bytes]] = collections.defaultdict(dict)
        self._marks: collections.deque[Marks] = collections.deque(maxlen=2)  # for the last two populations

    def each(self, assignment: Assignment, course: Callable[[Members], T]) -> Iterator[T]:
        for group in assignment.groups:
            job = dataclasses.replace(assignment.job, cohort=group.members, details=_KEEP_ALL)
            yield course(self._members(assignment, group, job))

    def _members(self, assignment: Assignment, group: Group, job: Job) -> Members:
        """Runs one group on the engine, and returns its members, ready to add their results."""
        values: Callable[[Any, SumRequest], Values]
        if (survey := assignment.survey) is not None:
            result = RoundResult()
            gathered = self._runner.gather(job, survey, result.failures)
            ids = _answering(job, result, gathered.clients, lambda one: self._runner.gather(one, survey, []).clients)
            result.rows = {client: {} for client in ids}
            # The engine has added the group's moments already, so the first member stands for all.
            once = iter([gathered.statistics.arrays()] if gathered.statistics else [])
            values = lambda client, step: next(once, {})  # noqa: E731
        elif assignment.kind == "reads":
            result = RoundResult(self._runner.prepare(job, []))
            for reading in self._runner.readings(job, result.failures):
                result.rows |= zip(reading.clients, _split(reading), strict=True)
            values = functools.partial(_scores, result.rows)
        else:
            result = self._runner.run(job)
            values = _Results(result, job, assignment.everyone_counts).values

        if assignment.everyone_counts:
            ids = group.members
            taking_part = group.members
        else:
            known = {*result.rows, *(failure.client for failure in result.failures)}
            ids = [client for client in group.members if client in known]
            taking_part = tuple(client for client in ids if client in result.rows)
        members = _Simulated(group, self._marks_for(assignment).of(ids), assignment.kind, result.program)
        members.failures, members.states, members.present = result.failures, result.states, set(taking_part)
        members.idle = set(ids).difference(result.rows)
        for number, client in enumerate(taking_part):
            memory, shares = self._memories[assignment.kind, members.marks[client]], 0 if number else len(taking_part)
            members.participants[client] = Participant(
                result.rows.get(client, {}), functools.partial(values, client), memory, shares
            )
        return members

    def _marks_for(self, assignment: Assignment) -> Marks:
        clients = assignment.job.clients
        for marks in self._marks:
            if marks.data is clients._data:
                return marks
        self._marks.append(Marks(clients, assignment.private))
        return self._marks[-1]


def _answering(job: Job, result: RoundResult, count: int, has_examples: Callable[[Job], Any]) -> Sequence[Any]:
    """Returns the `count` clients that answered. The engine does not name them, so if some are empty, each is tried."""
    failed = {failure.client for failure in result.failures}
    ids = [client for client in job.cohort if client not in failed]
    return ids if len(ids) == count else [c for c in ids if has_examples(dataclasses.replace(job, cohort=[c]))]


class _DropOut(Exception):
    """A member has no values to add, and drops out."""


class _Simulated(Members):
    """A group whose vectors are added in the clear."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.participants: dict[Any, Participant] = {}

    def sum(self, step: SumRequest, threshold: int, approve: Callable[[Sequence[Any]], None]) -> np.ndarray:
        total = step.zeros()
        for client, member in self.participants.items():
            try:
                if client in self.present:
                    member.add(step, total)
            except _DropOut:
                self.present.remove(client)
        if len(survivors := [client for client in self.ids if client in self.present]) < threshold:
            raise too_few(len(survivors), threshold)
        approve(survivors)
        self.counted, self.idle = survivors, {*self.idle, *self.present.intersection(f.client for f in self.failures)}
        return total


class _Results:
    """Computes the values of all members at once, when the first member's are needed."""

    def __init__(self, result: RoundResult, job: Job, everyone_counts: bool) -> None:
        self._result, self._job, self._everyone_counts = result, job, everyone_counts
        self._values: dict[Any, Values | participant.OutsideUnion] | None = None

    def values(self, client: Any, step: SumRequest) -> Values:
        if self._values is None:
            self._values = {}
            for results in self._result.kept or ():
                assert self._result.program is not None
                tables = TablesByPosition(self._result.program.plan, self._job.source)
                self._values |= participant.of_results(results, step, tables)
        values = self._values.get(client)
        if isinstance(values, Mapping):
            return values
        if values is not None:
            self._result.failures.append(Failure(client, values))
        if self._everyone_counts:
            return {}
        raise _DropOut


def _scores(rows: Mapping[Any, ByTable], client: Any, step: SumRequest) -> Values:
    return participant.of_reading(rows.get(client, {}), step)


def _split(reading: Reading) -> list[ByTable]:
    """Returns each client's rows, by table."""
    each: list[ByTable] = [{} for _ in reading.examples]
    for table in reading.tables:
        cuts = np.searchsorted(table.readers, np.arange(1, len(each)))
        for found, rows in zip(each, np.split(table.rows, cuts), strict=True):
            found[table.positions[0]] = RowsRead(rows, rows)
    return each


class Marks:
    """Identifies simulated clients by their data, which it reads once. Ids cannot, as every list numbers from 0.

    Args:
        secret: Whether the marks must be meaningless outside this process, as in the files of a private run.
    """

    def __init__(self, clients: Clients, secret: bool) -> None:
        self.data, self._salt = clients._data, _SALT * secret
        self._marks: dict[Any, str] = {}
        self._copies: collections.Counter[str] = collections.Counter()

    def of(self, ids: Sequence[Any]) -> dict[Any, str]:
        for client in ids:
            if client not in self._marks:
                content = self._content(client)
                self._copies[content] += 1
                self._marks[client] = record.digest(self._salt, content, self._copies[content])
        return {client: self._marks[client] for client in ids}

    def _content(self, client: Any) -> str:
        try:
            content = digest.of(data := self.data[client])
        except Exception:  # the engine has reported that client
            return repr(client)
        return content or repr((client, id(data)))  # a dataset may be endless, or differ each time
