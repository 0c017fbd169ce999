"""The arguments of `from_keras` in a checkpoint. Layers and variables go by the positions of their weights."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras

from keras_fed import _backend, aggregation, algorithms
from keras_fed.aggregation.choice import find_layer
from keras_fed.core import serializer
from keras_fed.errors import CheckpointError
from keras_fed.privacy import GaussianDP
from keras_fed.saving import configs
from keras_fed.server.server import Server, Setup

State = Mapping[str, Any]
_STOCK_RULES = {name: getattr(aggregation, name) for name in aggregation.__all__}
_ALGORITHMS = {name: getattr(algorithms, name) for name in algorithms.__all__}


def capture(server: Server) -> dict[str, Any]:
    setup, weights = server.setup, _backend.stored_weights(server.model)
    assignments, rules = _rules(server)
    privacy = setup.privacy and {name: float(v) for name, v in vars(setup.privacy).items() if name != "key"}
    return {
        "seed": setup.seed,
        "jit_compile": setup.jit_compile,
        "algorithm": {"class": type(setup.algorithm).__name__, "settings": dataclasses.asdict(setup.algorithm)},
        "aggregation": assignments,
        "rules": [_describe(rule, rules) for rule in rules],
        "local_weights": server.is_local.positions(weights),
        "privacy": privacy,
        "server_optimizer": configs.describe(setup.optimizer),
        "server_tuning": configs.tuning(setup.optimizer, weights),
    }


def _rules(server: Server) -> tuple[list[dict[str, Any]], list[Any]]:
    """Which rule each layer has, and those rules. One that several layers share is listed once."""
    given, model, assignments = server.setup.aggregation, server.model, []
    rules: list[Any] = []
    for key, rule in given.items() if isinstance(given, Mapping) else [(None, given)]:
        for own in [rule.rule, rule] if isinstance(rule, aggregation.Clipped) else [rule]:
            rules += [] if own in rules else [own]
        layer = None if key is None else _positions(model, find_layer(model, key, "aggregation"))
        assignments.append({"layer": layer, "rule": rules.index(rule)})
    return assignments, rules


def _positions(model: keras.Model, layer: Any) -> list[int]:
    own = set(map(id, _backend.weights_of(layer)))
    return [i for i, weight in enumerate(_backend.stored_weights(model)) if id(weight) in own]


def _describe(rule: Any, rules: list[Any]) -> Any:
    if isinstance(rule, str):
        return rule
    if isinstance(rule, aggregation.Clipped):
        return {"clipped": rules.index(rule.rule), "norm": rule.norm}
    kept = {name: value for name, value in vars(rule).items() if serializer.survives(value)}
    stock = type(rule) in _STOCK_RULES.values()
    return {"class": type(rule).__name__, "stock": stock, "state": kept, "left_out": sorted(vars(rule).keys() - kept)}


def rebuild(state: State, model: keras.Model, custom_objects: Mapping[str, Any]) -> Setup:
    weights = _backend.stored_weights(model)
    rules: list[Any] = []
    for stored in state["rules"]:
        rules.append(_rebuild_rule(stored, rules, custom_objects))
    chosen = {_layer(model, own["layer"]): rules[own["rule"]] for own in state["aggregation"] if own["layer"] != []}
    return Setup(
        _server_optimizer(state, weights, custom_objects),
        chosen.get(None, chosen),
        _ALGORITHMS[state["algorithm"]["class"]](**state["algorithm"]["settings"]),
        [weights[i] for i in state["local_weights"]],
        state["privacy"] and GaussianDP(**state["privacy"]),
        state["jit_compile"],
        state["seed"],
    )


def _layer(model: keras.Model, positions: list[int] | None) -> Any:
    if positions is None:
        return None
    holders = [own for own in _backend.layers(model) if len(_backend.weights_of(own)) == len(positions)]
    for layer in reversed(holders):
        if _positions(model, layer) == positions:
            return layer
    raise CheckpointError("The checkpoint has a rule for a layer that the model lacks. Make the model as before.")


def _server_optimizer(state: State, weights: list[Any], custom_objects: Mapping[str, Any]) -> Any:
    if "server_optimizer" in custom_objects:
        return custom_objects["server_optimizer"]
    try:
        optimizer = configs.rebuild(state["server_optimizer"], custom_objects)
    except configs.NotRebuilt as why:
        raise CheckpointError(
            f"The checkpoint cannot give the server's optimizer by itself: {why}. Pass its classes in "
            '`custom_objects`, or a new optimizer like it as custom_objects={"server_optimizer": ...}.'
        ) from why.__cause__
    configs.set_exemptions(optimizer, weights, state["server_tuning"])
    return optimizer


def _rebuild_rule(stored: Any, earlier: list[Any], custom_objects: Mapping[str, Any]) -> Any:
    if isinstance(stored, str):
        return stored
    if "clipped" in stored:
        return aggregation.Clipped(earlier[stored["clipped"]], stored["norm"])
    name = stored["class"]
    found = _STOCK_RULES[name] if stored["stock"] else custom_objects.get(name)
    if isinstance(found, aggregation.Rule):
        rule = object.__new__(type(found))
        vars(rule).update(vars(found))
    elif isinstance(found, type) and issubclass(found, aggregation.Rule) and not stored["left_out"]:
        rule = object.__new__(found)
    else:
        what = f"{name}(...)" if stored["left_out"] else name
        why = f", whose attributes {stored['left_out']} could not be stored" * bool(stored["left_out"])
        raise CheckpointError(f"The run uses your rule {name}{why}. Pass custom_objects={{{name!r}: {what}}}.")
    vars(rule).update(stored["state"])
    return rule


def difference(server: Server, state: State) -> str | None:
    """The first argument of `from_keras` that makes the stored run another one, with both values."""
    ours, theirs = _identity(capture(server)), _identity(state)
    for name, value in ours.items():
        if value != theirs[name]:
            return f"its `{name}` is {theirs[name]!r:.200}, and here it is {value!r:.200}"
    return None


def _identity(state: State) -> dict[str, Any]:
    rules = [rule["class"] if _is_custom(rule) else rule for rule in state["rules"]]
    return {
        **{name: state[name] for name in ("seed", "algorithm", "local_weights", "privacy")},
        "aggregation": [rules, *(own for own in state["aggregation"] if own["layer"] is not None)],
        "server_optimizer": [own["class"] for own in state["server_tuning"]],
    }


def _is_custom(rule: Any) -> bool:
    return isinstance(rule, dict) and rule.get("stock") is False


def restore(server: Server, state: State) -> None:
    """What a run changes of its setup, which has no `difference` from the stored one."""
    for rule, stored in zip(_rules(server)[1], state["rules"], strict=True):
        if _is_custom(stored):
            vars(rule).update(stored["state"])
    configs.set_rates(server.setup.optimizer, _backend.stored_weights(server.model), state["server_tuning"])
