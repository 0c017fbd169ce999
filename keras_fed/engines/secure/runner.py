"""The `Runner` of a run with `secure=`. It gives a round what any runner gives, from sums over groups alone."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from keras_fed.adaptation import layers
from keras_fed.adaptation.request import Statistics
from keras_fed.adaptation.summaries import Arrays
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.contract import Program
from keras_fed.client.results import Failure
from keras_fed.client.trainer import Reading, TableReading
from keras_fed.client.trainer_cache import TrainerCache
from keras_fed.data.clients import Clients
from keras_fed.engines.contract import AdaptPass, AdaptResult, Engine, Job, PlanChanged, Runner, layout
from keras_fed.engines.local import Local
from keras_fed.engines.round_result import RoundResult
from keras_fed.engines.secure import participant, recipe, record
from keras_fed.engines.secure.groups import Groups
from keras_fed.engines.secure.members import Assignment, Members, T, Transport, Unaggregated
from keras_fed.engines.secure.protocol import (
    GroupLost,
)
from keras_fed.engines.secure.simulation import Simulation
from keras_fed.engines.secure.sums import CountedTable, GroupSums
from keras_fed.engines.secure.vectors import (
    VectorPart,
)
from keras_fed.errors import ArgumentError
from keras_fed.privacy import GaussianDP


class SecureRunner:
    """Wraps an engine's own runner. The cohort of each job must consist of whole groups.

    Attributes:
        record: The sums that have been unmasked.
    """

    def __init__(
        self, cache: TrainerCache, runner: Runner, transport: Transport, groups: Groups, privacy: GaussianDP | None
    ) -> None:
        self._model = model = cache.model
        self._runner, self._transport, self.groups, self._private = runner, transport, groups, privacy is not None
        self._min_readers = groups.settings._readers(privacy)
        self.record = record.SumRecord(model if transport.store is None else transport.store, self._private, cache.read)
        self.loads_here, self.has_workers = runner.loads_here, runner.has_workers

    def run(self, job: Job) -> RoundResult:
        """Runs the cohort group by group, and merges the groups' sums."""
        if not self.has_workers and is_central(job.clients):
            return self._runner.run(job)
        kind = "reconstruct" if job.task.reconstructing else "train" if job.task.training else "evaluate"
        result = RoundResult(kept=None)
        question = functools.cache(lambda: f"{kind}-{self.record.checksum.of(self._model)}")  # once the model is built
        course = functools.partial(self._results, job, question)
        for part in self._each(kind, job, course, result.failures, self._private and job.task.returns_update):
            assert part.program is not None
            if result.program not in (None, part.program) and layout(result.program) != layout(part.program):
                raise PlanChanged
            result.add(part, job.aggregator(part.program.plan), job.details)
        return result

    def prepare(self, job: Job, failures: list[Failure]) -> Program | None:
        return self._runner.prepare(job, failures)

    def readings(self, job: Job, failures: list[Failure]) -> Iterator[Reading]:
        """Yields, for each group, made-up clients of one example that give every row its true number of readers."""
        return self._each("reads", job, _stand_ins, failures)

    def scores(self, job: Job, candidates: Mapping[int, range], failures: list[Failure]) -> dict[int, Any] | None:
        """Returns the sum of all clients' scores for `RowSelection`, or None if no group has given its sum."""
        total: dict[int, Any] = {}
        for scores in self._each("reads", job, functools.partial(_scores, candidates), failures, everyone_counts=True):
            total = {position: total.get(position, 0) + values for position, values in scores.items()}
        return total or None

    def gather(self, job: Job, survey: AdaptPass, failures: list[Failure]) -> AdaptResult:
        """Sums the clients' moments for `Normalization` layers, and refuses any other adaptable layer."""
        request, adaptable = survey.request, layers.adaptable(self._model)
        if not request.positions:
            return self._runner.gather(job, survey, failures)
        for layer in (adaptable[i] for i in request.positions):
            if not isinstance(layer, keras.layers.Normalization):
                raise ArgumentError(
                    f"With `secure`, {layers.described(layer)} cannot be adapted: each client would have to show its "
                    "own words or values, which a sum cannot hide. Give the layer a public vocabulary or fixed bins, "
                    "or use Hashing."
                )
        total, clients = Statistics(adaptable, request), 0
        course = functools.partial(_moments, total.arrays(), record.digest(request))
        for count, arrays in self._each("adapt", job, course, failures, survey=survey):
            total.check(arrays)
            total.merge(arrays)
            clients += count
        return AdaptResult(clients, None, total)

    def describe(self, program: Program) -> str:
        return f"{self._runner.describe(program)} Aggregation is secure. {self._transport.note}"

    def _each(
        self,
        kind: str,
        job: Job,
        course: Callable[[GroupSums, Members], T],
        failures: list[Failure],
        everyone_counts: bool = False,
        survey: AdaptPass | None = None,
    ) -> Iterator[T]:
        """Yields `course(sums, members)` for each group that meets its threshold.

        The members of other groups are added to `failures`.
        """

        def of_group(members: Members) -> tuple[list[T], list[Failure]]:
            try:
                if (members.program is None and survey is None) or not members.ids:
                    return [], members.failures
                of_all = not self.has_workers and kind in ("evaluate", "reconstruct", "adapt")
                sums = GroupSums(members, self._threshold(kind, members, len(job.cohort)), self.record, of_all)
                return [course(sums, members)], members.failures
            except GroupLost as lost:
                members.lost = lost
                failed = {failure.client for failure in members.failures}
                return [], [*members.failures, *(Failure(c, lost) for c in members.ids if c not in failed)]

        def unaggregated(plan: ModelPlan) -> Unaggregated:
            return Unaggregated(recipe.needs_rows(plan, job.aggregator(plan), self._min_readers))

        if self.has_workers and not self.groups.standing:  # so that revoking members cannot lower a threshold
            self.groups.for_training(job.clients._ids)
        cohort = set(job.cohort)
        groups = [group for group in self.groups.of(job.clients._ids) if group.members[0] in cohort]
        if {client for group in groups for client in group.members} != cohort:
            raise AssertionError("the cohort of a secure task must be whole groups")
        assignment = Assignment(
            kind, dataclasses.replace(job, aggregator=unaggregated), groups, everyone_counts, self._private, survey
        )
        for found, failed in self._transport.each(assignment, of_group):
            failures += failed
            yield from found

    def _threshold(self, kind: str, members: Members, cohort: int) -> int:
        """Returns how many members must finish. Members without data lower it, but not those that have left."""
        group, threshold = members.group, self.groups.settings._threshold(len(members.ids))
        if self.has_workers or kind == "train":  # otherwise the ids may be those of other clients
            threshold = max(threshold, group.threshold - (len(group.members) - len(members.ids)))
        # If `min_clients` rejected a sum after it was unmasked, the record would bar a retry with the missing member.
        return max(threshold, self.groups.min_clients - (cohort - len(group.members))) if kind == "train" else threshold

    def _results(self, job: Job, question: Callable[[], str], sums: GroupSums, members: Members) -> RoundResult:
        assert members.program is not None
        return recipe.Recipe(job, members.program, self._min_readers).result(
            sums, members, question(), self.record.checksum
        )


