"""What an engine returns for a cohort."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, NamedTuple

import numpy as np

from keras_fed import _backend
from keras_fed.aggregation.choice import Rules
from keras_fed.aggregation.totals import Totals
from keras_fed.client.own import Own
from keras_fed.client.trainer import ClientTrainer
from keras_fed.client.updates import Updates
from keras_fed.compiler.analysis import Plan


class Failure(NamedTuple):
    client: Any
    error: BaseException


class Record(NamedTuple):
    examples: int
    metrics: np.ndarray


@dataclasses.dataclass
class Outcome:
    worker: ClientTrainer | None = None  # None, like `totals`, until a client has finished
    totals: Totals | None = None
    finished: list[Any] = dataclasses.field(default_factory=list)
    sizes: list[int] = dataclasses.field(default_factory=list)  # their numbers of examples
    failures: list[Failure] = dataclasses.field(default_factory=list)
    own: dict[Any, Own] = dataclasses.field(default_factory=dict)  # local weights after the round, by client
    records: dict[Any, Record] = dataclasses.field(default_factory=dict)  # by client, if they were asked for

    @classmethod
    def of(cls, updates: Updates, plan: Plan, rules: Rules, records: bool) -> Outcome:
        """Leaves out the clients whose updates are not finite."""
        outcome, good = cls(), updates.finite()
        if plan.training and _backend.is_loss_scaled(plan.model.optimizer):
            good &= ~np.isnan(updates.metrics).any(axis=1)  # loss scaling skips such steps, so the update looks fine
        if not good.all():
            cause = FloatingPointError("its update is not finite; look for NaN in its data, or lower the learning rate")
            outcome.failures = [Failure(client, cause) for client in itertools.compress(updates.clients, ~good)]
            updates = updates.select(good)
        if updates.clients:
            outcome.totals, outcome.finished = Totals.of(updates, rules.of, plan), updates.clients
            outcome.sizes = updates.examples.tolist()
            outcome.own = {client: own for client, own in zip(updates.clients, updates.own, strict=True) if own}
        if records:
            each = map(Record, updates.examples.tolist(), updates.metrics)
            outcome.records = dict(zip(updates.clients, each, strict=True))
        return outcome

    def add(self, part: Outcome) -> None:
        if self.totals is None:
            self.totals = part.totals
        elif part.totals is not None:
            self.totals.add(part.totals)
        self.finished += part.finished
        self.sizes += part.sizes
        self.failures += part.failures
        self.records |= part.records
        self.own |= part.own
