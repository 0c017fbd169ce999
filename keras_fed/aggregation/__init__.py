"""How clients' updates become one change, for `from_keras(aggregation=)`."""

from keras_fed.aggregation.aggregator import Aggregate, Aggregator, Heat
from keras_fed.aggregation.aggregator import AggregationContext as Context
from keras_fed.aggregation.clipped import Clipped
from keras_fed.aggregation.geometric_median import GeometricMedian
from keras_fed.aggregation.heat_corrected import HeatCorrected
from keras_fed.aggregation.krum import Krum
from keras_fed.aggregation.mean import Mean
from keras_fed.aggregation.median import Median
from keras_fed.aggregation.per_weight import PerWeight
from keras_fed.aggregation.row_mean import RowMean
from keras_fed.aggregation.rule import Rule, RuleContext
from keras_fed.aggregation.sum import Sum
from keras_fed.aggregation.sum_rule import SumRule
from keras_fed.aggregation.trimmed_mean import TrimmedMean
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
