"""The mean, corrected for how many clients read each row."""

from collections.abc import Sequence

import numpy as np

from keras_fed.aggregation.rule import RuleContext
from keras_fed.aggregation.sum_rule import SumRule
from keras_fed.core.rows import Entries, Piece, Rows


class HeatCorrected(SumRule):
    """FedSubAvg (Ding et al., 2022): the mean, times `sum(n_i, everyone) / sum(n_i, everyone who reads r)`."""

    name = "heat_corrected"
    uses_heat = True

    def finish_partials(self, partials: Sequence[Entries], context: RuleContext) -> Rows:
        pieces = []
        for part in partials:
            heat = np.zeros(len(part.rows)) if context.heat is None else context.heat.take(part.rows)
            boost = np.divide(context.population, heat, out=np.ones(len(heat)), where=heat > 0)  # 0: only padding
            pieces.append(Piece(part.rows, part.values, boost / context.cohort))
        return Rows.sum_of(pieces)
