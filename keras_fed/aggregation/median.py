"""The coordinate-wise median."""

import numpy as np

from keras_fed.aggregation.ranking import middle_mean
from keras_fed.aggregation.rule import Rule


class Median(Rule):
    """The median of each coordinate over the readers of its row, unweighted. A row's only reader still controls it."""

    name = "median"
    tables_only = False

    def __init__(self) -> None:
        super().__init__("uniform")

    def aggregate(self, rows: np.ndarray, values: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return middle_mean(rows, values, lambda readers: (readers - 1) // 2)
