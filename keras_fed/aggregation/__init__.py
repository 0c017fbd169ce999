"""How clients' updates become one change, for `from_keras(aggregation=)`."""

from keras_fed.aggregation.aggregator import Aggregate, Aggregator, Heat
from keras_fed.aggregation.aggregator import AggregationContext as Context
from keras_fed.aggregation.clipped import Clipped
from keras_fed.aggregation.per_weight import PerWeight
from keras_fed.aggregation.robust import GeometricMedian, Krum, Median, TrimmedMean
from keras_fed.aggregation.rule import Rule, RuleContext
from keras_fed.aggregation.sum_rules import HeatCorrected, Mean, RowMean, Sum, SumRule
from keras_fed.aggregation.update_rule import UpdateRule
from keras_fed.core.rows import Entries, Piece
from keras_fed.core.update import UpdateBatch

__all__ = [
    "Aggregate",
    "Aggregator",
    "Clipped",
    "Context",
    "Entries",
    "GeometricMedian",
    "Heat",
    "HeatCorrected",
    "Krum",
    "Mean",
    "Median",
    "PerWeight",
    "Piece",
    "RowMean",
    "Rule",
    "RuleContext",
    "Sum",
    "SumRule",
    "TrimmedMean",
    "UpdateBatch",
    "UpdateRule",
]
