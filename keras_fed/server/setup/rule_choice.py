"""Reads the `aggregation` argument, which says which rule each weight gets."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import keras

from keras_fed import keras_internals
from keras_fed.aggregation import (
    Aggregate,
    Aggregator,
    Clipped,
    HeatCorrected,
    Mean,
    Median,
    PerWeight,
    RowMean,
    Rule,
    Sum,
    SumRule,
    TrimmedMean,
    UpdateRule,
)
from keras_fed.aggregation.aggregator import AggregationContext
from keras_fed.aggregation.clipped import ClippingAggregator
from keras_fed.aggregation.wrapper import Wrapper
from keras_fed.algorithms import Algorithm, payloads
from keras_fed.backends.common.plan import ModelPlan, ModelWeight, owner
from keras_fed.client import validation
from keras_fed.core import hooks, settings
from keras_fed.core.plan import Plan
from keras_fed.core.task import Sampling
from keras_fed.core.update import SHRINK, attach_tables
from keras_fed.errors import ArgumentError, ArgumentTypeError, ModelError, suggestion
from keras_fed.server import algorithm_step
from keras_fed.server.setup.layer_names import find_layer
from keras_fed.updates import Clip, GaussianNoise

_RULES: dict[str, type[Rule]] = {
    "auto": Mean,
    "dense": Mean,
    "mean": Mean,
    "row_mean": RowMean,
    "sum": Sum,
    "heat_corrected": HeatCorrected,
    "median": Median,
    "trimmed_mean": TrimmedMean,
}


@dataclasses.dataclass(frozen=True)
class Asked:
    """One rule that `aggregation` asks for, with whether its weights travel whole, and any clipping around it."""

    rule: Rule | Aggregator
    dense: bool = False
    clip: Clipped | None = None

    @classmethod
    def of(cls, given: Any) -> Asked:
        if isinstance(given, Clipped) and not isinstance(given.rule, Clipped):
            return dataclasses.replace(cls.of(given.rule), clip=given)
        if isinstance(given, Rule | Aggregator):
            hooks.check_spelling(given)
            _require_methods(given)
            return cls(given)
        if isinstance(given, type) and issubclass(given, Rule | Aggregator | Clipped):
            raise ArgumentTypeError(f"`aggregation` got a class. Pass an instance: {given.__name__}(...).")
        if not isinstance(given, str):
            raise ArgumentTypeError(
                f"A rule must be one of {list(_RULES)}, or an object such as kf.aggregation.RowMean(). Received: "
                f"{given!r}."
            )
        if given not in _RULES:
            raise ArgumentError(
                f"Unknown aggregation rule {given!r}.{suggestion(given, _RULES)} The rules are {list(_RULES)}."
            )
        return cls(_RULES[given](), dense=given == "dense")

    @property
    def name(self) -> str:
        return getattr(self.rule, "name", type(self.rule).__name__)


class RuleChoice(Aggregator):
    """What `aggregation` asks for. It becomes a working aggregator once the plan says which weights are tables."""

    def __init__(self, model: keras.Model, aggregation: Any) -> None:
        self._model = model
        per_layer = aggregation if isinstance(aggregation, Mapping) else {}
        self._per_layer = {key: Asked.of(given) for key, given in per_layer.items()}
        self._default = Asked.of("auto" if isinstance(aggregation, Mapping) else aggregation)
        for key, asked in self._per_layer.items():
            if not isinstance(key, str | keras.layers.Layer):
                raise ArgumentTypeError(f"The keys of `aggregation` must be layers or their names. Received: {key!r}.")
            if isinstance(asked.rule, Aggregator):
                raise ArgumentError(
                    f"The rule {asked.name!r} goes by whole updates, so it cannot be named for a layer. Pass it as "
                    "`aggregation=` by itself."
                )
        if all(layer.built for layer in keras_internals.layers(model)):  # else it may yet make more layers
            self._named()

    def asked(self) -> list[Asked]:
        return [self._default, *self._per_layer.values()]

    def custom_rules(self) -> list[Any]:
        """Returns the user's own rules, whose attributes count as state of the run."""
        return [asked.rule for asked in self.asked() if not settings.is_stock(asked.rule)]

    def by_readers(self) -> bool:
        return any(not isinstance(asked.rule, Rule) or asked.rule.by_readers for asked in self.asked())

    def dense_positions(self, model: keras.Model) -> Collection[int]:
        named = self._named()
        return [
            i for i, w in enumerate(keras_internals.weights(model)) if named.get(id(w), (None, self._default))[1].dense
        ]

    def sampling(self, sampling: Sampling) -> Sampling:
        return self._default.rule.sampling(sampling) if isinstance(self._default.rule, Aggregator) else sampling

    def needs_heat(self) -> Collection[str]:
        if isinstance(self._default.rule, Aggregator):
            return self._default.rule.needs_heat()
        rules = [asked.rule for asked in self.asked() if isinstance(asked.rule, Rule)]
        return {rule.weighting for rule in rules if rule.uses_heat}

    def for_plan(self, plan: Plan) -> Aggregator:
        assert isinstance(plan, ModelPlan)
        named = self._named()
        asked = {i: named.get(id(w.variable), (None, self._default)) for i, w in enumerate(plan.weights) if w.returns}
        if isinstance(whole := self._default.rule, Aggregator):
            aggregator = whole.for_plan(plan) if settings.is_stock(whole) else _Checked(whole.for_plan(plan), plan)
        else:
            aggregator = PerWeight({i: _rule_for(plan, plan.weights[i], each.rule) for i, (_, each) in asked.items()})
            _check_rules_apply(plan, asked)
            _check_payloads_by_weight(plan, asked, aggregator)
        for clip in dict.fromkeys(each.clip for _, each in asked.values() if each.clip):
            positions = frozenset(i for i, (_, each) in asked.items() if each.clip is clip)
            aggregator = ClippingAggregator(aggregator, clip.norm, positions)
        return aggregator

    def _named(self) -> dict[int, tuple[Any, Asked]]:
        """Returns, by the `id` of each weight in a named layer, that layer and what was asked for it."""
        chosen = [(find_layer(self._model, key, "aggregation"), asked) for key, asked in self._per_layer.items()]
        chosen.sort(key=lambda pair: -len(keras_internals.layers(pair[0])))  # so that the innermost layer wins
        return {id(weight): (layer, asked) for layer, asked in chosen for weight in layer.weights}


