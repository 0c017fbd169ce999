"""The `aggregation` argument: which rule each weight gets."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras

from keras_fed import _backend
from keras_fed.aggregation.robust import Clipped, Median, TrimmedMean
from keras_fed.aggregation.rule import Rule
from keras_fed.aggregation.sums import HeatCorrected, Mean, RowMean, Sum
from keras_fed.client.trainer import Demands
from keras_fed.compiler.analysis import Plan, Weight, owner
from keras_fed.errors import ArgumentError, ArgumentTypeError, ModelError, suggestion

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
    """One value of `aggregation`."""

    rule: Rule
    dense: bool = False
    clip: Clipped | None = None

    @classmethod
    def of(cls, given: Any) -> Asked:
        if isinstance(given, Clipped) and not isinstance(given.rule, Clipped):
            return dataclasses.replace(cls.of(given.rule), clip=given)
        if isinstance(given, Rule):
            if type(given).aggregate is Rule.aggregate and type(given)._finish is Rule._finish:
                raise ArgumentTypeError(f"The rule {given.name} needs a method aggregate(self, rows, values, weight).")
            return cls(given)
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


@dataclasses.dataclass(frozen=True)
class Rules:
    """What applies to the weights of one plan that travel back, by their positions."""

    of: Mapping[int, Rule] = dataclasses.field(default_factory=dict)
    demands: Demands = dataclasses.field(default_factory=Demands)


class Choice:
    def __init__(self, model: keras.Model, aggregation: Any) -> None:
        self._model = model
        per_layer = aggregation if isinstance(aggregation, Mapping) else {}
        self._per_layer = {key: Asked.of(given) for key, given in per_layer.items()}
        self._default = Asked.of("auto" if isinstance(aggregation, Mapping) else aggregation)
        for key in per_layer:
            if not isinstance(key, str | keras.layers.Layer):
                raise ArgumentTypeError(f"The keys of `aggregation` must be layers or their names. Received: {key!r}.")
        if all(layer.built for layer in _backend.layers(model)):  # else it may yet make more layers
            self._named()

    def asked(self) -> list[Asked]:
        return [self._default, *self._per_layer.values()]

    def clip_uniformly(self, norm: float) -> None:
        """Makes every rule the clipped, uniform mean."""
        clip, rule = Clipped("mean", norm), Mean("uniform")
        self._default = Asked(rule, self._default.dense, clip)
        self._per_layer = {key: Asked(rule, asked.dense, clip) for key, asked in self._per_layer.items()}

    def _named(self) -> dict[int, tuple[Any, Asked]]:
        """By the `id` of each weight in a named layer: that layer, and what was asked for it."""
        chosen = [(find_layer(self._model, key, "aggregation"), asked) for key, asked in self._per_layer.items()]
        chosen.sort(key=lambda pair: -len(_backend.layers(pair[0])))  # the innermost layer has the last word
        return {id(weight): (layer, asked) for layer, asked in chosen for weight in layer.weights}

    def wants_dense(self, variable: Any) -> bool:
        return self._named().get(id(variable), (None, self._default))[1].dense

    def rules(self, plan: Plan) -> Rules:
        named, found, clips = self._named(), {}, dict[Clipped, list[int]]()
        for i, weight in enumerate(plan.weights):
            if weight.returns:
                asked = named.get(id(weight.variable), (None, self._default))[1]
                rule = asked.rule
                table = rule._by_readers and _has_readers(plan, weight, rule)
                found[i] = rule if table or not rule.tables_only else Mean(rule.weighting)
                if asked.clip is not None:
                    clips.setdefault(asked.clip, []).append(i)
        for layer, asked in {id(layer): (layer, asked) for layer, asked in named.values()}.values():
            own = [w for w in plan.weights if named.get(id(w.variable), (None,))[0] is layer and w.returns]
            if asked.rule.tables_only and own and not any(weight.table for weight in own):
                raise ModelError(
                    f"The rule {asked.rule.name!r} was named for layer {layer.name!r}, but that has no table: "
                    f'for {own[0].path!r}, {own[0].why_dense}. Use "mean" for this layer.'
                )
        by_readers = {i for i, rule in found.items() if rule._by_readers}
        return Rules(found, Demands(by_readers, [(positions, clip.norm) for clip, positions in clips.items()]))


def find_layer(model: keras.Model, key: Any, argument: str) -> Any:
    every = _backend.layers(model)
    matches = [layer for layer in every if layer is key or layer.name == key]
    if len(matches) == 1:
        return matches[0]
    names, name = [layer.name for layer in every[1:] if layer.weights], getattr(key, "name", key)
    problem = (
        "several layers have that name; pass the layer itself."
        if matches
        else f"the model has no such layer.{suggestion(name, names)}"
    )
    raise ArgumentError(f"`{argument}` names the layer {name!r}, but {problem} Its layers with weights are {names}.")


def _has_readers(plan: Plan, weight: Weight, rule: Rule) -> bool:
    """Whether the weight is a table. Raises if it may be one whose readers the rule cannot use."""
    if plan.step is None:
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
