"""Rules by which clients' changes to a weight become one change, for `from_keras(aggregation=)`."""

from keras_fed.aggregation.robust import Clipped, Median, TrimmedMean
from keras_fed.aggregation.rule import Rule
from keras_fed.aggregation.sums import HeatCorrected, Mean, RowMean, Sum

__all__ = ["Clipped", "HeatCorrected", "Mean", "Median", "RowMean", "Rule", "Sum", "TrimmedMean"]
