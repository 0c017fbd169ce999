"""Converts a task to a message and back, and sets a worker's model up as the task says."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import keras
import numpy as np

from keras_fed import algorithms, keras_internals, samplers, updates
from keras_fed.adaptation.request import StatisticsRequest
from keras_fed.backends.common import optimizers
from keras_fed.backends.config import Config, Positions
from keras_fed.backends.contract import Program
from keras_fed.core import serializer, settings
from keras_fed.core.task import ALL, Batching, Sampler, Task
from keras_fed.engines import remote
from keras_fed.engines.contract import AdaptPass, layout
from keras_fed.engines.http.protocol import backend_facts
from keras_fed.engines.http.protocol.wire import Message
from keras_fed.errors import EngineError

CUSTOM_SAMPLER = {"class": "custom"}
CLIPS = "clipvalue", "clipnorm", "global_clipnorm"  # a bound on one is also a bound on those before it
LEARNING = "train", "reconstruct", "adapt"  # the kinds of task that the model learns from


def write(kind: str, task: Task, program: Program, config: Config, more: Mapping[str, Any]) -> Message:
    """Returns the message for a task. Its tensors are the arrays among the algorithm's and transforms' settings."""
    plan, batching, model = program.plan, task.batching, program.plan.model
    arrays: list[np.ndarray] = []
    fields = {
        "kind": kind,
        "round": task.round,
        "version": task.version,
        "seed": task.seed,
        "batch_size": batching.batch_size or "all",
        "local_epochs": batching.epochs,
        "local_steps": batching.steps,
        "shuffle": batching.shuffle,
        "sampler": sampler_of(batching.sampler),
        "class_weight": None if batching.class_weight is None else list(batching.class_weight.items()),
        "rates": remote.Rates(model).of_round(task.round),
        "setup": {
            "algorithm": described(config.algorithm, arrays),
            "optimizer": optimizers_of(model),
            "jit_compile": config.jit_compile,
            "needs_tables": config.needs_tables,
            **frozen_of(model),
            "dense": sorted(config.dense(model)),
            "local": [i for i, weight in enumerate(plan.weights) if weight.local],
        },
        "transforms": [described(transform, arrays) for transform in task.transforms],
        "payloads": bool(task.payloads),
        "layout": layout(program),
        "backend": backend_facts.of(program),
    }
    return Message({**fields, **more}, {str(number): array for number, array in enumerate(arrays)})


def write_survey(task: Task, survey: AdaptPass, more: Mapping[str, Any]) -> Message:
    """Returns the message for one pass of `adapt`. Its tensors are the weights that feed the requested layers."""
    fields = {
        "kind": "adapt",
        "round": task.round,
        "version": task.version,
        "seed": task.seed,
        "batch_size": task.batching.batch_size,
        "request": survey.request.plain(),
    }
    return Message({**fields, **more}, {str(number): array for number, array in enumerate(survey.weights)})


def read_survey(message: Message, seed: int) -> tuple[Task, AdaptPass]:
    """Decodes the message of `write_survey`, with the worker's own `seed`."""
    fields = message.fields
    weights = [message.tensors[str(number)] for number in range(len(message.tensors))]
    task = Task(False, fields["round"], seed, Batching(fields["batch_size"]))
    return task, AdaptPass(StatisticsRequest.from_plain(fields["request"]), weights)


def read(message: Message, seed: int, workers_sampler: Sampler | None, custom_objects: Mapping[str, Any]) -> Task:
    """Decodes the message of `write`, with the worker's own `seed` in place of the server's."""
    fields = message.fields
    sampler = fields["sampler"]
    if sampler == CUSTOM_SAMPLER and workers_sampler is None:
        raise EngineError("The server's `sampler` is code, which does not cross. Pass it to run_worker as `sampler=`.")
    if sampler is not None:
        described = {
            key: slice(*value["slice"]) if isinstance(value, dict) else value for key, value in sampler.items()
        }
        sampler = workers_sampler if sampler == CUSTOM_SAMPLER else _rebuilt(described, samplers, {})
    weights = None if fields["class_weight"] is None else dict(fields["class_weight"])
    batch_size, steps = ALL if fields["batch_size"] == "all" else fields["batch_size"], fields["local_steps"]
    return Task(
        training=fields["kind"] != "evaluate",
        round=fields["round"],
        seed=seed,
        shared_seed=fields["seed"],
        batching=Batching(batch_size, fields["local_epochs"], fields["shuffle"], sampler, weights, steps),
        reconstructing=fields["kind"] == "reconstruct",
        version=fields["version"],
        transforms=[_rebuilt(_decoded(each, message), updates, custom_objects) for each in fields["transforms"]],
    )


def round_number(fields: Mapping[str, Any]) -> int:
    """Returns the task's round as the progress line counts it, from 1.

    A task that does not train has the number of the last round that did.
    """
    return int(fields["round"]) + (fields["kind"] == "train")


def label(fields: Mapping[str, Any]) -> str:
    """Returns the name by which both sides call a task, such as "Round 3: train"."""
    if fields["run"] is None:
        return str(fields["kind"]).capitalize()
    number = round_number(fields)
    return f"{f'Round {number}' if number else 'Before round 1'}: {fields['kind']}"


def setup_of(message: Message) -> Any:
    """Returns the parts of a task that `adopt` uses, in a form that can be compared with another task's."""
    arrays: list[np.ndarray] = []
    serializer.encode(_decoded(message.fields["setup"]["algorithm"], message), arrays)
    return message.fields["setup"], [array.tobytes() for array in arrays]


