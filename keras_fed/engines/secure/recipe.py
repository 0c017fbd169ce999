"""The server's side of a sum of results: what members must do to their updates, and what the totals mean.

`participant.py` is the members' side.
"""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from keras_fed.aggregation import Aggregator, PerWeight, Sum
from keras_fed.aggregation.clipped import ClippingAggregator
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.contract import Program
from keras_fed.client import traffic, validation
from keras_fed.client.named_arrays import name_of
from keras_fed.client.trainer import TablesByPosition, returned_by_rows
from keras_fed.core import settings
from keras_fed.core.rows import Entries
from keras_fed.core.task import Task
from keras_fed.core.update import SHRINK, Key
from keras_fed.engines.contract import Job
from keras_fed.engines.remote import Rates
from keras_fed.engines.round_result import RoundResult, UnionSize
from keras_fed.engines.secure import participant, sums
from keras_fed.engines.secure.members import Members
from keras_fed.engines.secure.record import Checksum
from keras_fed.engines.secure.sums import CountedTable, GroupSums, RowUnion
from keras_fed.engines.secure.vectors import (
    VectorPart,
)
from keras_fed.inspection import description, fingerprint
from keras_fed.privacy.clipped_sum import ClippedPartial, NoiseShare
from keras_fed.privacy.dp_aggregator import DPAggregator

_OF_PLAN: dict[int, str] = {}  # by the `id` of a plan, a digest of how its model is compiled


def needs_rows(plan: ModelPlan, aggregator: Aggregator, min_readers: int) -> Collection[int]:
    """Returns the positions of the tables that must arrive by rows, with their readers, even if they travel whole."""
    tables = {i: weight.table for i, weight in enumerate(plan.weights) if weight.returns and min_readers > 1}
    return sorted({*aggregator.needs_rows(), *(i for i, table in tables.items() if table and not table.moves_unread)})


def _hides_by_default(plan: ModelPlan) -> bool:
    """Returns whether `min_readers` is unset, so that rows with one reader are to be hidden."""
    return plan.config.secure is not None and plan.config.secure.min_readers is None


def _settings(task: Task, plan: ModelPlan) -> str:
    """Returns a digest of the settings that decide members' results. It is the same after a resume."""
    if (of_plan := _OF_PLAN.get(id(plan))) is None:
        of_plan = _OF_PLAN[id(plan)] = fingerprint.digest(description.training(plan.model))
        weakref.finalize(plan, _OF_PLAN.pop, id(plan), None)  # two groups may get here at once
    if not task.training:
        return of_plan
    # Only the class of a user's own method counts, since its attributes may be state.
    methods = [each if settings.is_stock(each) else type(each) for each in (plan.config.algorithm, *task.transforms)]
    work = dataclasses.replace(task.batching, by_client=None), methods
    return fingerprint.digest([of_plan, Rates(plan.model).of_round(task.round), fingerprint.of(work, "")])


