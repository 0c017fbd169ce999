"""Stores the arguments of `from_keras`, and rebuilds them. A layer is identified by the positions of its weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras

from keras_fed import aggregation, algorithms, keras_internals, updates
from keras_fed.backends.config import Config
from keras_fed.core import settings
from keras_fed.errors import CheckpointError
from keras_fed.privacy import AdaptiveClip, GaussianDP, RowSelection, SecureAggregation, gaussian_dp
from keras_fed.saving.checkpoint import configs
from keras_fed.server.server import Server
from keras_fed.server.setup.layer_names import find_layer
from keras_fed.server.setup.local_choice import LocalChoice
from keras_fed.updates.transform import checked_transforms

State = Mapping[str, Any]


def capture(server: Server) -> dict[str, Any]:
    """Returns the entry `setup` of a checkpoint."""
    config, weights = server.config, keras_internals.stored_weights(server.model)
    assignments, rules = _assignments(server), _rules(server)
    local = {id(keras_internals.weights(server.model)[i]) for i in config.local(server.model)}
    return {
        "seed": config.seed,
        "jit_compile": config.jit_compile,
        "algorithm": settings.describe(config.algorithm),
        "update_transforms": [settings.describe(transform) for transform in config.update_transforms],
        "aggregation": assignments,
        "rules": [_describe(rule, rules) for rule in rules],
        "local_weights": [i for i, weight in enumerate(weights) if id(weight) in local],
        "privacy": config.privacy and _describe_privacy(config.privacy),
        **({"secure": _describe_secure(config.secure)} if config.secure else {}),
        "server_optimizer": configs.describe(config.server_optimizer),
        "server_tuning": configs.tuning(config.server_optimizer, weights),
    }


def _describe_secure(secure: SecureAggregation) -> dict[str, int | None]:
    return {name: value and int(value) for name, value in settings.by_stored_name(secure).items()}


def _describe_privacy(privacy: GaussianDP) -> dict[str, Any]:
    def numbers(part: Any) -> dict[str, float]:
        return {name: float(value) for name, value in settings.by_stored_name(part).items() if value is not None}

    clip = privacy.clip_norm
    return {
        "clip_norm": numbers(clip) if isinstance(clip, AdaptiveClip) else float(clip),
        "noise_multiplier": float(privacy.noise_multiplier),
        "delta": float(privacy.delta),
        **({"select_rows": numbers(privacy.select_rows)} if privacy.select_rows else {}),
        "key": privacy.key,
    }


def _rebuild_privacy(stored: State) -> GaussianDP:
    arguments = dict(stored)
    if isinstance(stored["clip_norm"], Mapping):
        arguments["clip_norm"] = AdaptiveClip(**stored["clip_norm"])
    if "select_rows" in stored:
        arguments["select_rows"] = RowSelection(**stored["select_rows"])
    return gaussian_dp.with_stored_key(**arguments)


def _rule_by_layer(server: Server) -> Mapping[Any, Any]:
    given = server.config.aggregation
    return given if isinstance(given, Mapping) else {None: given}


def _rules(server: Server) -> list[Any]:
    """Returns the run's aggregation rules. One that several layers share is listed once."""
    rules: list[Any] = []
    for rule in _rule_by_layer(server).values():
        for part in [rule.rule, rule] if isinstance(rule, aggregation.Clipped) else [rule]:
            rules += [] if part in rules else [part]
    return rules


def _assignments(server: Server) -> list[dict[str, Any]]:
    """Returns, for each layer that has a rule, that rule's index in `_rules`. The layer None stands for all."""
    model, assignments, rules = server.model, [], _rules(server)
    for key, rule in _rule_by_layer(server).items():
        layer = None if key is None else _positions(model, find_layer(model, key, "aggregation"))
        assignments.append({"layer": layer, "rule": rules.index(rule)})
    return assignments


def _positions(model: keras.Model, layer: Any) -> list[int]:
    held = set(map(id, keras_internals.weights_of(layer)))
    return [i for i, weight in enumerate(keras_internals.stored_weights(model)) if id(weight) in held]


def _describe(rule: Any, rules: list[Any]) -> Any:
    if isinstance(rule, str):
        return rule
    if isinstance(rule, aggregation.Clipped):
        return {"clipped": rules.index(rule.rule), "norm": rule.norm}
    return settings.describe(rule)


