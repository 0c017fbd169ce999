"""Adds up clients' dense changes inside a loop's graph. `common/device/sums.py` says when a round can use that."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from keras_fed.backends.common.device import sums
from keras_fed.backends.common.plan import ModelPlan


class Summing:
    """The part of a traced function that sums. One trace serves all calls: those that need no sums ignore them.

    Args:
        returned: The positions of the weights that the function returns.
        is_on: Without it, this adds nothing to the function.

    Attributes:
        positions: Those of the weights that are summed.
        specs: The function's further arguments: each client's factor, and whether to return single clients' weights.
    """

    def __init__(self, plan: ModelPlan, returned: Sequence[int], is_on: bool) -> None:
        self._plan, self.positions = plan, sums.positions(plan) if is_on else []
        self._places = [returned.index(i) for i in self.positions]
        self.specs = [tf.TensorSpec((None,), tf.float32), tf.TensorSpec((), tf.int32)] if self.positions else []

    def arguments(self, clients: int, factors: np.ndarray | None) -> list[tf.Tensor]:
        if not self.positions:
            return []
        return [
            tf.constant(np.zeros(clients, np.float32) if factors is None else factors),
            tf.constant(int(factors is None)),
        ]

    def zeros(self) -> list[tf.Tensor]:
        shapes = [self._plan.weights[i].shape for i in self.positions]
        return [tf.zeros(shape) for shape in (*shapes, ())] if shapes else []

    def add(
        self,
        running: list[tf.Tensor],
        results: list[tf.Tensor],
        before: Sequence[tf.Tensor | None],
        given: Sequence[tf.Tensor],
        clients: slice,
    ) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """Returns the running sums with these clients added, and the results that are to be kept of them.

        Args:
            results: Starts with each returned weight, with an entry per client.
            before: What each returned weight started from, or None if its result is a change.
            given: The `arguments`.
        """
        if not self.positions:
            return running, results
        (factors, keeps), kept = given, list(results)
        changes = [results[k] if before[k] is None else results[k] - before[k] for k in self._places]
        for k in self._places:
            kept[k] = results[k][: keeps * tf.shape(results[k])[0]]
        added = sums.with_stack(running, changes, factors[clients])
        return [tf.ensure_shape(new, old.shape) for new, old in zip(added, running, strict=True)], kept

    def split(
        self, outputs: Sequence[tf.Tensor], is_wanted: bool
    ) -> tuple[Sequence[tf.Tensor], sums.DeviceSums | None]:
        """Takes the running sums off the end of what the function has returned."""
        end = len(outputs) - len(self.positions) - bool(self.positions)
        return outputs[:end], sums.DeviceSums.of(self._plan, outputs[end:]) if is_wanted else None
