"""The running result of a round: clients are folded in as they finish, so memory does not grow with the cohort."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_fed.aggregation.rows import Piece, Rows, prefers_buffer
from keras_fed.aggregation.rule import Rule
from keras_fed.client.updates import Updates
from keras_fed.compiler.analysis import Plan

_UNMERGED_BYTES = 2**25  # per weight; merging is cheaper when it is done seldom


class TableChange(NamedTuple):
    """The whole table moves by `shrink` times itself, and then some rows by the pieces."""

    pieces: list[Piece]
    shrink: float = 0.0


Change = np.ndarray | TableChange


@dataclasses.dataclass
class Totals:
    rules: Mapping[int, Rule]
    clients: int = 0
    examples: int = 0
    download_bytes: int = 0
    upload_bytes: int = 0
    metrics: Any = 0.0
    parts: dict[int, list[Rows]] = dataclasses.field(default_factory=dict)
    shrink: dict[int, float] = dataclasses.field(default_factory=dict)
    dense: set[int] = dataclasses.field(default_factory=set)
    # By table: the rows that were read, the clients that were merged in a buffer, and those that were sent all of it.
    usage: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, updates: Updates, rules: Mapping[int, Rule], plan: Plan) -> Totals:
        totals = cls(rules, len(updates.clients), int(updates.examples.sum()))
        totals.download_bytes, totals.upload_bytes = int(updates.download_bytes.sum()), int(updates.upload_bytes.sum())
        totals.metrics, totals.dense = updates.metrics.sum(axis=0), set(updates.dense)
        for i, rule in rules.items():
            weight = updates.examples.astype(np.float64) if rule.weighting == "examples" else np.ones(totals.clients)
            if i in updates.dense:
                totals.parts[i] = [
                    rule._start(Rows(np.zeros(len(weight), np.int64), updates.dense[i], weight), None, 1)
                ]
                continue
            table, rows = updates.tables[i], plan.weights[i].shape[0]
            totals.parts[i] = [rule._start(Rows(table.rows, table.values, table.per_row(weight)), table.real, rows)]
            if table.shrink is not None:
                totals.shrink[i] = float(weight @ table.shrink)
            buffered = type(rule)._start is not Rule._start and prefers_buffer(len(table.rows), rows)
            totals.usage[i] = np.array(
                [len(table.rows), buffered * totals.clients, np.sum(updates.sent_whole.get(i, 0))]
            )
        return totals

    def add(self, other: Totals) -> None:
        self.clients += other.clients
        self.examples += other.examples
        self.download_bytes += other.download_bytes
        self.upload_bytes += other.upload_bytes
        self.metrics = self.metrics + other.metrics
        self.dense |= other.dense
        for i, usage in other.usage.items():
            self.usage[i] = self.usage.get(i, 0) + usage
        for i, shrink in other.shrink.items():
            self.shrink[i] = self.shrink.get(i, 0.0) + shrink
        for i, parts in other.parts.items():
            merged, *waiting = self.parts[i] = self.parts.get(i, []) + parts
            if sum(part.values.nbytes for part in waiting) >= max(_UNMERGED_BYTES, merged.values.nbytes):
                self.parts[i] = [self.rules[i]._merge(self.parts[i])]

    def merge(self) -> None:
        """Leaves one part per weight, which is the least to send."""
        self.parts = {i: [self.rules[i]._merge(parts)] for i, parts in self.parts.items()}

    def changes(self) -> dict[int, Change]:
        found: dict[int, Change] = {}
        for i, parts in self.parts.items():
            rule = self.rules[i]
            total = self.examples if rule.weighting == "examples" else self.clients
            if i in self.dense:
                found[i] = rule._finish([rule._merge(parts)], total)[0].scaled().sum(axis=0)
            else:
                found[i] = TableChange(rule._finish(parts, total), self.shrink.get(i, 0.0) / total)
        return found
