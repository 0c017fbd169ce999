"""The coordinate-wise trimmed mean."""

import numpy as np

from keras_fed.aggregation.ranking import middle_mean
from keras_fed.aggregation.rule import Rule
from keras_fed.plumbing import checks


class TrimmedMean(Rule):
    """The unweighted mean of each coordinate over the readers of its row, less the share `trim` at each end."""

    name = "trimmed_mean"
    tables_only = False

    def __init__(self, trim: float = 0.2) -> None:
        super().__init__("uniform")
        self.trim = checks.number("trim", trim, 0, 0.5, ends="[)")

    def aggregate(self, rows: np.ndarray, values: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return middle_mean(rows, values, lambda readers: int(self.trim * readers))
