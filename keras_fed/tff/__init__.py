"""Sparse aggregation and metric transforms for code that is written in TensorFlow Federated."""

from typing import TYPE_CHECKING, Any

from keras_fed import keras_internals

__all__ = ["sparse_mean", "sparse_mean_factory", "sparse_row_mean", "sparse_sum", "with_metrics_transform"]

if TYPE_CHECKING or keras_internals.ON_TENSORFLOW:
    from keras_fed.tff._factory import sparse_mean_factory
    from keras_fed.tff._metrics import with_metrics_transform
    from keras_fed.tff._sums import sparse_mean, sparse_row_mean, sparse_sum
else:  # the module itself must import, for `from keras_fed import *`

    def __getattr__(name: str) -> Any:
        if name in __all__:
            keras_internals.require_tensorflow_backend(f"kf.tff.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