class Recipe:
    """Turns one job, under one client program, into secure sums, and their totals into a `RoundResult`.

    Attributes:
        tables: The tables whose union is needed.
        exact: Whether the result depends on how many members read each row.
    """

    def __init__(self, job: Job, program: Program, min_readers: int) -> None:
        self._program, self._plan, self._min_readers = program, program.plan, min_readers
        self._settings = _settings(job.task, program.plan)
        self._global_tables = TablesByPosition(self._plan, job.source)
        plan, aggregator = self._plan, job.aggregator(self._plan)
        by_readers = aggregator.needs_rows()
        as_rows = returned_by_rows(plan, job.task, needs_rows(plan, aggregator, min_readers))
        self._expected = validation.expected_update(plan, as_rows)

        self._clips = []
        while isinstance(aggregator, ClippingAggregator):
            self._clips.append([aggregator.norm, aggregator.positions and sorted(aggregator.positions)])
            aggregator = aggregator.inner
        self._private = aggregator.collector() if isinstance(aggregator, DPAggregator) else None
        self._votes = isinstance(aggregator, DPAggregator) and aggregator.adapts
        self._noise: tuple[float, float] | None = None  # the round's deviation, and each member's share of its variance
        if isinstance(aggregator, DPAggregator) and aggregator.shared_deviation() and _hides_by_default(plan):
            self._noise = aggregator.shared_deviation(), 1 / len(job.cohort)
        self._rules = aggregator if isinstance(aggregator, PerWeight) else PerWeight(weighting="uniform")

        self._hiding = min_readers > 1 and bool(self._expected)
        self.tables: list[CountedTable] = []
        for table in plan.tables:
            positions = plan.positions(table)
            returned = [self._expected[i] for i in positions if i in self._expected]
            is_hidden = self._hiding and bool(returned)
            if not table.why_dense or is_hidden or any(form.by_rows for form in returned):
                apart = is_hidden or any(i in by_readers for i in positions)
                self.tables.append(CountedTable(positions[0], table.rows, apart))
        self.exact = bool(self._expected) and any(table.apart for table in self.tables)

    def result(self, group: GroupSums, members: Members, question: str, checksum: Checksum) -> RoundResult:
        """Has the members of one group run the job, and returns the sum of their results."""
        plan, payloads = self._plan, self._plan.payloads_by("up")
        union = group.union(self.tables, self.exact, needed=self.exact or bool(self._expected and not self._private))
        for table in plan.sparse_tables():
            for i in plan.positions(table):
                checksum.note_read(plan.weights[i].variable, union.fetched[self._table(i)])
        changes = {
            key: VectorPart(name_of(key), form.shape, self._rows(key, union)) for key, form in self._expected.items()
        }
        uploads = {key: VectorPart(participant.payload(key), spec.shape) for key, spec in payloads.items()}
        metrics = [
            VectorPart(participant.metric(i), (size,))
            for i, size in enumerate(np.diff(self._program.metrics._cuts).tolist())
        ]
        parts = [*changes.values(), *metrics, VectorPart(participant.EXAMPLES, ()), *uploads.values()]
        parts += [VectorPart(participant.VOTES, ())] * self._votes
        of_weights = [(key, part) for key, part in changes.items() if isinstance(key, int)]
        of_weights += [(key[1], part) for key, part in uploads.items() if isinstance(key, tuple)]
        of_tables = [(i, part) for i, part in of_weights if plan.weights[i].is_table and plan.weights[i].returns]
        withheld = functools.partial(self._withheld, of_tables if self._hiding else [], union)

        # A private sum is not reused: it would be released twice with the same noise from the members.
        reusable = self._private is None
        totals = group.values(question, parts, self._instructions(), union.arrays(), withheld, reusable, self._settings)

        examples, count = float(totals[participant.EXAMPLES]), len(members.counted)
        if not examples.is_integer() or examples < (0 if self._private else count):
            raise sums.implausible(f"together they have {examples:g} examples")
        for name in totals.keys() - {part.name for part in metrics}:
            if not np.abs(totals[name]).max(initial=0) < np.finfo(np.float32).max:
                raise sums.implausible(f"the sum of {name!r} is not finite")
        if not examples:
            return RoundResult(self._program)
        return RoundResult(
            self._program,
            partial=self._partial(changes, totals, union, withheld(members.marks_of(members.counted)), count),
            examples={client: 0 for client in members.counted if client not in members.idle},
            pooled_examples=int(examples),
            metrics=np.concatenate([np.zeros(0), *(totals[part.name] for part in metrics)]),
            payloads={key: totals[participant.payload(key)].astype(spec.dtype) for key, spec in payloads.items()},
            download_bytes=count * (group.download_bytes + self._weight_bytes(union)),
            upload_bytes=count * group.upload_bytes,
            plain_bytes=self._plain_bytes(union, count),
            unions=[
                UnionSize(plan.weights[table].path, len(readers), int(np.count_nonzero(readers == 1)))
                for table, readers in union.readers.items()
            ],
            states={client: members.states[client] for client in members.counted if client in members.states},
        )

    def _table(self, key: Key) -> int:
        """Returns the position that identifies this weight's table: that of the table's first weight."""
        table = self._plan.weights[key].table if isinstance(key, int) else None
        assert table is not None
        return self._plan.positions(table)[0]

    def _rows(self, key: Key, union: RowUnion) -> np.ndarray | None:
        """Returns the rows of a weight that are summed, or None if it is summed whole."""
        selected = self._private.selected.get(key) if self._private and isinstance(key, int) else None
        if not self._expected[key].by_rows:
            return selected
        table = self._table(key)
        if self._hiding:
            rows = union.rows[table][union.movers(table) >= self._min_readers]
        else:  # under differential privacy, no client's rows may decide what another sends
            rows = union.fetched[table] if self._private else union.rows[table]
        return rows if selected is None else rows[np.isin(rows, selected)]

    def _withheld(
        self, of_tables: Sequence[tuple[int, VectorPart]], union: RowUnion, marks: frozenset[str]
    ) -> dict[str, np.ndarray]:
        """Returns, by part, the places of the rows that may have too few readers among these members.

        A count does not say who reads a row. So a member that has left or changed since may have read any of them.
        """
        needed, found = max(self._min_readers, 2 + union.changed + len(union.marks - marks)), {}
        for position, part in of_tables:
            rows = np.arange(part.shape[0]) if part.rows is None else part.rows
            readers = union.at(table := self._table(position), rows, union.movers(table))
            found[part.name] = np.flatnonzero((readers < needed) & (union.lacking | (readers >= 0)))
        return found

    def _instructions(self) -> dict[str, Any]:
        """Returns the fields that tell `participant.of_results` how to weight, clip and dither an update."""
        rules = {key: self._rules.rule_for(key) for key in self._expected}
        weighted = [name_of(k) for k, rule in rules.items() if rule.weighting == "examples" and type(rule) is not Sum]
        specs = self._plan.payloads_by("up")
        weighted += [participant.payload(key) for key, spec in specs.items() if spec.weighting == "examples"]
        private = None
        if self._private is not None:
            shrinking = [i for i in self._private.selected if (SHRINK, i) in self._expected]
            norms = [[i, self._private.squared_norm(i, self._global_tables)] for i in shrinking]
            private = {"norm": self._private.norm, "selected": list(self._private.selected), "squared_norms": norms}
        tables = [[key, self._table(key)] for key, form in self._expected.items() if form.by_rows]
        dithered = [key for key in self._table_keys() if name_of(key) in weighted or self._clips or private]
        fields = {"weighted": weighted, "clips": self._clips, "private": private, "tables": tables}
        if self._noise is not None:
            deviation, share = self._noise
            fields["noise"] = {"parts": list(map(name_of, self._table_keys())), "deviation": deviation * share**0.5}
        return {**fields, "dithered": dithered}

    def _table_keys(self) -> list[int]:
        return [key for key in self._expected if isinstance(key, int) and self._plan.weights[key].is_table]

    def _partial(
        self, changes: Mapping[Key, VectorPart], totals: sums.Arrays, union: RowUnion, withheld: sums.Arrays, count: int
    ) -> Any:
        """Returns the partial result that the aggregator would have made of the updates of `count` members."""
        partial = {}
        for key, part in changes.items():
            values = totals[part.name].astype(self._expected[key].dtype)
            if part.rows is None:
                partial[key] = False, [Entries(np.zeros(1, np.int64), values[None], np.ones(1))]
                continue
            rows = part.rows.astype(np.int64)
            if len(left_out := withheld.get(part.name, ())):
                rows, values = np.delete(rows, left_out), np.delete(values, left_out, axis=0)
            readers = np.ones(len(rows))
            if self._expected[key].by_rows:
                readers = union.at(table := self._table(key), rows, union.real_readers[table]).clip(0)
            partial[key] = True, [Entries(rows, values, readers.astype(np.float64))]
        if self._private is None:
            return partial
        noised = [NoiseShare(i, changes[i].rows, count * self._noise[1]) for i in self._table_keys() if self._noise]
        return ClippedPartial(partial, float(totals.get(participant.VOTES, 0)), tuple(noised))

    def _weight_bytes(self, union: RowUnion) -> int:
        """Returns the bytes of weights that a member downloads, with the initial rows of local tables."""
        sparse = [(i, weight) for i, weight in enumerate(self._plan.weights) if weight.sparse]
        rows = sum(len(union.fetched[self._table(i)]) * weight.bytes // weight.shape[0] for i, weight in sparse)
        return rows + int(traffic.down_and_up(self._plan, {}, 1)[0][0])

    def _plain_bytes(self, union: RowUnion, count: int) -> int:
        """Returns the bytes that `count` members would have exchanged without secure aggregation.

        Only the total of their rows is known, from the counts of readers.
        """
        plan, share = self._plan, count / max(len(union.marks), 1)
        rows = {table: np.zeros(count, np.int64) for table in plan.sparse_tables()}
        for table, each in rows.items():
            each[0] = round(share * int(union.readers[plan.positions(table)[0]].sum()))
        return int(np.sum(traffic.down_and_up(plan, rows, count)))
