"""Lets a script's changed settings take effect in a stored run.

Whatever would overrule them is taken out of the stored state before it is restored. Throughout, `changed` has the names
of the settings that differ, as `run_description` gives them.
"""

from collections.abc import Collection, Mapping
from typing import Any

from keras_fed.core import settings
from keras_fed.inspection import description
from keras_fed.saving.checkpoint import models, run_description, setups
from keras_fed.saving.checkpoint.run_description import FROZEN_LAYERS, RULE_BY_LAYER, TRANSFORM_COUNT, is_among
from keras_fed.server.server import Server

State = Mapping[str, Any]


def obstacle(server: Server, state: State, changed: Collection[str]) -> str | None:
    """Returns the reason why the stored run cannot go on with these changes, or None if it can."""
    ours, theirs = setups.capture(server), state["setup"]
    if not set(theirs["local_weights"]) <= set(ours["local_weights"]):
        return "its clients' local weights would be lost"
    if "secure" in theirs and is_among("secure", set(changed) - {"secure.min_readers", "secure.min_survivors"}):
        return "sums over other groups, or none, would give single clients away"
    if is_among("privacy", changed) and state.get("selected") and "select_rows" not in (ours["privacy"] or ()):
        return "it trains only the rows that it has selected"
    if state["held"] and (_is_other_algorithm(changed) or _are_other_transforms(changed)):
        return "its workers hold state of the old algorithm or transforms"
    return None


def applied(server: Server, state: State, changed: Collection[str]) -> State:
    """Returns the stored state with the script's own value of each setting that has `changed`."""
    model, setup = dict(state["model"]), _setup(server, state["setup"], changed)
    if has_client_rate(changed):
        model["tuning"] = models.tuning(server.model)
    if FROZEN_LAYERS in changed:
        model = models.frozen_as(server.model, model)
    new = {**state, "model": model, "setup": setup}
    if "server_optimizer" in changed:  # an optimizer of another class cannot use the stored state
        new["optimizer"] = {"weights": [], "iterations": 0, "slots": []}
    is_other_rule = not {"aggregation", RULE_BY_LAYER, "privacy"}.isdisjoint(changed)
    if is_other_rule or is_among("privacy.clip_norm", changed):
        new["aggregator"] = None
    lost: dict[str, Any] = {"payloads": {}} if _is_other_algorithm(changed) else {}
    new |= lost
    lost |= {"transforms": ()} if _are_other_transforms(changed) else {}
    return {**new, "clients": {client: {**kept, **lost} for client, kept in state["clients"].items()}}


def _setup(server: Server, stored: State, changed: Collection[str]) -> State:
    """Returns the script's setup, with the stored state of the methods that are still of the same class."""
    setup, theirs = setups.capture(server), setups.stored_methods(stored)
    for path, method in setups.stored_methods(setup).items():
        if setups.is_custom(method) and setups.is_custom(theirs.get(path)) and path not in changed:
            kept = settings.stored_attributes(theirs[path])
            method |= {name: value for name, value in kept.items() if not is_among(f"{path}.{name}", changed)}
    if any(_is_rate(name, ("server_optimizer",)) for name in changed):
        return setup
    return {**setup, "server_tuning": stored["server_tuning"]}


def set_tuned(server: Server, state: State, changed: Collection[str]) -> None:
    """Gives layers and client optimizers the numbers that callbacks had set, such as an annealed dropout rate."""
    holders = description.holders(server.model)
    for name, (was, now) in run_description.differences(
        run_description.of_run(server), state["description"] or {}
    ).items():
        path, _, attribute = name.rpartition(".")
        is_number = isinstance(was, int | float) and isinstance(now, int | float)
        held = vars(holders[path]).get(attribute) if path in holders and name not in changed else None
        if is_number and isinstance(held, int | float) and held == now:
            setattr(holders[path], attribute, was)


def has_client_rate(changed: Collection[str]) -> bool:
    """Returns whether the class or the learning rate of a client optimizer has changed."""
    return any(_is_rate(name, ("client_optimizer", "model.")) for name in changed)


def _is_rate(name: str, optimizers: tuple[str, ...]) -> bool:
    """Returns whether the name stands for the class or the learning rate of one of these optimizers."""
    is_class = "." not in name.removeprefix("model.")
    return name.startswith(optimizers) and (is_class or ".learning_rate" in name)


def _is_other_algorithm(changed: Collection[str]) -> bool:
    return "algorithm" in changed


def _are_other_transforms(changed: Collection[str]) -> bool:
    whole = (name for name in changed if name.startswith("update_transforms.") and name.split(".", 1)[1].isdigit())
    return TRANSFORM_COUNT in changed or any(whole)
