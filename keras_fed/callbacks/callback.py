"""The base class of callbacks that change aggregated metrics or use the `FederatedModel`."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import keras

if TYPE_CHECKING:
    import pandas as pd

    from keras_fed.callbacks.federation import Federation
    from keras_fed.server.reports import Report


class MetricsContext:
    """Tells `transform_metrics` where its metrics come from, and gives it each client's own. Made by keras_fed.

    Attributes:
        round: The round's number, from 0. For `evaluate`, the number of rounds completed.
        phase: `"train"`, `"val"` or `"evaluate"`.
    """

    def __init__(self, round: int, phase: str, report: Report) -> None:
        self.round, self.phase, self._report = round, phase, report

    @functools.cached_property
    def clients(self) -> pd.DataFrame:
        """The metrics, `num_examples` and `round` of each client that counted, by id. Computed when first asked for."""
        return self._report.per_client().assign(round=self.round)

    @functools.cached_property
    def updates(self) -> pd.DataFrame:
        """In training: each client's update `norm` and `cosine` to the aggregate. Computed when first asked for."""
        return self._report.updates()

    def __repr__(self) -> str:
        return f"Context(round={self.round}, phase={self.phase!r})"


class Callback(keras.callbacks.Callback):
    """A Keras callback that can transform metrics, and knows its `FederatedModel`.

    Attributes:
        fed: The `FederatedModel` that is running. `model` is the Keras model in it.
        needs_updates: Whether `transform_metrics` reads `context.updates`, for which a round's updates must be kept in
            memory. By default they are kept only if a method of the callback names `.updates`, and up to 256 MB.
    """

    fed: Federation
    needs_updates: bool | None = None

    def transform_metrics(self, metrics: dict[str, Any], context: MetricsContext) -> dict[str, Any] | None:
        """Changes the aggregated metrics before any other callback, the progress bar or History sees them.

        Names have no `val_` prefix in any phase. Return the dict that is to replace `metrics`, or None after
        changing it in place.
        """
        return None
