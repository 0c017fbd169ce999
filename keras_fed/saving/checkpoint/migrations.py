"""Brings the contents of an older checkpoint into the present format."""

import ast
import hashlib
from collections.abc import Mapping
from typing import Any

from keras_fed.core import settings


def current(stored: dict[str, Any]) -> dict[str, Any]:
    stored = _from_format_1(stored) if stored["version"] == 1 else stored
    return _from_format_2(stored) if stored["version"] == 2 else stored


def _from_format_2(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Converts format 2 to format 3. The file's digest becomes the run's id, so loading it twice gives one run."""
    run = {"id": stored["digest"][:16], "name": None, "model_as_given": None}
    fit = stored["fit"] and {**stored["fit"], "began_with": _fit_settings(stored["fit"]["settings"]), "origin": None}
    return {**stored, "run": run, "description": None, "listed": [], "fit": fit, "version": 3}


def _fit_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `fit` settings of format 2 under the names that a description gives them."""
    renamed = {"clients": "the number of clients", "loss": "the name of the loss"}
    return {renamed.get(name, name): value for name, value in stored.items()}


def _from_format_1(stored: Mapping[str, Any]) -> dict[str, Any]:
    setup, noise = dict(stored["setup"]), stored["noise"]
    setup["algorithm"] = {"class": setup["algorithm"]["class"], **setup["algorithm"]["settings"]}
    setup["rules"], setup["update_transforms"] = [_rule(rule) for rule in setup["rules"]], []
    released = []
    if noise:
        setup["privacy"] = {**setup["privacy"], "key": _users_key(noise["key"])}
        name = hashlib.sha256(noise["key"]).hexdigest()[:16]  # the same for all checkpoints of the run
        released = [[name, rate, setup["privacy"]["noise_multiplier"], rounds] for rate, rounds in noise["released"]]
    new = {"setup": setup, "released": released, "payloads": {}, "aggregator": None, "clients": {}}
    return {"held": {}, **stored, **new, "version": 2}


def _rule(stored: Any) -> Any:
    if isinstance(stored, str) or "clipped" in stored:
        return stored
    name = stored["class"] if stored["stock"] else settings.CUSTOM + stored["class"]
    return {"class": name, **stored["state"], **({settings.LEFT_OUT: stored["left_out"]} if stored["left_out"] else {})}


def _users_key(key: bytes) -> Any:
    """Returns the privacy key that the user passed, or None if there was none.

    Format 1 stores the `repr` of a user's key. Otherwise it stores 32 random bytes, which must not be used again.
    """
    try:
        value = ast.literal_eval(key.decode())
    except (ValueError, SyntaxError):
        return None
    return value if isinstance(value, bytes | str | int) and repr(value).encode() == key else None
