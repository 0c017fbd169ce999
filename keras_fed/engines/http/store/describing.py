"""The store's side of `kf.describe`: asks the sites for their summaries, or for a secure sum of them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_fed.client.results import Failure
from keras_fed.data.statistics import summable, totals
from keras_fed.data.statistics.totals import ClientSummary, ColumnTotal
from keras_fed.engines.http.protocol import descriptions, wire
from keras_fed.engines.http.protocol.adapted_layers import AdaptedLayers
from keras_fed.engines.http.protocol.wire import Declined, Message
from keras_fed.engines.http.store import collecting, secure
from keras_fed.engines.http.store.posted_task import PostedTask
from keras_fed.engines.http.store.task_queue import TaskQueue
from keras_fed.engines.secure import record
from keras_fed.engines.secure.groups import Groups
from keras_fed.engines.secure.members import Members
from keras_fed.engines.secure.protocol import GroupLost
from keras_fed.engines.secure.sums import GroupSums
from keras_fed.engines.secure.vectors import VectorPart
from keras_fed.errors import EngineError
from keras_fed.privacy import SecureAggregation


class _Asking(PostedTask):
    """A task of `kf.describe`, whose results `read` checks."""

    def __init__(self, message: Message, read: Callable[[Message], Any]) -> None:
        super().__init__(message, AdaptedLayers(b"", ""), wire.FIELD_BYTES)
        self._reader = read

    def _read(self, client: str, message: Message) -> Any:
        return self._reader(message)


@dataclasses.dataclass
class SiteDescriber:
    """Describes the "data" or "validation_data" of some of a store's clients. Those that fail go into `failures`."""

    task_queue: TaskQueue
    data: str
    ids: Sequence[str]
    min_count: int
    failures: list[Failure]

    def __post_init__(self) -> None:
        if not self.task_queue.is_open:
            raise EngineError("The store has closed. Call kf.describe inside its `with`.")
        pages = {client for client, member in self.task_queue.members().items() if member.introduction.page_forms}
        self.failures += [Failure(c, Declined("a web page cannot describe its data")) for c in self.ids if c in pages]
        self.ids = [client for client in self.ids if client not in pages]

    @property
    def needs_secure(self) -> bool:
        """Whether a site has said that it takes part only in secure sums."""
        members = self.task_queue.members()
        return any(members[client].introduction.requires_secure for client in self.ids if client in members)

    def summaries(self) -> dict[str, ClientSummary]:
        """Returns the summary of each site that has enough examples."""
        return self._ask(None, functools.partial(descriptions.read, limits=self.task_queue.limits))

    def secure_totals(self, settings: SecureAggregation) -> tuple[dict[str, ColumnTotal], list[str]]:
        """Returns each column's total, and the clients that are in it."""
        named = self._ask([], lambda message: descriptions.read_names(message) or None)
        columns, groups, counted = totals.all_columns(named[c] for c in sorted(named)), Groups(settings, 0), list[str]()
        if not named:
            return {}, []
        self.ids = sorted(named)
        groups.check(self.ids)
        sums = record.SumRecord(self.task_queue, False, np.asarray)

        def add_up(grids: np.ndarray | None) -> summable.Arrays:
            shapes = summable.shapes(len(columns), grids)
            parts = [
                VectorPart(name, shape, scale_each=name in ("places", "moments")) for name, shape in shapes.items()
            ]
            task = _Asking(descriptions.task(self.data, self.min_count, columns, grids), lambda _: None)
            total = {name: np.zeros(shape) for name, shape in shapes.items()}
            # `adapt` asks the same question, since its sum, less this one, would show a site as well.
            question, form = f"moments-{record.OF_DATA}", record.digest(self.min_count, columns)

            def course(members: Members) -> tuple[Members, summable.Arrays | None]:
                try:
                    group = GroupSums(members, members.group.threshold, sums, of_all=False)
                    return members, group.values(question, parts, {}, {}, reusable=False, settings=form)
                except GroupLost as lost:
                    members.lost = lost
                    members.leave_out(list(members.present), lost)
                    return members, None

            present = set(self.ids).difference(failure.client for failure in self.failures)
            workers = [
                secure.WorkerGroup(self.task_queue, group, [c for c in group.members if c in present], task)
                for group in groups.of(self.ids)
            ]
            counted.clear()
            for members, found in secure.run_groups(self.task_queue, workers, task, course):
                self.failures += members.failures
                if found is not None:
                    counted.extend(members.counted)
                    total = {name: array + found[name] for name, array in total.items()}
            return total

        return dict(zip(columns, summable.pooled(add_up), strict=True)), counted

    def _ask(self, columns: Sequence[str] | None, read: Callable[[Message], Any]) -> dict[str, Any]:
        task = _Asking(descriptions.task(self.data, self.min_count, columns), read)
        return dict(collecting.results(self.task_queue, task, self.ids, self.failures))
