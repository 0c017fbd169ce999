"""The one-line form of `Callback.transform_metrics`."""

from collections.abc import Callable
from typing import Any

from keras_fed.callbacks.callback import Callback, MetricsContext
from keras_fed.plumbing import checks


class MetricsTransform(Callback):
    """Changes the aggregated metrics by `fn(metrics)`, in training, validation and evaluation.

    Args:
        fn: Returns the dict that replaces the metrics, or None after changing them in place. For example
            `lambda m: {**m, "rmse": m["loss"] ** 0.5}`.
    """

    needs_updates = False

    def __init__(self, fn: Callable[[dict[str, Any]], dict[str, Any] | None]) -> None:
        super().__init__()
        checks.function("fn", fn, "metrics -> metrics")
        self.fn = fn

    def transform_metrics(self, metrics: dict[str, Any], context: MetricsContext) -> dict[str, Any] | None:
        return self.fn(metrics)
