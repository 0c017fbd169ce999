"""A hook on aggregated metrics, for TFF's own algorithms."""

import collections
from collections.abc import Callable, Mapping
from typing import Any

from keras_fed.errors import ArgumentTypeError
from keras_fed.plumbing import checks
from keras_fed.tff import _internals as tff_backend


def with_metrics_transform(aggregator: Callable[..., Any], fn: Callable[[dict[str, Any]], Any]) -> Callable[..., Any]:
    """Returns a `metrics_aggregator` that applies `fn` to the metrics of another one.

    Args:
        aggregator: Such as `tff.learning.metrics.sum_then_finalize`.
        fn: Runs on the server as TensorFlow code. It returns the dict that replaces the metrics, or None after
            changing them in place.
    """
    tff = tff_backend.library("with_metrics_transform")
    if not callable(aggregator):
        raise ArgumentTypeError(
            f"`aggregator` must be a function such as tff.learning.metrics.sum_then_finalize. Received: {aggregator!r}."
        )
    checks.function("fn", fn, "metrics -> metrics")

    def transform(metrics: Any) -> Any:
        metrics = collections.OrderedDict(metrics)
        result = fn(metrics)
        if not isinstance(result, Mapping | None):
            raise ArgumentTypeError(
                f"The metrics transform returned {result!r:.80}. Return a dict from names to values."
            )
        return metrics if result is None else collections.OrderedDict(result)

    def transformed(*args: Any, **kwargs: Any) -> Any:
        aggregate = aggregator(*args, **kwargs)

        @tff.federated_computation
        def computation(unfinalized: Any) -> Any:
            metrics = aggregate(unfinalized)
            return tff.federated_map(tff.tensorflow.computation(transform, metrics.type_signature.member), metrics)

        return computation

    return transformed