def rebuild(state: State, model: keras.Model, custom_objects: Mapping[str, Any]) -> Config:
    """Makes a run's configuration from the entry `setup` of a checkpoint."""
    weights = keras_internals.stored_weights(model)
    rules: list[Any] = []
    try:
        for stored in state["rules"]:
            rules.append(_rebuild_rule(stored, rules, custom_objects))
        algorithm = settings.rebuild(state["algorithm"], algorithms, custom_objects)
        transforms = _rebuild_transforms(state["update_transforms"], custom_objects)
    except settings.Missing as missing:
        raise CheckpointError(f"The run uses {missing}") from None
    chosen = {_layer(model, each["layer"]): rules[each["rule"]] for each in state["aggregation"] if each["layer"] != []}
    return Config(
        algorithm=algorithm,
        local=LocalChoice(model, [weights[i] for i in state["local_weights"]]),
        jit_compile=state["jit_compile"],
        seed=state["seed"],
        update_transforms=transforms,
        server_optimizer=server_optimizer(state, weights, custom_objects),
        aggregation=chosen.get(None, chosen),
        privacy=state["privacy"] and _rebuild_privacy(state["privacy"]),
        secure=SecureAggregation(**state["secure"]) if "secure" in state else None,
    )


def _rebuild_transforms(stored: list[State], custom_objects: Mapping[str, Any]) -> tuple[Any, ...]:
    if "update_transforms" in custom_objects:
        return checked_transforms(custom_objects["update_transforms"])
    fix = 'Pass them all, as custom_objects={"update_transforms": [...]}.'
    names = [_name_if_custom(each) for each in stored if is_custom(each)]
    if "<lambda>" in names:
        raise settings.Missing(f"a lambda as a transform. {fix}")
    for name in names:  # one class can serve for several, since their attributes are stored
        if names.count(name) > 1 and not isinstance(custom_objects.get(name), type):
            raise settings.Missing(f"several transforms called {name}. {fix}")
    return tuple(settings.rebuild(each, updates, custom_objects) for each in stored)


def _layer(model: keras.Model, positions: list[int] | None) -> Any:
    if positions is None:
        return None
    holders = [
        layer for layer in keras_internals.layers(model) if len(keras_internals.weights_of(layer)) == len(positions)
    ]
    for layer in reversed(holders):
        if _positions(model, layer) == positions:
            return layer
    raise CheckpointError("The checkpoint has a rule for a layer that the model lacks. Make the model as before.")


def server_optimizer(state: State, weights: list[Any], custom_objects: Mapping[str, Any]) -> Any:
    """Returns the server optimizer from `custom_objects`, or else rebuilds the stored one."""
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
    return settings.rebuild(stored, aggregation, custom_objects)


def is_custom(stored: Any) -> bool:
    return isinstance(stored, dict) and stored.get("class", "").startswith(settings.CUSTOM)


def _name_if_custom(stored: Any) -> Any:
    return stored["class"].removeprefix(settings.CUSTOM) if is_custom(stored) else stored


def methods(server: Server) -> dict[str, Any]:
    """Returns the algorithm, transforms and rules, by the names that a description gives them."""
    return _by_path(server.config.algorithm, server.config.update_transforms, _rules(server))


def stored_methods(state: State) -> dict[str, Any]:
    """Returns the stored form of each method, by the same names as `methods`."""
    return _by_path(state["algorithm"], state["update_transforms"], state["rules"])


def _by_path(algorithm: Any, transforms: Sequence[Any], rules: Sequence[Any]) -> dict[str, Any]:
    return {
        "algorithm": algorithm,
        **{f"update_transforms.{i}": transform for i, transform in enumerate(transforms)},
        **{f"aggregation.{i}" if i else "aggregation": rule for i, rule in enumerate(rules)},
    }


def custom_objects_of(server: Server) -> list[Any]:
    """Returns the algorithm, transforms and rules that the user has written."""
    return [item for item in methods(server).values() if not (isinstance(item, str) or settings.is_stock(item))]


def restore(server: Server, state: State) -> None:
    """Gives the user's own methods their stored state, and the server's optimizer its rate."""
    for item, stored in zip(methods(server).values(), stored_methods(state).values(), strict=True):
        if is_custom(stored):
            settings.restore(item, stored)
    configs.set_rates(
        server.config.server_optimizer, keras_internals.stored_weights(server.model), state["server_tuning"]
    )
