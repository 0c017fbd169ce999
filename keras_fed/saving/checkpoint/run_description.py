"""Describes all that a run is made from as named plain values, and finds where two descriptions differ.

A name that only one side has does not count as a difference, since releases of Keras and of keras_fed add settings.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras

from keras_fed import keras_internals
from keras_fed.core import serializer, settings
from keras_fed.core.task import Sampling
from keras_fed.data import digest
from keras_fed.data.clients import Clients
from keras_fed.inspection import description, fingerprint
from keras_fed.inspection.fingerprint import Plain
from keras_fed.saving.checkpoint import configs, models, setups
from keras_fed.server.server import Server
from keras_fed.server.setup.local_work import LocalWork

Description = Mapping[str, Plain]

# Names that other code looks for. Like all names in a description, they are part of the stored format.
DATA = "the clients' data"
FROZEN_LAYERS = "the list of frozen layers"
RULE_BY_LAYER = "the choice of a rule for each layer"
TRANSFORM_COUNT = "the number of update transforms"

_SHOWN = 4
_STOPPING = ("monitor", "patience", "baseline", "restore_best_weights", "start_from_epoch")


def of_run(server: Server, setup: Mapping[str, Any] | None = None) -> dict[str, Plain]:
    """Describes the model, its loss and optimizers, and the other arguments of `from_keras`.

    Args:
        setup: The result of `setups.capture`, if the caller has it already.
    """
    model, weights = server.model, keras_internals.weights(server.model)
    held = {f"model.{name}": optimizer for name, optimizer in keras_internals.other_optimizers(model).items()}
    held |= {"client_optimizer": model.optimizer} if keras_internals.is_compiled(model) else {}
    held |= {"server_optimizer": server.config.server_optimizer}
    found = dict(server.derived(_of_model))
    found |= _joined(description.optimizer(optimizer, weights, path) for path, optimizer in held.items())
    found |= _joined(fingerprint.of(item, path) for path, item in setups.methods(server).items())
    if model.built:
        found |= _of_setup(setup or setups.capture(server))
        for path, optimizer in held.items():
            for i, inner in enumerate(configs.tuning(optimizer, weights)):
                found[f"{path}.{i}.exclude_from_weight_decay"] = f"the weights at {inner['undecayed']}"
    return found


def _of_model(model: keras.Model, _: Any) -> dict[str, Plain]:
    training = description.training(model)
    found = description.architecture(model) | description.making(model)
    for part in "frozen", "loss", "loss_weights":  # not the metrics, which change no weight
        found |= training.get(part, {})
    loss = keras_internals.compile_arguments(model).get("loss")
    found["the name of the loss"] = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    return found


def of_fit(sampling: Sampling, work: LocalWork, callbacks: Sequence[Any]) -> dict[str, Plain]:
    """Describes the arguments of `fit` that decide what a round does."""
    batching = work.batching
    arguments = {
        "batch_size": batching.batch_size or "all",
        "local_epochs": batching.epochs,
        "local_steps": batching.steps,
        **({work.name: work.function} if work.function else {}),
        "shuffle": batching.shuffle,
        "sampler": batching.sampler,
        "class_weight": batching.class_weight,
        "clients_per_round": sampling.clients_per_round,
        "client_sampler": sampling.client_sampler,
        "LearningRateScheduler": [
            c.schedule for c in callbacks if isinstance(c, keras.callbacks.LearningRateScheduler)
        ],
        "ReduceLROnPlateau": [
            {name: getattr(c, name) for name in ("monitor", "factor", "patience", "cooldown", "min_lr")}
            for c in callbacks
            if isinstance(c, keras.callbacks.ReduceLROnPlateau)
        ],
        "EarlyStopping": [
            {name: getattr(c, name) for name in _STOPPING} | {"min_delta": abs(c.min_delta)}  # Keras changes its sign
            for c in callbacks
            if isinstance(c, keras.callbacks.EarlyStopping)
        ],
    }
    return _joined(fingerprint.of(value, name) for name, value in arguments.items())


def of_population(clients: Clients, is_private: bool) -> dict[str, Plain]:
    """Describes simulated clients. Real ones come and go, and the server does not know their data."""
    if clients._is_elsewhere:
        return {}
    ids = clients._sorted_ids
    found = _joined(fingerprint.of(value, name) for name, value in vars(clients._collation).items())
    found["the number of clients"] = len(ids)
    if is_private:  # a digest would let its reader test a guess about one client
        return found
    if serializer.survives(ids[0]):  # the repr of any other id may differ between processes
        is_numbered = ids == range(len(ids)) or (not isinstance(ids, range) and ids == list(range(len(ids))))
        found["the list of client ids"] = fingerprint.digest(len(ids) if is_numbered else repr(ids))
    if data := digest.of_population(clients):
        found[DATA] = fingerprint.DIGEST + data
    return found


def _of_setup(setup: Mapping[str, Any]) -> dict[str, Plain]:
    """Describes the arguments of `from_keras` that every format stores, apart from the methods."""
    arguments = {
        "seed": setup["seed"],
        "privacy": setup["privacy"] and {name: value for name, value in setup["privacy"].items() if name != "key"},
        "secure": setup.get("secure"),
    }
    return {
        **_joined(fingerprint.of(value, name) for name, value in arguments.items()),
        "local_weights": f"the weights at {setup['local_weights']}",
        TRANSFORM_COUNT: len(setup["update_transforms"]),
        RULE_BY_LAYER: str([(each["layer"], each["rule"]) for each in setup["aggregation"]]),
    }


def stored(state: Mapping[str, Any], server: Server) -> Description:
    """Returns the description of a checkpoint's run. For formats 1 and 2, a partial one is made from their `setup`."""
    if state["description"] is not None:
        return state["description"]
    setup, ours = state["setup"], setups.methods(server)
    found = _of_setup(setup)
    for name, tuning in ("client", state["model"]["tuning"]["optimizer"]), ("server", setup["server_tuning"]):
        found |= {f"{name}_optimizer": each["class"] for each in tuning[:1]}
    for path, method in setups.stored_methods(setup).items():
        if isinstance(method, str) or "clipped" in method:
            found[path] = method if isinstance(method, str) else "Clipped"
            continue
        is_function = fingerprint.of(ours.get(path), path)[path] == "a function"
        found |= {} if is_function else {path: method["class"].removeprefix(settings.CUSTOM)}
        constructor: Any = inspect.getattr_static(type(ours.get(path)), "__init__")
        arguments = inspect.signature(constructor).parameters  # other attributes may be state
        for name, value in settings.stored_attributes(method).items():
            found |= fingerprint.of(value, f"{path}.{name}") if name in arguments else {}
    return found


