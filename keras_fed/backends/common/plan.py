"""What a client receives and returns: the outcome of analysing a model for one kind of batch."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import keras

from keras_fed import keras_internals
from keras_fed.backends.config import Config
from keras_fed.core.plan import Plan, Weight
from keras_fed.data.batches.signature import Signature


@dataclasses.dataclass(eq=False)
class Table:
    """Weights that the model reads only by rows, by the same ids."""

    space: Any
    hidden_ids: str | None = None  # why the rows that a client reads cannot be known before it trains
    drawn: bool = False  # whether the model draws some of its ids at random
    moves_unread: str | None = None  # why rows that a client never reads change other than by a common factor
    dense: str | None = None  # any other reason to send it whole
    could_be_sparse: bool = False  # it travels whole only because of how the run was asked to go
    shrinks: set[int] = dataclasses.field(default_factory=set)  # `id`s of weights whose unread rows shrink
    needs_norm: set[int] = dataclasses.field(default_factory=set)  # and of those whose unread rows enter a penalty

    @property
    def weights(self) -> list[Any]:
        return self.space.weights

    @property
    def rows(self) -> int:
        return self.weights[0].shape[0]

    @property
    def why_dense(self) -> str | None:
        return self.hidden_ids or self.moves_unread or self.dense

    @property
    def has_proxy_row(self) -> bool:
        """Whether one more row stands for all the unread ones: it has their joint norm, and shrinks as they do."""
        return not self.why_dense and bool(self.shrinks or self.needs_norm)


@dataclasses.dataclass(eq=False, repr=False)
class ModelWeight(Weight):
    """A weight with its variable, and with what the analysis found out about it."""

    variable: Any
    table: Table | None = None
    why_dense: str | None = None
    in_algorithm: bool = False  # whether the algorithm's methods get it

    @property
    def sparse(self) -> bool:
        return self.why_dense is None

    @property
    def shrinks(self) -> bool:
        return self.table is not None and id(self.variable) in self.table.shrinks

    @functools.cached_property
    def bytes(self) -> int:
        variable = keras_internals.storage(self.variable)
        return variable.shape.num_elements() * variable.dtype.size


@dataclasses.dataclass(eq=False)
class ModelPlan(Plan):
    """The plan of one model for one kind of batch, with the trace that it was made from."""

    weights: Sequence[ModelWeight]
    model: keras.Model
    signature: Signature
    training: bool
    config: Config
    step: Any = None
    tables: list[Table] = dataclasses.field(default_factory=list)
    why_plain: str | None = None  # why clients run the step on the model itself, batch by batch

    def positions(self, table: Table) -> list[int]:
        return self._positions[table]

    @functools.cached_property
    def _positions(self) -> dict[Table, list[int]]:
        return {table: [i for i, weight in enumerate(self.weights) if weight.table is table] for table in self.tables}

    @functools.cached_property
    def variables(self) -> list[Any]:
        """Those of the weights, then others that the step only reads, such as a factor that a callback anneals."""
        optimizers = [self.model.optimizer, *keras_internals.other_optimizers(self.model).values()]
        optimizers += [self.step.optimizer.optimizer] if self.step and self.step.optimizer else []
        weights = [weight.variable for weight in self.weights]
        apart = [
            *weights,
            *(
                v
                for optimizer in optimizers
                if optimizer is not None
                for v in keras_internals.optimizer_variables(optimizer)
            ),
        ]
        if self.step is None:
            losses = keras_internals.tree.flatten(keras_internals.compile_arguments(self.model).get("loss"))
            others = [
                *keras_internals.held_variables(self.model),
                *(v for loss in losses for v in getattr(loss, "__dict__", {}).values()),
            ]
        else:
            others = [v for v in self.step.variables.values() if not self.step.assigns(v)]
        return weights + keras_internals.distinct([*apart, *others])[len(keras_internals.distinct(apart)) :]

    def sparse_tables(self) -> list[Table]:
        return [table for table in self.tables if not table.why_dense]

    def id_columns(self, table: Table) -> list[str]:
        """The columns of the data that a table's ids come from."""
        assert self.step is not None
        return self.step.columns(self.step.graph.ancestors(ids.value for ids in table.space.ids()))


def owner(model: keras.Model, variable: Any) -> str:
    """The name of the innermost layer that holds a weight."""
    holders = [layer for layer in keras_internals.layers(model) if any(v is variable for v in layer.weights)]
    return min(holders, key=lambda layer: len(keras_internals.layers(layer))).name if holders else model.name
