"""The `aggregation` argument: which rule each weight gets."""

from collections.abc import Mapping
from typing import Any

import keras

from keras_fed import compat
from keras_fed.aggregation.rules import Mean, RowMean, Rule
from keras_fed.analysis.plan import Plan, Weight
from keras_fed.errors import ArgumentError, ArgumentTypeError, ModelError, suggestion

_RULES = {"auto": Mean, "dense": Mean, "mean": Mean, "row_mean": RowMean}


class Choice:
    def __init__(self, model: keras.Model, aggregation: Any) -> None:
        self._model = model
        self._per_layer = dict(aggregation) if isinstance(aggregation, Mapping) else {}
        self._default = "auto" if isinstance(aggregation, Mapping) else aggregation
        self._rules = {given: _rule(given) for given in map(_hashable, (self._default, *self._per_layer.values()))}
        for key in self._per_layer:
            if not isinstance(key, str | keras.layers.Layer):
                raise ArgumentTypeError(f"The keys of `aggregation` must be layers or their names. Received: {key!r}.")
        if all(layer.built for layer in compat.layers(model)):  # else it may yet make more layers
            self._named()

    @property
    def needs_readers(self) -> bool:
        return any(rule.by_readers for rule in self._rules.values())

    def _named(self) -> dict[int, tuple[Any, Any]]:
        """By the `id` of each weight in a named layer: that layer, and what was asked for it."""
        every = compat.layers(self._model)
        chosen = []
        for key, given in self._per_layer.items():
            matches = [layer for layer in every if layer is key or layer.name == key]
            if len(matches) != 1:
                names = [layer.name for layer in every[1:] if layer.weights]
                name = getattr(key, "name", key)
                problem = (
                    f"{len(matches)} layers have that name; pass the layer itself"
                    if matches
                    else "the model has no such layer"
                )
                raise ArgumentError(
                    f"`aggregation` names the layer {name!r}, but {problem}."
                    f"{'' if matches else suggestion(name, names)} "
                    f"Its layers with weights are {names}."
                )
            chosen.append((matches[0], given))
        chosen.sort(key=lambda pair: -len(compat.layers(pair[0])))  # the innermost layer has the last word
        return {id(weight): (layer, given) for layer, given in chosen for weight in layer.weights}

    def wants_dense(self, variable: Any) -> bool:
        return self._named().get(id(variable), (None, self._default))[1] == "dense"

    def rules(self, plan: Plan) -> dict[int, Rule]:
        """The rule of every weight that changes, by its position in the plan."""
        named, found = self._named(), {}
        for i, weight in enumerate(plan.weights):
            if weight.changes:
                rule = self._rules[named.get(id(weight.variable), (None, self._default))[1]]
                found[i] = rule if not rule.by_readers or _has_readers(plan, weight, rule) else Mean()
        for layer, given in {id(layer): (layer, given) for layer, given in named.values()}.values():
            own = [w for w in plan.weights if named.get(id(w.variable), (None,))[0] is layer and w.changes]
            if self._rules[given].by_readers and own and not any(weight.table for weight in own):
                raise ModelError(
                    f"The rule {self._rules[given].name!r} was named for layer {layer.name!r}, but that has no table: "
                    f'for {own[0].path!r}, {own[0].why_dense}. Use "mean" for this layer.'
                )
        return found


def _hashable(given: Any) -> Any:
    if not isinstance(given, str):
        raise ArgumentTypeError(
            f"`aggregation` must be one of {list(_RULES)}, or a dict from layers to those. Received: {given!r}."
        )
    return given


def _rule(given: Any) -> Rule:
    if given not in _RULES:
        raise ArgumentError(
            f"Unknown aggregation rule {given!r}.{suggestion(given, _RULES)} The rules are {list(_RULES)}."
        )
    return _RULES[given]()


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
        f'Or name the rule for the other layers only, and leave "mean" to layer {plan.owner(weight.variable)!r}.'
    )
