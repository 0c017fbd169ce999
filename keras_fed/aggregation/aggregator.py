"""The base class of aggregators, and what its methods are given."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from keras_fed.core.plan import Plan, Weight
from keras_fed.core.task import Sampling
from keras_fed.core.update import Change, GlobalTables, Key, UpdateBatch


@dataclasses.dataclass
class Heat:
    """Who reads each row, in the whole population and under one weighting of clients.

    Attributes:
        everyone: The weight of all clients together.
        rows: By the position of each embedding table, the weight of each row's readers together.
    """

    everyone: float = 0.0
    rows: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class AggregationContext:
    """What an aggregator knows about a round. The counts and the heat are there only in `finish`.

    Attributes:
        round: The round's number, from 0.
        weights: A `kf.algorithms.Weight` for each position in `model.weights`.
        tables: Reads the global embedding tables: `.rows(position, rows)` and `.squared_norm(position)`.
        num_clients: How many clients counted.
        num_examples: Their examples together.
        heat: By weighting, for an aggregator that asks for it.
    """

    round: int
    weights: Sequence[Weight]
    tables: GlobalTables
    num_clients: int = 0
    num_examples: int = 0
    heat: Mapping[str, Heat] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Aggregate:
    """What an aggregator makes of a round.

    Attributes:
        update: The change of the global weights. A weight that it leaves out does not move.
        state: For the next round: numbers, text, arrays, or plain containers of those. It is saved with the run.
        metrics: Numbers to add to the round's metrics, by name.
    """

    update: Mapping[Key, Change]
    state: Any = None
    metrics: Mapping[str, Any] = dataclasses.field(default_factory=dict)


class Aggregator:
    """The base class of all that turns clients' updates into one change. `Rule` and `UpdateRule` are easier to write.

    Updates arrive in batches, in no fixed grouping, and are folded into a *partial result*, which may be any value that
    can be pickled. Memory therefore need not grow with the cohort. `add` and `merge` can run on several threads or Ray
    actors at once, and `finish` runs once, on the server.

    Attributes:
        accepts_payloads: Whether it can be used with an algorithm whose payloads are averaged beside it. See `Rule`.
    """

    accepts_payloads = False

    def add(self, partial: Any, updates: UpdateBatch, context: AggregationContext) -> Any:
        """Returns `partial`, which is None at first, with these updates folded in."""
        raise NotImplementedError

    def merge(self, one: Any, other: Any) -> Any:
        """Returns two partial results as one."""
        raise NotImplementedError

    def finish(self, state: Any, partial: Any, context: AggregationContext) -> Aggregate:
        """Returns the round's change, with a new state and any metrics.

        `state` is that of the last round's `Aggregate`, at first None. Do not change it in place.
        """
        raise NotImplementedError

    # The rest is optional.

    def sampling(self, sampling: Sampling) -> Sampling:
        """Returns how the cohorts of a `fit` are to be chosen, or raises if its `sampling` cannot work."""
        return sampling

    def for_plan(self, plan: Plan) -> Aggregator:
        """Returns the aggregator for a model with these weights, or raises if there can be none."""
        return self

    def for_round(self, state: Any) -> Aggregator:
        """Returns the aggregator for the round that starts from this `state`. Override it if `add` needs that.

        It is called on what `for_plan` returned, possibly several times in a round.
        """
        return self

    def collector(self) -> Aggregator:
        """Returns an aggregator with the same `add` and `merge` for Ray's actors, which need no `finish`."""
        return self

    def needs_rows(self) -> Collection[int]:
        """Returns the positions of tables that must arrive by rows, with their readers, even if they travel whole."""
        return ()

    def needs_heat(self) -> Collection[str]:
        """Returns the weightings for which `finish` needs `context.heat`."""
        return ()

    def weighting_for(self, position: int) -> str:
        """Returns how clients are weighted in the change of this weight: `"examples"` or `"uniform"`."""
        return getattr(self, "weighting", "examples")

    def name_for(self, position: int) -> str:
        """Returns the name that `fed.summary()` and `fed.plan` show as the rule of this weight."""
        return getattr(self, "name", type(self).__name__)

    def notes(self) -> list[str]:
        """Returns sentences for `fed.summary()`."""
        return []