def adopt(message: Message, model: keras.Model, custom_objects: Mapping[str, Any]) -> Config:
    """Gives a worker's model the server's frozen layers and client optimizer, and returns the task's config."""
    setup = message.fields["setup"]
    adopt_frozen(setup, model)
    _adopt_optimizer(setup["optimizer"], model)
    algorithm = _rebuilt(_decoded(setup["algorithm"], message), algorithms, custom_objects)
    local, dense = (Positions(frozenset(setup[name])) for name in ("local", "dense"))
    return Config(algorithm, local, dense, setup["needs_tables"], setup["jit_compile"])


def frozen_of(model: keras.Model) -> dict[str, list[int]]:
    """Returns the positions of the model's frozen layers and weights."""
    return {
        "frozen_layers": [i for i, layer in enumerate(layers_of(model)) if not layer.trainable],
        "frozen": [i for i, weight in enumerate(keras_internals.weights(model)) if not weight.trainable],
    }


def adopt_frozen(frozen: Mapping[str, Any], model: keras.Model) -> None:
    """Freezes exactly the layers and weights that `frozen_of` listed."""
    freeze_layers(frozen["frozen_layers"], model)
    for i, weight in enumerate(keras_internals.weights(model)):
        keras_internals.set_trainable(weight, i not in frozen["frozen"])


def freeze_layers(positions: Collection[int], model: keras.Model) -> None:
    """Freezes exactly the layers at these positions in `layers_of`."""
    for i, layer in enumerate(layers_of(model)):  # outer layers come first, since each sets those inside it
        if layer.trainable == (i in positions):
            layer.trainable = not layer.trainable


def described(item: Any, arrays: list[np.ndarray]) -> Any:
    """Returns the settings of an algorithm or transform as JSON values, and appends its arrays to `arrays`."""
    plain = {name: v.item() if isinstance(v, np.number) else v for name, v in settings.describe(item).items()}
    return serializer.encode(plain, arrays)


def _decoded(described: Any, message: Message) -> Any:
    return serializer.decode(described, lambda number: message.tensors[str(number)])


def _rebuilt(described: Mapping[str, Any], package: Any, custom_objects: Mapping[str, Any]) -> Any:
    try:
        return settings.rebuild(described, package, custom_objects)
    except settings.Missing as missing:
        raise EngineError(f"The run uses {missing}") from None


def layers_of(model: keras.Model) -> list[Any]:
    """Returns the model and all layers in it, without the inputs, which a `Sequential` may add when it is built."""
    return [layer for layer in keras_internals.layers(model) if not isinstance(layer, keras.layers.InputLayer)]


def sampler_of(sampler: Any) -> dict[str, Any] | None:
    """Returns a built-in sampler's settings, `CUSTOM_SAMPLER` for one that has the user's code, or None for none."""
    if sampler is None or not settings.is_stock(sampler) or any(map(callable, vars(sampler).values())):
        return None if sampler is None else CUSTOM_SAMPLER
    arguments = {
        name: {"slice": [v.start, v.stop, v.step]} if isinstance(v, slice) else np.asarray(v).tolist()
        for name, v in settings.by_stored_name(sampler).items()
    }
    return {"class": settings.name_of(sampler), **arguments}


def optimizers_of(model: keras.Model) -> list[dict[str, Any]]:
    """Returns the class, settings and exemptions from weight decay of each optimizer that steps the model."""
    weights, found = keras_internals.weights(model), []
    for optimizer in optimizers.all_stepping(model.optimizer, weights):
        exempt = [
            i
            for i, weight in enumerate(weights)
            if optimizer.weight_decay and not keras_internals.decays(optimizer, weight)
        ]
        found.append({"class": type(optimizer).__name__, "settings": settings_of(optimizer), "undecayed": exempt})
    return found


def settings_of(optimizer: Any) -> dict[str, Any]:
    """Returns those of an optimizer's settings that a task carries."""
    plain = keras_internals.plain_attributes(optimizer)
    return {name: v.item() if isinstance(v, np.number) else v for name, v in plain.items() if name[0] != "_"}


def compile_with(optimizer: Any, model: keras.Model) -> None:
    """Compiles the model again as it was, but with this optimizer."""
    model.compile(
        **keras_internals.compile_arguments(model) | {"optimizer": optimizer, "run_eagerly": model.run_eagerly}
    )


def _adopt_optimizer(wanted: list[dict[str, Any]], model: keras.Model) -> None:
    """Gives the model the optimizers that `optimizers_of` described.

    One of Keras's own is made from its name. The model must already be compiled with any other.
    """
    weights, names = keras_internals.weights(model), [each["class"] for each in wanted]
    if names != [each["class"] for each in optimizers_of(model)]:
        kind = getattr(keras.optimizers, names[0], None) if len(names) == 1 else None
        if not (isinstance(kind, type) and issubclass(kind, keras.optimizers.Optimizer)) or keras_internals.overrides(
            model, "compile"
        ):
            raise EngineError(
                f"The server's client optimizer is {' and '.join(names)}. Compile the worker's model with it."
            )
        compile_with(kind(), model)
    for optimizer, theirs in zip(optimizers.all_stepping(model.optimizer, weights), wanted, strict=True):
        known = keras_internals.plain_attributes(optimizer)
        vars(optimizer).update({name: value for name, value in theirs["settings"].items() if name in known})
        keras_internals.reset_exemptions(optimizer, [weights[i] for i in theirs["undecayed"]])
