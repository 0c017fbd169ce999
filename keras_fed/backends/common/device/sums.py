"""Adds up clients' dense changes where they are computed, so that no client's weights cross to the host.

That serves the weighted mean, and only while all changes are finite. In every other case a loop returns each client's
change.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.variables_contract import Tensor
from keras_fed.keras_internals import ops


def positions(plan: ModelPlan) -> list[int]:
    """Returns the positions of the weights that a loop sums: those in float32 that go back to the server whole."""
    whole = ((i, weight) for i, weight in enumerate(plan.weights) if weight.returns and not weight.sparse)
    return [i for i, weight in whole if keras_internals.dtype_of(weight.variable) == np.float32]


def with_stack(running: Sequence[Tensor], changes: Sequence[Tensor], factors: Tensor) -> list[Tensor]:
    """Returns running sums with some more clients added. A loop calls this in its traced code.

    Args:
        running: A sum for each of the `positions`, then the sum of all squares. All start as zeros in float32.
        changes: For each of the `positions`, an entry per client.
        factors: Each client's weight, in float32. A client that only fills a stack has 0, and finite changes.
    """
    *totals, squares = running
    for i, change in enumerate(changes):
        # Not a matrix product, for which a GPU may round its operands to 10 bits.
        totals[i] += ops.sum(change * ops.reshape(factors, (-1, *(1,) * (len(change.shape) - 1))), axis=0)
        squares += ops.sum(ops.square(change))
    return [*totals, squares]


@dataclasses.dataclass(frozen=True)
class DeviceSums:
    """The weighted sums of several clients' dense changes.

    Attributes:
        totals: By the position of the weight.
        squares: The sum of the squares of all changes, without their weights. It shows whether all were finite.
    """

    totals: dict[int, Tensor]
    squares: float

    @classmethod
    def of(cls, plan: ModelPlan, running: Sequence[Tensor]) -> DeviceSums:
        """Moves what `with_stack` returned last to the devices of the weights. This waits for the clients' steps."""
        backend = backends.active()
        assert backend.accelerators is not None
        squares = float(backend.variables.view(running[-1]))
        pairs = zip(positions(plan), running[:-1], strict=True)
        return cls({i: backend.accelerators.beside(total, plan.weights[i].variable) for i, total in pairs}, squares)

    def is_finite(self) -> bool:
        return self.squares <= float(np.finfo(np.float32).max)

    def __add__(self, other: DeviceSums) -> DeviceSums:
        return DeviceSums(
            {i: total + other.totals[i] for i, total in self.totals.items()}, self.squares + other.squares
        )

    def mean(self, position: int, cohort: float) -> DeviceChange:
        """Returns these clients' share of the mean of a cohort that has this weight in all."""
        return DeviceChange(self.totals[position] * (1 / cohort), math.sqrt(self.squares))


@dataclasses.dataclass(frozen=True)
class DeviceChange:
    """A dense weight's change, on the weight's device. `np.asarray` fetches it.

    Attributes:
        norm: An upper bound on its L2 norm, which spares the check for overflow a look at the values.
    """

    tensor: Tensor
    norm: float

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(backends.active().variables.view(self.tensor), dtype)