@dataclasses.dataclass(frozen=True)
class _Checked(Wrapper):
    """An aggregator of the user's, whose result is checked before it can reach the weights."""

    plan: ModelPlan

    def finish(self, state: Any, partial: Any, context: AggregationContext) -> Aggregate:
        shrinking = self._shrinking()
        if shrinking:  # only the norm of shrinkage needs the tables
            attach_tables([state, vars(self.inner)], context.tables)
        name, aggregate = type(self.inner).__name__, self.inner.finish(state, partial, context)
        if not isinstance(aggregate, Aggregate):
            raise ArgumentTypeError(f"{name}.finish must return a kf.aggregation.Aggregate(update, state).")
        if not isinstance(aggregate.metrics, Mapping):
            raise ArgumentTypeError(f"{name}.finish must return `metrics` as a dict, such as {{'name': 0.5}}.")
        update = algorithm_step.checked(name, aggregate.update, self.plan)
        for i in shrinking:
            if i in update and (SHRINK, i) not in update:
                raise ArgumentError(
                    f"{name} returned a change for {self.plan.weights[i].path!r} without the key {(SHRINK, i)}, which "
                    "holds that table's L2 or weight decay. Aggregate that key like the others, or to drop the decay, "
                    "return np.zeros(1) for it."
                )
        return dataclasses.replace(aggregate, update=update)

    def _shrinking(self) -> list[int]:
        """Returns the positions of the tables whose shrinkage has a key of its own in the clients' updates."""
        plan = self.plan
        transformed = [table for table in plan.tables if table.could_be_sparse and plan.config.update_transforms]
        as_rows = {*self.inner.needs_rows(), *(i for table in transformed for i in plan.positions(table))}
        keys = validation.expected_update(plan, as_rows)
        return [key[1] for key in keys if isinstance(key, tuple)]

    def collector(self) -> Aggregator:
        return self.inner.collector()


def _require_methods(given: Rule | Aggregator) -> None:
    kind: Any = type(given)
    if isinstance(given, Rule):
        unwritten = kind.aggregate is Rule.aggregate and kind.finish_partials is Rule.finish_partials
        missing = ["aggregate(self, rows, values, weight)"] * unwritten
        missing += ["finish_partials(self, partials, context)"] * (kind.finish_partials is SumRule.finish_partials)
    elif isinstance(given, UpdateRule):
        missing = ["aggregate(self, updates, weight)"] * (kind.aggregate is UpdateRule.aggregate)
    else:
        missing = [name for name in ("add", "merge", "finish") if getattr(kind, name) is getattr(Aggregator, name)]
    if missing:
        raise ArgumentTypeError(f"The rule {kind.__name__} needs a method {' and '.join(missing)}.")


