"""What a site decides for itself: which tasks it takes, and which transforms it applies last to its updates."""

from __future__ import annotations

import copy
import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from keras_fed import keras_internals
from keras_fed.adaptation import layers
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.core.task import Batching, Sampler
from keras_fed.engines.http.protocol import tasks
from keras_fed.engines.http.protocol.wire import Declined
from keras_fed.engines.secure import crypto
from keras_fed.errors import SettingWarning
from keras_fed.plumbing import checks
from keras_fed.updates.transform import Transform, as_transform, checked_transforms

_FEWEST = 20  # examples that a task must use by default


@dataclasses.dataclass(frozen=True)
class Consent:
    """The arguments of `run_worker` that limit what a task may do. Each `check_` method raises `Declined`."""

    min_examples: int | None = None
    accept: Callable[[dict[str, Any]], Any] | None = None
    transforms: Sequence[Any] = ()
    secure_floor: int = 0  # the fewest members of a sum, or 0 if plain tasks are taken too
    sampler: Sampler | None = None
    min_count: int = 10

    @classmethod
    def of(
        cls, min_examples: Any, accept: Any, update_transforms: Any, require_secure: Any, sampler: Any, min_count: Any
    ) -> Consent:
        if sampler is not None:
            checks.function("sampler", sampler, "(examples, batch_size, rng) -> batches of indices", 3)
        if accept is not None:
            checks.function("accept", accept, "task -> bool")
        transforms = checked_transforms(update_transforms)
        if transforms and type(last := as_transform(transforms[-1])).decode is not Transform.decode:
            warnings.warn(
                f"A worker's own {type(last).__name__} changes the update but saves no bytes, since the server decodes "
                "only its own transforms. To save them, pass it to from_keras on the server.",
                SettingWarning,
                stacklevel=3,
            )
        if isinstance(require_secure, bool):
            floor = 2 if require_secure else 0
        else:
            floor = checks.whole_number("require_secure", require_secure, 2)
        if floor:
            crypto.library()
        fewest = None if min_examples is None else checks.whole_number("min_examples", min_examples)
        return cls(fewest, accept, transforms, floor, sampler, checks.whole_number("min_count", min_count))

    def check_task(self, fields: Mapping[str, Any], model: keras.Model | None, shows_data: bool = True) -> None:
        """Checks what can be seen from a task's fields alone. Without `shows_data`, it asks for names of columns."""
        if self.secure_floor and shows_data and "secure" not in fields:
            raise Declined("the site takes only tasks with secure aggregation (`require_secure`)")
        if fields["kind"] in tasks.LEARNING and fields["data"] != "data":
            raise Declined("the task would learn from the site's validation data")
        own = tasks.sampler_of(self.sampler)
        if own is not None and fields["kind"] == "train" and fields["sampler"] not in (own, tasks.CUSTOM_SAMPLER):
            raise Declined("the task would not use the site's `sampler`. Pass the same to the server's fit")
        if self.accept is not None and not self.accept(describe(fields, model)):
            raise Declined("the site does not accept this task (`accept`)")

    def check_examples(self, batching: Batching, used: Callable[[], int], held: Callable[[], int]) -> None:
        """Checks that a task uses enough examples.

        `used` counts the distinct examples in the task, and `held` all that the site has. Each is called only if
        needed.
        """
        if self.min_examples is not None and self.min_examples > 1 and (found := used()) < self.min_examples:
            raise Declined(
                f"the task would use fewer than {self.min_examples:,} distinct examples (`min_examples`)",
                f" It would use {found:,}.",
            )
        chooses = batching.sampler is not None or batching.steps or batching.class_weight  # otherwise all are used
        if self.min_examples is None and chooses and (found := used()) < _FEWEST and found < (total := held()):
            raise Declined(
                f"the task would use fewer than {_FEWEST} distinct examples, and not all of them. Let it use more, or "
                "give run_worker a lower `min_examples`",
                f" It would use {found:,} of {total:,}.",
            )

    def check_payloads(self, plan: ModelPlan) -> None:
        """Checks that no payload gets round the site's transforms.

        One with an array for each weight, such as Scaffold's, can reveal the update from before the transforms.
        """
        names = [key[0] for key in plan.payloads_by("up") if isinstance(key, tuple)]
        if self.transforms and names:
            raise Declined(
                f"{type(plan.config.algorithm).__name__} uploads {names[0]!r} for each weight, which would get round "
                "the site's own `update_transforms`"
            )


def describe(fields: Mapping[str, Any], model: keras.Model | None) -> dict[str, Any]:
    """Returns a task as `accept` gets it and the audit records it. It is a copy, so a change to it changes nothing."""
    paths = {} if model is None else dict(enumerate(map(keras_internals.path, keras_internals.weights(model))))
    adaptable = [] if model is None else layers.adaptable(model)
    setup, weights = fields.get("setup", {}), fields.get("class_weight")  # an "adapt" task has only a few fields
    asked = fields.get("request", {}).get("positions", ())
    described = {
        "run": fields["run"],
        "run_name": fields["run_name"],
        "kind": fields["kind"],
        "round": tasks.round_number(fields),
        "data": fields["data"],
        "batch_size": fields["batch_size"],
        "local_epochs": fields.get("local_epochs", 1),
        "local_steps": fields.get("local_steps"),
        "shuffle": fields.get("shuffle", False),
        "sampler": fields.get("sampler"),
        "class_weight": None if weights is None else dict(weights),
        "algorithm": setup.get("algorithm"),
        "optimizers": [
            {"class": optimizer["class"], "learning_rate": rate, **optimizer["settings"]}
            for optimizer, rate in zip(setup.get("optimizer", ()), fields.get("rates", ()), strict=False)
        ],
        "update_transforms": fields.get("transforms", []),
        "secure": fields["secure"]["members"] if "secure" in fields else None,
        "frozen_weights": [paths.get(i) for i in setup.get("frozen", ())],
        "local_weights": [paths.get(i) for i in setup.get("local", ())],
        "layers": [{"class": type(each).__name__, "name": each.name} for i, each in enumerate(adaptable) if i in asked],
    }
    return copy.deepcopy(described)
