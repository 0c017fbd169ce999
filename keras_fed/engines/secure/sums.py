"""The secure sums that the server requests from one group. `participant.py` computes what a member adds to each.

There are four kinds: "changed" asks whether an earlier count of readers still holds, "count" counts each row's readers,
"levels" finds the scale of each array, and "values" adds the arrays up.
"""

from __future__ import annotations

import dataclasses
import hashlib
import secrets
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_fed.engines.secure import protocol, record, vectors
from keras_fed.engines.secure.members import Members
from keras_fed.engines.secure.protocol import (
    GroupLost,
    too_few,
)
from keras_fed.engines.secure.record import SumRecord, UnmaskedSum
from keras_fed.engines.secure.vectors import (
    SumRequest,
    VectorLayout,
    VectorPart,
    union_name,
    withheld_name,
)
from keras_fed.errors import ClientWarning

Arrays = dict[str, np.ndarray]
Withheld = Callable[[frozenset[str]], Arrays]  # from members' marks to the rows to leave out, by part

_ONE_APART = "beside an earlier sum, this one would show a single member's values"


class CountedTable(NamedTuple):
    """A table whose readers are counted."""

    table: int  # the position of its first weight
    size: int
    apart: bool  # whether there is a second count, which leaves out reads by padding


@dataclasses.dataclass(frozen=True)
class RowUnion:
    """The rows that the members of a group read when they were counted, by table.

    Attributes:
        marks: The marks of the members that were counted.
        readers: For each of the `rows`, how many of those members read it.
        real_readers: The same without reads by padding, where those were counted separately.
        changed: How many of those members now read other rows.
        fetched: The rows that members download: the `rows`, or the whole table if the union is `lacking`.
        lacking: Whether some member reads a row that was not counted.
    """

    marks: frozenset[str] = frozenset()
    rows: Mapping[int, np.ndarray] = dataclasses.field(default_factory=dict)
    readers: Mapping[int, np.ndarray] = dataclasses.field(default_factory=dict)
    real_readers: Mapping[int, np.ndarray] = dataclasses.field(default_factory=dict)
    changed: int = 0
    fetched: Mapping[int, np.ndarray] = dataclasses.field(default_factory=dict)
    lacking: bool = False

    @classmethod
    def of(
        cls, count: UnmaskedSum | None, tables: Sequence[CountedTable], changed: int = 0, lacking: bool = False
    ) -> RowUnion:
        arrays, none = (count and count.arrays) or {}, np.zeros(0, np.int32)
        rows, readers, real = ({t: arrays.get(f"{name}.{t}", none) for t, *_ in tables} for name in _COUNT_ARRAYS)
        fetched = {table: np.arange(size, dtype=_index_type(size)) for table, size, _ in tables} if lacking else rows
        return cls(count.marks if count else frozenset(), rows, readers, real, changed, fetched, lacking)

    def arrays(self) -> Arrays:
        return {union_name(table): rows for table, rows in self.fetched.items()}

    def movers(self, table: int) -> np.ndarray:
        """Returns, for each row, how many members surely move it if any does. Masked padding moves nothing."""
        return np.where(self.real_readers[table], self.real_readers[table], self.readers[table])

    def at(self, table: int, rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Returns the entries of `counts` for these rows, and -1 for a row that was not counted."""
        places = np.searchsorted(self.rows[table], rows)
        return np.where(np.append(self.rows[table], -1)[places] == rows, np.append(counts, 0)[places], -1)


_COUNT_ARRAYS = "rows", "readers", "real"


def _index_type(size: int) -> type:
    return np.int32 if size < 2**31 else np.int64


class _Overtaken(Exception):
    """Members dropped out of a sum that must not be unmasked without them, so it is requested again."""


class GroupSums:
    """Requests sums from one group, and unmasks none that would reveal a member together with recorded ones.

    Args:
        of_all: Whether a sum is useful only if every member is in it.

    Attributes:
        download_bytes: What a member has downloaded so far, without the weights, if nobody drops out.
        upload_bytes: What a member has uploaded so far.
    """

    def __init__(self, members: Members, threshold: int, sums: SumRecord, of_all: bool) -> None:
        self._members, self._threshold, self._record, self._of_all = members, threshold, sums, of_all
        self.download_bytes = self.upload_bytes = 0

    def union(self, tables: Sequence[CountedTable], exact: bool, needed: bool) -> RowUnion:
        """Returns the group's union. Reuses an earlier count if it can, as two counts' difference reveals rows.

        Args:
            exact: Whether results depend on the numbers of readers.
            needed: Whether the group cannot do without a count. Otherwise it can download whole tables.
        """
        while tables:
            try:
                return self._union(tables, exact, needed)
            except _Overtaken:
                continue
        return RowUnion()

    def _union(self, tables: Sequence[CountedTable], exact: bool, needed: bool) -> RowUnion:
        members, question = self._members, self._rows_question()
        assert members.program is not None
        purpose = record.digest(members.purpose, [(table, apart) for table, _, apart in tables])
        form = purpose + members.program.plan.config.run.id
        held, union = self._held(question, purpose, tables), None
        if held is not None and (held.form.startswith(purpose) or not self._record.allows(question, self._marks())):
            union = self._checked(held, tables)
            if union.changed > 1:
                return self._count(tables, question, form, always=True)
            has_lost_several = len(held.marks - members.marks_of(members.ids)) > 1
            # Another run may map the same data to other rows, so it counts anew, unless just one member has changed.
            is_own = held.form == form or union.changed
            if is_own and self._marks() <= held.marks and not (exact and has_lost_several):
                return union
        if not self._record.allows(question, self._marks()):
            union = union or RowUnion.of(None, tables, lacking=True)
            is_close = bool(union.marks) and len(union.marks - self._marks()) < 2
            if is_close or not needed:
                return union
            if not self._leave_some_out(question):
                if not union.marks:
                    raise _refused()
                return union
        return self._count(tables, question, form)

    def _rows_question(self) -> str:
        """Returns the question under which counts are recorded. It stays the same when tables grow."""
        assert self._members.program is not None
        shapes = sorted(weight.shape[1:] for weight in self._members.program.plan.weights if weight.is_table)
        return f"rows{record.digest(*shapes)}-{record.OF_DATA}"

    def _held(self, question: str, purpose: str, tables: Sequence[CountedTable]) -> UnmaskedSum | None:
        """Returns the recorded count of these tables that fits the members best. Of equal ones, the latest wins."""
        marks = self._members.marks_of(self._members.ids)

        def has_tables(arrays: Mapping[str, np.ndarray]) -> bool:
            return all(f"rows.{t}" in arrays and (arrays[f"rows.{t}"][-1:] < size).all() for t, size, _ in tables)

        counts = [c for c in self._record.of(question) if c.arrays and marks & c.marks and has_tables(c.arrays)]
        return max(
            reversed(counts),
            key=lambda count: (count.form.startswith(purpose), -len(count.marks ^ marks)),
            default=None,
        )

    def _checked(self, held: UnmaskedSum, tables: Sequence[CountedTable]) -> RowUnion:
        """Asks how many members' rows have changed since this count, and how many need rows outside it."""
        assert held.arrays is not None
        step = SumRequest("changed", 2, 2, {"count": str(held.arrays["name"])}, RowUnion.of(held, tables).arrays())
        changed, lacking = self._sum(step).tolist()
        return RowUnion.of(held, tables, max(changed, lacking - len(self._marks() - held.marks)), lacking > 0)

    def _count(self, tables: Sequence[CountedTable], question: str, form: str, always: bool = False) -> RowUnion:
        """Counts each row's readers.

        Args:
            always: Skips the record's check. That is safe once several members' rows have changed, since no difference
                is then that of one member.
        """
        size, name = sum(table.size * (1 + table.apart) for table in tables), secrets.token_hex(8)
        fields = {"count": name, "tables": [list(table) for table in tables]}
        step = SumRequest("count", size, 1 if len(self._members.ids) < 2**8 else 2, fields)
        total, count = self._recorded(step, question, form, always=always)
        is_plausible, arrays = total.max(initial=0) <= len(self._members.counted), {"name": np.array(name)}
        for table, size, apart in tables:
            rows: np.ndarray = np.flatnonzero(total[:size]).astype(_index_type(size))
            found = rows, total[rows].astype(np.int32), total[size * apart :][rows].astype(np.int32)
            arrays |= {f"{what}.{table}": array for what, array in zip(_COUNT_ARRAYS, found, strict=True)}
            total = total[size * (1 + apart) :]
        count.arrays = arrays if is_plausible else None
        union = RowUnion.of(count, tables)
        self._record.keep(count)
        if not is_plausible:
            raise implausible("a row has more readers than the group has members")
        return union

    def values(
        self,
        question: str,
        parts: Sequence[VectorPart],
        fields: Mapping[str, Any],
        arrays: Mapping[str, np.ndarray],
        withheld: Withheld = lambda _: {},
        reusable: bool = True,
        settings: str = "",
    ) -> Arrays:
        """Returns the sum of each part, after a first sum that finds their scales.

        Args:
            fields: With `arrays`, what members need to compute their values.
            reusable: Whether the result may be kept, and used again if the question recurs with one member more or
                less.
            settings: A digest of how members compute their values. A kept result is used only if it has the same.
        """
        layout, arrays = VectorLayout(parts, len(self._members.ids)), dict(arrays)
        names = {id(array): name for name, array in arrays.items()}  # rows that several parts share are sent once
        described = []
        for part in parts:
            rows = None
            if part.rows is not None:
                rows = names.setdefault(id(part.rows), f"rows.{part.name}")
                arrays[rows] = part.rows
            described.append([part.name, list(part.shape), rows, part.scale_each])
        form = record.digest(settings, fields, [(part.name, part.shape, _digest(part.rows)) for part in parts])
        fields = {**fields, "parts": described, "members": layout.members}
        levels = vectors.highest(self._sum(SumRequest("levels", layout.scales * vectors.BEYOND, 8, fields, arrays)))
        if self._of_all and self._members.failures:  # a later sum that included them would reveal them
            raise GroupLost("another member of its group has failed")
        while True:
            if not self._record.allows(question, self._marks()):
                if (kept := self._kept(question, form)) is not None:
                    return kept
                if not self._leave_some_out(question):
                    raise _refused()
            try:
                total, unmasked = self._values(layout, levels, question, form, withheld)
            except _Overtaken:
                continue
            totals = layout.read(total, levels)
            unmasked.arrays = totals if reusable else None
            self._record.keep(unmasked)
            return totals

    def _values(
        self, layout: VectorLayout, levels: np.ndarray, question: str, form: str, withheld: Withheld
    ) -> tuple[np.ndarray, UnmaskedSum]:
        asked = self._marks()
        rows = withheld(asked)

        def withholds_enough(marks: frozenset[str]) -> bool:
            return marks == asked or all(len(at) == len(rows[name]) for name, at in withheld(marks).items())

        arrays = {"levels": levels, **{withheld_name(name): at for name, at in rows.items() if len(at)}}
        return self._recorded(SumRequest("values", layout.size, 8, {}, arrays), question, form, withholds_enough)

    def _kept(self, question: str, form: str) -> Arrays | None:
        """Returns an earlier sum that differs by one member, if there is one. Its members then count instead."""
        members, marks = self._members, self._marks()
        for earlier in () if self._of_all else reversed(self._record.of(question)):
            is_near = len(earlier.marks - marks) < 2 and len(marks - earlier.marks) < 2
            if is_near and earlier.form == form and (arrays := earlier.arrays):
                members.leave_out([c for c in members.present if members.marks[c] not in earlier.marks], _left_out())
                members.count_instead(earlier.marks)
                warnings.warn(
                    f"The group of client {members.ids[0]!r} keeps its first sum for this task: {_ONE_APART}.",
                    ClientWarning,
                    stacklevel=2,
                )
                return dict(arrays)
        return None

    def _leave_some_out(self, question: str) -> bool:
        """Leaves members out so that the record allows the sum, and returns whether that was possible.

        It tries all but one member, and then the members of each earlier sum.
        """
        members, marks = self._members, self._marks()
        earlier = [each.marks for each in self._record.of(question)]
        fewer = [marks - {mark} for mark in sorted(marks, key=lambda m: (any(m in each for each in earlier), m))]
        for chosen in () if self._of_all else (*fewer[:8], *(each for each in earlier if each < marks)):
            if len(chosen) >= self._threshold and self._record.allows(question, chosen):
                members.leave_out([c for c in members.present if members.marks[c] in marks - chosen], _left_out())
                return True
        return False

    def _marks(self) -> frozenset[str]:
        return self._members.marks_of(self._members.present)

    def _recorded(
        self,
        step: SumRequest,
        question: str,
        form: str,
        accepts: Callable[[frozenset[str]], bool] = lambda _: True,
        always: bool = False,
    ) -> tuple[np.ndarray, UnmaskedSum]:
        """Runs a sum, and unmasks it only if the record allows it for the members whose vectors arrived."""
        reserved: list[UnmaskedSum] = []

        def approve(survivors: Sequence[Any]) -> None:
            new = UnmaskedSum(question, self._members.marks_of(survivors), form)
            if not (accepts(new.marks) and self._record.reserve(new, always)):
                raise _Overtaken
            reserved.append(new)

        try:
            return self._sum(step, approve), reserved[0]
        except GroupLost:
            for each in reserved:
                self._record.cancel(each)
            raise

    def _sum(self, step: SumRequest, approve: Callable[[Sequence[Any]], None] = lambda _: None) -> np.ndarray:
        """Runs one secure sum, and counts its bytes."""
        if len(self._members.present) < self._threshold:
            raise too_few(len(self._members.present), self._threshold)
        down, up = protocol.traffic(len(self._members.ids), step.size, step.word_bytes)
        self.download_bytes += down + sum(array.nbytes for array in step.arrays.values())
        self.upload_bytes += up
        return self._members.sum(step, self._threshold, approve)


def _digest(rows: np.ndarray | None) -> str | None:
    return None if rows is None else hashlib.sha256(rows.astype(np.int64).tobytes()).hexdigest()


def _left_out() -> GroupLost:
    return GroupLost(f"it is left out, since {_ONE_APART}")


def _refused() -> GroupLost:
    return GroupLost(f"{_ONE_APART}. Use the same clients as before, or ones that differ by several, or other weights")


def implausible(what: str) -> GroupLost:
    """Returns the error for a total that honest members could not have produced."""
    return GroupLost(f"a member of its group has sent wrong values: {what}")