def older_differences(
    model: keras.Model, state: Mapping[str, Any], setup: Any = None
) -> dict[str, tuple[Plain, Plain]]:
    """Compares the Keras configs in a checkpoint of format 1 or 2, which has no description, with those of a model.

    Args:
        setup: The result of `setups.capture` for our run, if the server optimizers are to be compared too.
    """
    if state["description"] is not None:
        return {}

    def described(held: Mapping[str, Any], setup: Any) -> dict[str, Plain]:
        parts = {"client_optimizer": held["compile"]["optimizer"], "loss": held["compile"].get("loss", {})}
        parts |= {"server_optimizer": setup["server_optimizer"]} if setup else {}
        if state["keras"] == keras.__version__:  # other releases write the same layer differently
            parts["architecture"] = held["architecture"]
        found = _joined(description.of_config(part["config"], path) for path, part in parts.items() if "config" in part)
        return {
            name: value for name, value in found.items() if name not in ("loss", "loss.config")
        }  # a loss has aliases

    return differences(described(models.configs_of(model), setup), described(state["model"], state["setup"]))


def differences(ours: Description, *theirs: Description) -> dict[str, tuple[Plain, Plain]]:
    """Returns `(stored value, our value)` for each name at which ours matches none of the stored descriptions."""
    found = {}
    for name, value in ours.items():
        known = [other[name] for other in theirs if name in other]
        if known and value not in known:
            found[name] = known[0], value
    return found


def is_among(path: str, names: Iterable[str]) -> bool:
    """Returns whether one of the names is `path` or lies below it, as "privacy.delta" lies below "privacy"."""
    return any(name == path or name.startswith((f"{path}.", f"{path} (")) for name in names)


def in_words(found: Mapping[str, tuple[Plain, Plain]]) -> str:
    """Returns the first few differences as text. Where an object differs as a whole, its settings are left out."""
    shown: dict[str, str] = {}
    for name, (was, now) in found.items():
        if not any(is_among(whole, [name]) for whole in shown):
            subject = name if name.startswith("the ") else f"`{name}`"
            is_digest = any(str(value).startswith(fingerprint.DIGEST) for value in (was, now))
            shown[name] = f"{subject} has changed" if is_digest else f"{subject} was {was!r:.80} and is now {now!r:.80}"
    phrases = list(shown.values())
    return "; ".join(phrases[:_SHOWN]) + (f"; and {len(phrases) - _SHOWN} more" if len(phrases) > _SHOWN else "")


def _joined(parts: Iterable[Description]) -> dict[str, Plain]:
    return {name: value for part in parts for name, value in part.items()}
