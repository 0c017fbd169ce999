"""Describes a run to standing sites, which have no model until they are offered one."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed import keras_internals
from keras_fed.backends.config import Config
from keras_fed.core import settings
from keras_fed.core.run import RunIdentity
from keras_fed.engines.http.protocol import tasks
from keras_fed.engines.http.protocol.wire import Declined, Message
from keras_fed.plumbing.muting import muted

KIND = "offer"
MAX_BYTES = 2**25
COMPILED = "loss", "loss_weights", "metrics", "weighted_metrics"


@dataclasses.dataclass(frozen=True)
class Offer:
    """A run as sites are asked to approve it.

    Attributes:
        content: Its description as JSON text, which leaves out the run's id, so that it outlasts a restart.
        id: Names the description and the run together.
    """

    run: RunIdentity
    content: bytes
    id: str

    def message(self) -> Message:
        fields = {"kind": KIND, "offer": self.id, "run": self.run.id, "run_name": self.run.name}
        return Message(fields, {"json": np.frombuffer(self.content, np.uint8)})


class OfferWriter:
    """Writes one run's offer. It has the model as it was made, so adapting or building that needs no new approval."""

    def __init__(self, model: keras.Model, config: Config) -> None:
        self._model, self._config = model, None if _shares_layers(model) else _serialized(model)
        self._local = sorted(config.local(model)) if model.built else bool(config.local)
        self._compiled: tuple[list[Any], Any] = self._compile_arguments(), _serialized(self._compile_arguments())
        self._last: tuple[Any, Offer] | None = None

    def offer(self, config: Config) -> Offer:
        """Returns the offer for the run as it is now."""
        if list(map(id, given := self._compile_arguments())) != list(map(id, self._compiled[0])):
            self._compiled = given, _serialized(given)
        arrays: list[np.ndarray] = []
        chosen = {
            "algorithm": tasks.described(config.algorithm, arrays),
            "update_transforms": [tasks.described(transform, arrays) for transform in config.update_transforms],
            "optimizer": _outlined(tasks.optimizers_of(self._model)),
            "frozen_layers": tasks.frozen_of(self._model)["frozen_layers"],
            "local_weights": self._local,
            "secure": config.secure and settings.describe(config.secure),
            "privacy": config.privacy and type(config.privacy).__name__,
        }
        run, compiled = RunIdentity(config.run.id, config.run.name), self._compiled[1]
        described = {"name": run.name, "model_name": self._model.name, "settings": chosen}
        described["compile"] = compiled and dict(zip(COMPILED, compiled, strict=True))
        if self._last is None or self._last[0] != (run.id, described):
            content = json.dumps({**described, "model": self._config}).encode()
            offer = Offer(run, content, f"{run.id}-{hashlib.sha256(content).hexdigest()[:32]}")
            self._last = (run.id, described), offer
        return self._last[1]

    def _compile_arguments(self) -> list[Any]:
        return list(map(keras_internals.compile_arguments(self._model).get, COMPILED))


def check_task(fields: Mapping[str, Any], run: str, approved: Mapping[str, Any]) -> None:
    """Raises `Declined` unless a task is of this run, and has the settings that its offer had."""
    found = {"run": fields["run"] == run, "secure": "secure" in fields or not approved["secure"]}
    if (setup := fields.get("setup")) is not None:
        local = approved["local_weights"]
        found |= {
            "algorithm": setup["algorithm"] == approved["algorithm"] or fields["kind"] != "train",
            "update_transforms": fields["transforms"] == approved["update_transforms"] or fields["kind"] != "train",
            "optimizer": _outlined(setup["optimizer"]) == approved["optimizer"],
            "frozen_layers": setup["frozen_layers"] == approved["frozen_layers"],
            "local_weights": (bool(setup["local"]) if isinstance(local, bool) else setup["local"]) == local,
        }
    for name in (name for name, is_same in found.items() if not is_same):
        raise Declined(f"the task has another `{name}` than the run that the site has approved")


def _shares_layers(model: keras.Model) -> bool:
    """Returns whether a layer is in two of the models inside this one. A config would make two layers of it."""
    models = [layer for layer in keras_internals.layers(model) if isinstance(layer, keras.Model)]
    held = [id(layer) for each in models for layer in each.layers if layer.weights or not layer.built]
    return len(held) != len(set(held))


def _outlined(optimizers: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Returns the classes and the clipping of optimizers. Their other settings may change while a run trains."""
    return [
        {"class": each["class"], **{name: each["settings"][name] for name in tasks.CLIPS if each["settings"].get(name)}}
        for each in optimizers
    ]


def _serialized(value: Any) -> Any:
    """Returns Keras's config of a value as JSON values, or None if it has none. A site then needs a builder."""

    def without_compile(entry: dict[str, Any]) -> dict[str, Any]:
        return {key: item for key, item in entry.items() if key != "compile_config" or "class_name" not in entry}

    with contextlib.suppress(Exception), muted():
        return json.loads(json.dumps(keras.saving.serialize_keras_object(value)), object_hook=without_compile)
    return None
