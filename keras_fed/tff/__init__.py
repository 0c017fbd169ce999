"""Sparse aggregation and metric transforms for code that is written in TensorFlow Federated."""

from keras_fed.tff._factory import sparse_mean_factory
from keras_fed.tff._metrics import with_metrics_transform
from keras_fed.tff._sums import sparse_mean, sparse_row_mean, sparse_sum

__all__ = ["sparse_mean", "sparse_mean_factory", "sparse_row_mean", "sparse_sum", "with_metrics_transform"]