def _rule_for(plan: ModelPlan, weight: ModelWeight, rule: Any) -> Rule:
    is_table = _has_readers(plan, weight, rule) if rule.by_readers else weight.is_table
    return rule if is_table or not rule.tables_only else Mean(rule.weighting)


def _check_rules_apply(plan: ModelPlan, asked: Mapping[int, tuple[Any, Asked]]) -> None:
    """Raises if a rule for embedding tables would apply to no weight."""
    for layer, each in {id(layer): (layer, each) for layer, each in asked.values()}.values():
        weights = [plan.weights[i] for i, (holder, _) in asked.items() if holder is layer]
        if not isinstance(each.rule, Rule) or not each.rule.tables_only or any(weight.is_table for weight in weights):
            continue
        if layer is not None:
            raise ModelError(
                f"The rule {each.name!r} was named for layer {layer.name!r}, but that has no table: "
                f'for {weights[0].path!r}, {weights[0].why_dense}. Use "mean" for this layer.'
            )
        # Where every client reads every row, these two are the mean. A frozen table may yet be trained.
        shares_tables = any(weight.is_table and not weight.local for weight in plan.weights)
        if type(each.rule) not in (RowMean, HeatCorrected) and not shares_tables:
            raise ModelError(
                f"The rule {each.name!r} is for embedding tables, but the model shares none, so every weight would get "
                'the mean. Use "mean", or for all weights a subclass of the rule with `tables_only = False`.'
            )


def check_payloads(algorithm: Algorithm, aggregation: Any, transforms: Sequence[Any]) -> None:
    """Refuses a protection of the whole update that the algorithm's payloads would bypass."""
    if not (uploaded := payloads.uploaded(algorithm)):
        return
    asked = Asked.of("auto" if isinstance(aggregation, Mapping) else aggregation)
    if asked.clip:
        raise _bypassed(algorithm, "Clipped")
    if not asked.rule.accepts_payloads and not getattr(asked.rule, "tables_only", False):
        raise _bypassed(algorithm, f"the rule {asked.name!r}", asked.rule)
    is_like_update = any(payload.shape is None for payload in uploaded.values())
    for transform in transforms:
        adds_noise = isinstance(transform, GaussianNoise) and transform.stddev
        if isinstance(transform, Clip) or (adds_noise and is_like_update):
            raise _bypassed(algorithm, f"the transform {type(transform).__name__}")


def _check_payloads_by_weight(plan: ModelPlan, asked: Mapping[int, tuple[Any, Asked]], rules: PerWeight) -> None:
    """Like `check_payloads`, for protections of single weights. They matter only where the algorithm applies."""
    algorithm = plan.config.algorithm
    for i, (layer, each) in asked.items() if payloads.uploaded(algorithm) else ():
        weight, rule = plan.weights[i], rules.rule_for(i)
        if weight.in_algorithm and layer is not None and each.clip:
            raise _bypassed(algorithm, f"Clipped for {weight.path!r}")
        if weight.in_algorithm and (layer is not None or rule.tables_only) and not rule.accepts_payloads:
            raise _bypassed(algorithm, f"the rule {rule.name!r} for {weight.path!r}", rule)


def _bypassed(algorithm: Algorithm, what: str, rule: Any = None) -> ArgumentError:
    is_users = rule is not None and not settings.is_stock(rule)
    return ArgumentError(
        f"{type(algorithm).__name__} cannot be used with {what}: the server averages its payload "
        f"{next(iter(payloads.uploaded(algorithm)))!r} as the clients computed it, which would get round that "
        "protection. Leave out one of the two, or use FedAvg or FedProx."
        + " If your rule is no protection, give its class `accepts_payloads = True`."
        * is_users
    )


def _has_readers(plan: ModelPlan, weight: ModelWeight, rule: Rule) -> bool:
    """Returns whether the weight is a table. Raises if it may be one whose readers the rule cannot use."""
    if plan.analysis is None:
        problem = f"they cannot be found, since {plan.why_plain}"
    elif weight.table is None:
        return False
    elif weight.table.hidden_ids:
        problem = f"they cannot be found: {weight.table.hidden_ids}"
    elif weight.table.moves_unread:
        problem = f"rows that a client does not read move too: {weight.table.moves_unread}"
    else:
        return True
    raise ModelError(
        f"The rule {rule.name!r} goes by the readers of each row of {weight.path!r}, but {problem}. "
        f'Or name the rule for the other layers only, and leave "mean" to layer {owner(plan.model, weight.variable)!r}.'
    )
