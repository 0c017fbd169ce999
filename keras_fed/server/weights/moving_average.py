"""Swaps the model's weights with their moving averages between fits, for a server optimizer with `use_ema`."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from keras_fed import backends
from keras_fed.backends.variables_contract import Tensor
from keras_fed.server.weights import constraints


class AverageSwap:
    """Leaves the moving averages in the model after a fit, as Keras does, but lets training go on from where it was.

    If the next fit started from the averages, a loop of short fits would lose most of every round, and a run that is
    resumed and trained further would differ from one that was never stopped.

    Attributes:
        set_aside: The weights as training left them, by `id` of the variable, while the model holds their averages.
    """

    def __init__(self) -> None:
        self.set_aside: dict[int, Tensor] = {}

    def to_averages(self, pairs: Sequence[tuple[Any, Any]], frozen: Collection[int]) -> None:
        """Sets each weight aside, and gives it its average.

        Args:
            pairs: Each weight, with the variable that holds its average.
            frozen: The `id`s of the weights that must stay as they are.
        """
        for weight, average in pairs:
            self.set_aside.setdefault(id(weight), backends.active().variables.snapshot(weight))
            if id(weight) not in frozen:
                _set(weight, _shown(weight, average))

    def to_training(self, pairs: Sequence[tuple[Any, Any]], frozen: Collection[int]) -> None:
        """Undoes `to_averages`. A weight that has since been set or frozen stays, and its average restarts from it."""
        variables = backends.active().variables
        for weight, average in pairs:
            if id(weight) not in self.set_aside:
                continue
            present = variables.peek(weight)
            if id(weight) in frozen or not _equal(present, _shown(weight, average)):
                variables.write(average, present)
            else:
                _set(weight, self.set_aside[id(weight)])
        self.set_aside = {}


def _shown(weight: Any, average: Any) -> Tensor:
    """Returns the value that the model gets for a weight: its average, under its constraint."""
    return constraints.constrained(weight, backends.active().variables.peek(average))


def _equal(one: Tensor, other: Tensor) -> bool:
    view = backends.active().variables.view
    return np.array_equal(view(one), view(other), equal_nan=True)


def _set(weight: Any, value: Tensor) -> None:
    backends.active().variables.write(weight, value)
    backends.active().devices.mirror([weight])
