"""The geometric median."""

from typing import Any

import numpy as np

from keras_fed.aggregation.update_rule import UpdateRule
from keras_fed.core.geometry import inner_products
from keras_fed.core.update import Update

_MAX_ITERATIONS = 10_000
_SMOOTHING, _TOLERANCE = 1e-7, 1e-10  # as shares of the median norm of the updates


class GeometricMedian(UpdateRule):
    """RFA (Pillutla et al., 2022): the point whose distances to all updates have the least weighted sum.

    It holds as long as faulty clients have less than half of the weight.

    Args:
        weighting: `"uniform"`, or `"examples"`. A faulty worker can claim any number of examples.
    """

    name = "geometric_median"

    def __init__(self, weighting: str = "uniform") -> None:
        super().__init__(weighting)

    def aggregate(self, updates: dict[Any, Update], weight: dict[Any, float]) -> Update:
        """Weiszfeld's iteration stays a weighted mean of the updates, so it needs only their inner products."""
        products, weights = inner_products(list(updates.values())), np.array(list(weight.values()))
        squares = np.diag(products)
        scale = np.sqrt(np.median(squares)) or np.sqrt(squares.max()) * _SMOOTHING or 1.0
        shares = weights / weights.sum()
        for _ in range(_MAX_ITERATIONS):
            distances = np.sqrt(np.maximum(squares - 2 * products @ shares + shares @ products @ shares, 0))
            pulls = weights / np.maximum(distances, _SMOOTHING * scale)
            step, shares = pulls / pulls.sum() - shares, pulls / pulls.sum()
            if step @ products @ step <= (_TOLERANCE * scale) ** 2:
                break
        return sum((update * share for update, share in zip(updates.values(), shares, strict=True)), Update())
