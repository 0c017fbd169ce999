"""Refuses the settings and models for which the server would need to see single clients."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable
from typing import Any

import keras

from keras_fed import keras_internals
from keras_fed.aggregation import Aggregator, HeatCorrected, Mean, RowMean, Sum
from keras_fed.aggregation.wrapper import Wrapper
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.config import Config
from keras_fed.core.plan import Plan
from keras_fed.core.task import Sampling
from keras_fed.engines.secure.groups import GroupCohorts, Groups
from keras_fed.errors import ArgumentError, ModelError
from keras_fed.updates import Quantize, TopK


def check(config: Config, rules: Iterable[tuple[str, Any]]) -> None:
    """Raises if a rule, a transform or a privacy setting cannot work on sums. `rules` has (name, rule) pairs."""
    assert config.secure is not None
    for name, rule in rules:
        kind = type(rule)
        if kind not in (Mean, Sum, RowMean, HeatCorrected):
            raise ArgumentError(
                f"With `secure`, the rule {name!r} cannot be used: the server has only sums, and no client's own "
                'update. Use "mean", "sum" or kf.aggregation.RowMean(weighting="uniform"), alone or in Clipped.'
            )
        if kind in (RowMean, HeatCorrected) and getattr(rule, "weighting", None) != "uniform":
            raise ArgumentError(
                f"With `secure`, the rule {name!r} cannot weight clients by their examples: the weight of a "
                f'row would be the fingerprint of its readers. Use kf.aggregation.{kind.__name__}(weighting="uniform").'
            )
    for transform in config.update_transforms:
        if isinstance(transform, Quantize | TopK):
            raise ArgumentError(
                f"With `secure`, {type(transform).__name__} would save no bytes: every client sends 64 masked bits for "
                "each value of its group's union. Leave it out."
            )
    if config.privacy is not None and (config.secure.min_readers or 1) > 1:
        raise ArgumentError(
            "With `privacy`, `min_readers` above 1 would void the guarantee: one client's rows would decide what "
            "others send. Leave it out, and use `select_rows` to train only the rows that many clients read."
        )


def single_clients(what: str) -> ArgumentError:
    """Returns the error for a request for `what`, which would need the results of single clients."""
    return ArgumentError(
        f"With `secure`, {what} cannot be had: the server has only sums over groups, and nothing of single clients. "
        "Use the metrics of all clients together."
    )


@dataclasses.dataclass(frozen=True)
class InGroups(Wrapper):
    """Wraps the run's aggregator so that rounds sample whole groups. `for_plan` checks the model and unwraps it."""

    groups: Groups
    private: bool  # if so, `inner` already samples whole groups

    def sampling(self, sampling: Sampling) -> Sampling:
        return self.inner.sampling(sampling) if self.private else GroupCohorts(self.groups, False).start_fit(sampling)

    def needs_heat(self) -> Collection[str]:
        return self.inner.needs_heat()

    def for_plan(self, plan: Plan) -> Aggregator:
        assert isinstance(plan, ModelPlan)
        _check_readers(plan)
        return self.inner.for_plan(plan)


def _check_readers(plan: ModelPlan) -> None:
    """Raises if the rows with one reader cannot be found, or if `min_readers` is set for a model without tables."""
    settings = plan.config.secure
    assert settings is not None
    if settings.min_readers == 1:
        return
    fix = "If the server may see the change of a row that one client reads, pass SecureAggregation(min_readers=1)."
    tables = [(weight.path, weight.table) for weight in plan.weights if weight.returns and weight.table]
    trained = {id(weight.variable) for weight in plan.weights if weight.returns}
    for layer in keras_internals.layers(plan.model) if plan.analysis is None else ():
        if isinstance(layer, keras.layers.Embedding) and not trained.isdisjoint(map(id, layer.weights)):
            raise ModelError(f"With `secure`, the readers of {layer.name!r} must be known, but {plan.why_plain}. {fix}")
    if settings.min_readers and not tables:
        raise ModelError("`min_readers` is for embedding tables, but the model trains none. Leave it out.")
    for path, table in tables if settings._readers(plan.config.privacy) > 1 else ():
        if table.hidden_ids:
            raise ModelError(f"With `secure`, the readers of {path!r} must be known, but {table.hidden_ids}. {fix}")
