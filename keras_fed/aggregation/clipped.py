"""Clipping as a part of aggregation, so that it holds whatever a worker sends."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np

from keras_fed.aggregation.aggregator import AggregationContext
from keras_fed.aggregation.wrapper import Wrapper
from keras_fed.core import settings
from keras_fed.core.update import GlobalTables, UpdateBatch
from keras_fed.plumbing import checks


@settings.stores(rule="rule", norm="norm")
class Clipped:
    """Scales each client's whole update down to at most the L2 norm `norm`, and then applies `rule`.

    If it is the rule of only some layers, it bounds the update of those layers together.
    """

    def __init__(self, rule: Any, norm: float) -> None:
        self.rule, self.norm = rule, checks.number("norm", norm, 0)


def clip(updates: UpdateBatch, norm: float, positions: Collection[int] | None, tables: GlobalTables) -> UpdateBatch:
    """Returns the updates, each scaled down to at most `norm` over the weights at `positions`, or over all."""
    return updates.scaled(norm / np.maximum(updates.norms(tables, positions), norm), positions)


@dataclasses.dataclass(frozen=True)
class ClippingAggregator(Wrapper):
    """Clips the update of the weights at `positions`, or of all, before it goes to `inner`."""

    norm: float
    positions: frozenset[int] | None = None

    def add(self, partial: Any, updates: UpdateBatch, context: AggregationContext) -> Any:
        return self.inner.add(partial, clip(updates, self.norm, self.positions, context.tables), context)

    def notes(self) -> list[str]:
        part = "" if self.positions is None else f" of {len(self.positions)} weights"
        return [f"Each client's update{part} is clipped to the norm {self.norm:g}.", *self.inner.notes()]