def transport_of(engine: Engine, runner: Runner) -> Transport:
    """Returns the transport for the runner that this engine has started, or raises if it cannot do secure sums.

    The local engine simulates them. Any other engine that supports them has a method `_transport(runner)`.
    """
    if isinstance(engine, Local):
        return Simulation(runner)
    if (make := getattr(engine, "_transport", None)) is None:
        raise ArgumentError(
            f'The engine {type(engine).__name__} cannot do `secure`. Use "local" or "ray" to simulate it.'
        )
    return make(runner)


def is_central(clients: Clients) -> bool:
    """Returns whether these clients stand for `validation_data=(x, y)`, which is the server's own data."""
    return len(clients) == 1 and "validation_data" in clients


def _moments(zeros: Arrays, request: str, sums: GroupSums, members: Members) -> tuple[int, Arrays]:
    """Returns how many members counted, and the sum of their moments. Each feature has its own scale."""
    parts = [VectorPart(name, array.shape, scale_each=True) for name, array in zeros.items()]
    totals = sums.values(f"moments-{record.OF_DATA}", parts, {"request": request}, {})
    return len(members.counted), totals


def _stand_ins(sums: GroupSums, members: Members) -> Reading:
    """Counts each row's readers in one group, and returns made-up clients that have the same counts."""
    assert members.program is not None
    plan = members.program.plan
    tables = {plan.positions(table)[0]: table for table in plan.tables if not table.hidden_ids}
    union = sums.union(
        [CountedTable(first, table.rows, False) for first, table in tables.items()], exact=True, needed=True
    )
    readings = []
    for first, table in tables.items():
        counts = union.real_readers[first].astype(np.int64)
        readers = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        readings.append(TableReading(plan.positions(table), table.rows, np.repeat(union.rows[first], counts), readers))
    return Reading(np.ones(len(union.marks) or len(members.present), np.int64), readings)


def _scores(candidates: Mapping[int, range], sums: GroupSums, members: Members) -> dict[int, np.ndarray]:
    """Returns the sum of one group's scores for `RowSelection`, by the position of each table."""
    assert members.program is not None
    plan = members.program.plan
    tables = {i: plan.positions(table)[0] for table in plan.tables for i in plan.positions(table) if i in candidates}
    parts = [VectorPart(participant.scores(table), (len(candidates[i]),)) for i, table in tables.items()]
    fields = {"candidates": [[table, candidates[i].start] for i, table in tables.items()]}
    totals = sums.values(f"scores{record.digest(fields)}-{record.OF_DATA}", parts, fields, {})
    return {i: totals[participant.scores(table)] for i, table in tables.items()}
