"""The aggregator that gives each weight to a `Rule`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from keras_fed.aggregation.aggregator import Aggregate, AggregationContext, Aggregator
from keras_fed.aggregation.rule import Rule, RuleContext
from keras_fed.aggregation.sum_rules import Mean
from keras_fed.core import settings
from keras_fed.core.rows import Entries, Rows
from keras_fed.core.update import Change, Key, RowBatch, UpdateBatch, position_of
from keras_fed.plumbing import checks

_UNMERGED_BYTES = 2**25  # per weight; merging is cheaper when it is done seldom

# By key: whether the weight arrives by rows, and its rule's partial results.
Partial = dict[Key, tuple[bool, list[Entries]]]


@settings.stores(rules="rules", _weighting="_weighting", _unmerged_bytes="_unmerged_bytes")
class PerWeight(Aggregator):
    """Aggregates each weight by itself. Without arguments this is the weighted mean, for your own aggregator to use.

    Args:
        rules: By position in `model.weights`, the rules of some weights.
        weighting: The weighting of the mean, which all other weights get.
    """

    _weighting = "examples"

    def __init__(self, rules: Mapping[int, Rule] | None = None, weighting: str = "examples") -> None:
        self.rules, self._weighting = dict(rules or {}), checks.weighting(weighting)
        self._unmerged_bytes = _UNMERGED_BYTES

    @property
    def _mean(self) -> Mean:
        """The rule of all other weights. As an attribute, it would keep checkpoints from storing a subclass."""
        return Mean(self._weighting)

    @property
    def accepts_payloads(self) -> bool:  # type: ignore[override]
        return type(self).add is PerWeight.add and all(rule.accepts_payloads for rule in self.rules.values())

    def rule_for(self, key: Key) -> Rule:
        """Returns the rule for one key of an update. A table's shrinkage counts as a dense weight of one number."""
        rule = self.rules.get(position_of(key))  # type: ignore[arg-type]
        if rule is None:
            return self._mean
        return Mean(rule.weighting) if rule.tables_only and not isinstance(key, int) else rule

    def add(self, partial: Partial | None, updates: UpdateBatch, context: AggregationContext) -> Partial:
        added: Partial = {}
        for key, change in updates.changes.items():
            rule = self.rule_for(key)
            weight = updates.weights(rule.weighting)
            if isinstance(change, RowBatch) and isinstance(key, int):
                entries = Entries(change.rows, change.values, change.per_row(weight))
                added[key] = True, [rule.start_partial(entries, change.real, context.weights[key].shape[0])]
            else:
                entries = Entries(np.zeros(len(weight), np.int64), np.asarray(change), weight)
                added[key] = False, [rule.start_partial(entries, None, 1)]
        return added if partial is None else self.merge(partial, added)

    def merge(self, one: Partial, other: Partial) -> Partial:
        merged: Partial = {**one, **other}  # a weight that a device has summed is missing from that call's result
        for key, (by_rows, parts) in one.items():
            if key not in other:
                continue
            first, *waiting = parts = parts + other[key][1]
            # A dense weight is a single row, so its merged parts are no larger than one. Merge those at once.
            limit = max(self._unmerged_bytes, first.values.nbytes) if by_rows else 0
            full = sum(part.values.nbytes for part in waiting) >= limit
            merged[key] = by_rows, self.rule_for(key).merge_partials(parts) if full else parts
        return merged

    def finish(self, state: Any, partial: Partial | None, context: AggregationContext) -> Aggregate:
        update: dict[Key, Change] = {}
        for key, (by_rows, parts) in (partial or {}).items():
            rule = self.rule_for(key)
            change = rule.finish_partials(parts, self._context(rule, key, context))
            update[key] = change if by_rows else _only_row(change)
        return Aggregate(update)

    @staticmethod
    def _context(rule: Rule, key: Key, context: AggregationContext) -> RuleContext:
        cohort = context.num_examples if rule.weighting == "examples" else context.num_clients
        heat = context.heat.get(rule.weighting) if rule.uses_heat else None
        if heat is None or not isinstance(key, int):
            return RuleContext(cohort)
        return RuleContext(cohort, heat.rows.get(key), heat.everyone)

    def collector(self) -> Aggregator:
        if type(self) is not PerWeight:
            return self
        collector = PerWeight({i: _collector(rule) for i, rule in self.rules.items()}, self._weighting)
        collector._unmerged_bytes = 0  # merge at once, so that less is sent back
        return collector

    def needs_rows(self) -> Collection[int]:
        return [i for i, rule in self.rules.items() if rule.by_readers]

    def needs_heat(self) -> Collection[str]:
        return {rule.weighting for rule in self.rules.values() if rule.uses_heat}

    def weighting_for(self, position: int) -> str:
        return self.rule_for(position).weighting

    def name_for(self, position: int) -> str:
        return self.rule_for(position).name if type(self) is PerWeight else super().name_for(position)


def weighting_of_mean(aggregator: Aggregator, positions: Collection[int]) -> str | None:
    """Returns the weighting, if the aggregator takes one and the same weighted mean of all these dense weights."""
    if type(aggregator) is not PerWeight or not set(positions).isdisjoint(aggregator.needs_rows()):
        return None
    rules = [aggregator.rule_for(i) for i in positions]
    weightings = {rule.weighting if type(rule) is Mean else None for rule in rules}
    return weightings.pop() if len(weightings) == 1 else None


def _only_row(change: Rows) -> np.ndarray:
    """Returns the change of a dense weight from its one row. It is zeros if the rule did not move it."""
    first, *others = (piece.scaled().sum(axis=0) for piece in change.pieces)
    return np.asarray(sum(others, first))


def _collector(rule: Rule) -> Rule:
    """Returns a rule that collects entries as this one does, if possible without its state.

    That state may be large or hard to pickle.
    """
    if type(rule).start_partial is not Rule.start_partial or type(rule).merge_partials is not Rule.merge_partials:
        return rule
    plain = Rule(rule.weighting)
    plain.tables_only, plain.by_readers = rule.tables_only, rule.by_readers
    return plain
