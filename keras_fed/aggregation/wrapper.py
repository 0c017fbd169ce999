"""The base class of aggregators that wrap another."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any

from keras_fed.aggregation.aggregator import Aggregate, AggregationContext, Aggregator
from keras_fed.core.update import UpdateBatch


@dataclasses.dataclass(frozen=True)
class Wrapper(Aggregator):
    """Passes every call on to `inner`, except those that a subclass overrides."""

    inner: Aggregator

    def add(self, partial: Any, updates: UpdateBatch, context: AggregationContext) -> Any:
        return self.inner.add(partial, updates, context)

    def merge(self, one: Any, other: Any) -> Any:
        return self.inner.merge(one, other)

    def finish(self, state: Any, partial: Any, context: AggregationContext) -> Aggregate:
        return self.inner.finish(state, partial, context)

    def for_round(self, state: Any) -> Aggregator:
        inner = self.inner.for_round(state)
        return self if inner is self.inner else dataclasses.replace(self, inner=inner)

    def collector(self) -> Aggregator:
        return dataclasses.replace(self, inner=self.inner.collector())

    def needs_rows(self) -> Collection[int]:
        return self.inner.needs_rows()

    def weighting_for(self, position: int) -> str:
        return self.inner.weighting_for(position)

    def name_for(self, position: int) -> str:
        return self.inner.name_for(position)

    def notes(self) -> list[str]:
        return self.inner.notes()
