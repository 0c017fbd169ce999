"""The base class of rules that see whole updates."""

from __future__ import annotations

import contextvars
from collections.abc import Mapping
from typing import Any

from keras_fed.aggregation.aggregator import Aggregate, AggregationContext, Aggregator
from keras_fed.core import settings
from keras_fed.core.update import Change, Key, Update, UpdateBatch
from keras_fed.data.clients import in_order
from keras_fed.plumbing import checks

_CURRENT: contextvars.ContextVar[AggregationContext] = contextvars.ContextVar("the context of the running `aggregate`")


@settings.stores(weighting="weighting")
class UpdateRule(Aggregator):
    """Subclass this and write `aggregate` for a rule over whole updates. All of a round's updates are kept for it.

    Attributes that are numbers, text, arrays or plain containers of those are its state: they are saved with the run,
    and put back if a round is taken back.

    Args:
        weighting: A client's weight is its number of `"examples"`, or with `"uniform"` it is 1.
    """

    weighting = "examples"

    def __init__(self, weighting: str = "examples") -> None:
        self.weighting = checks.weighting(weighting)

    @property
    def context(self) -> AggregationContext:
        """The round's number, the model's weights and the global tables. It exists only within `aggregate`."""
        try:
            return _CURRENT.get()
        except LookupError:
            raise AttributeError("A rule has a `context` only while a round calls its `aggregate`.") from None

    def aggregate(self, updates: dict[Any, Update], weight: dict[Any, float]) -> Mapping[Key, Change]:
        """Returns the change of the global weights. Both arguments are by client id, in the order of the ids."""
        raise NotImplementedError

    def add(
        self, partial: list[UpdateBatch] | None, updates: UpdateBatch, context: AggregationContext
    ) -> list[UpdateBatch]:
        return [*(partial or ()), updates]

    def merge(self, one: list[UpdateBatch], other: list[UpdateBatch]) -> list[UpdateBatch]:
        return one + other

    def finish(self, state: Any, partial: list[UpdateBatch], context: AggregationContext) -> Aggregate:
        updates: dict[Any, Update] = {}
        weight: dict[Any, float] = {}
        for batch in partial:
            updates |= batch.split(context.tables)
            weight |= zip(batch.clients, batch.weights(self.weighting).tolist(), strict=True)
        ids = in_order(list(updates))  # so that ties are broken alike on every engine
        token = _CURRENT.set(context)
        try:
            return Aggregate(self.aggregate({c: updates[c] for c in ids}, {c: weight[c] for c in ids}))
        finally:
            _CURRENT.reset(token)

    def collector(self) -> Aggregator:
        keeps_all = type(self).add is UpdateRule.add and type(self).merge is UpdateRule.merge
        return UpdateRule() if keeps_all else self
