"""A task in plain JSON, as the server writes it and a worker reads it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_fed import _backend, algorithms, samplers
from keras_fed.aggregation.choice import Rules
from keras_fed.client.trainer import ClientTrainer
from keras_fed.client.trainer_cache import Options
from keras_fed.compiler import optimizers
from keras_fed.compiler.config import Recipe
from keras_fed.core.task import Batching, Sampler, Task
from keras_fed.engines import remote
from keras_fed.errors import EngineError

_SAMPLERS = {
    name: getattr(samplers, name)
    for name in ("Sequential", "Random", "Subset", "Weighted", "ClassBalanced", "BucketByLength")
}
_ALGORITHMS = {name: getattr(algorithms, name) for name in algorithms.__all__}
_CUSTOM = {"class": "custom"}


def write(kind: str, task: Task, worker: ClientTrainer, options: Options, rules: Rules) -> dict[str, Any]:
    plan, batching = worker.plan, task.batching
    model, algorithm = plan.model, options.recipe.algorithm
    return {
        "kind": kind,
        "round": task.round,
        "seed": task.seed,
        "batch_size": batching.batch_size,
        "local_epochs": batching.epochs,
        "shuffle": batching.shuffle,
        "sampler": _sampler(batching.sampler),
        "class_weight": None if batching.class_weight is None else list(batching.class_weight.items()),
        "rates": remote.Rates(model).of_round(task.round),
        "setup": {
            "algorithm": {"class": type(algorithm).__name__, **{k: float(v) for k, v in vars(algorithm).items()}},
            "optimizer": _optimizer(model),
            "jit_compile": options.jit_compile,
            "needs_tables": options.needs_tables,
            "frozen_layers": [i for i, layer in enumerate(_layers(model)) if not layer.trainable],
            "frozen": [i for i, weight in enumerate(plan.weights) if not weight.variable.trainable],
            "dense": [i for i, weight in enumerate(plan.weights) if plan.recipe.wants_dense(weight.variable)],
            "local": [i for i, weight in enumerate(plan.weights) if weight.local],
        },
        "layout": remote.layout(worker),
        "by_readers": sorted(rules.demands.by_readers),
    }


def read(fields: Mapping[str, Any], own_sampler: Sampler | None) -> Task:
    sampler = fields["sampler"]
    if sampler == _CUSTOM and own_sampler is None:
        raise EngineError("The server's `sampler` is code, which does not cross. Pass it to run_worker as `sampler=`.")
    if sampler is not None:
        settings: dict[str, Any] = {
            key: slice(*value["slice"]) if isinstance(value, dict) else value for key, value in sampler.items()
        }
        sampler = own_sampler if sampler == _CUSTOM else _SAMPLERS[settings.pop("class")](**settings)
    weights = None if fields["class_weight"] is None else dict(fields["class_weight"])
    batching = Batching(fields["batch_size"], fields["local_epochs"], fields["shuffle"], sampler, weights)
    return Task(
        fields["kind"] != "evaluate", fields["round"], fields["seed"], batching, fields["kind"] == "reconstruct"
    )


def adopt(setup: Mapping[str, Any], model: keras.Model) -> Options:
    """Gives a worker's model the server's frozen layers and client optimizer."""
    for i, layer in enumerate(_layers(model)):  # outer layers come first, since they set all inside them
        if layer.trainable == (i in setup["frozen_layers"]):
            layer.trainable = not layer.trainable
    weights = _backend.weights(model)
    for i, weight in enumerate(weights):
        _backend.set_trainable(weight, i not in setup["frozen"])
    _adopt_optimizer(setup["optimizer"], model)
    dense, local = ({id(weights[i]) for i in setup[name]} for name in ("dense", "local"))
    settings = dict(setup["algorithm"])
    algorithm = _ALGORITHMS[settings.pop("class")](**settings)
    recipe = Recipe(algorithm, lambda weight: id(weight) in dense, lambda weight: id(weight) in local, bool(local))
    return Options(recipe, setup["needs_tables"], setup["jit_compile"])


def _layers(model: keras.Model) -> list[Any]:
    return [layer for layer in _backend.layers(model) if not isinstance(layer, keras.layers.InputLayer)]


def _sampler(sampler: Any) -> dict[str, Any] | None:
    if sampler is None or type(sampler) not in _SAMPLERS.values() or any(map(callable, vars(sampler).values())):
        return None if sampler is None else _CUSTOM
    settings = {
        name: {"slice": [v.start, v.stop, v.step]} if isinstance(v, slice) else np.asarray(v).tolist()
        for name, v in dataclasses.asdict(sampler).items()
    }
    return {"class": type(sampler).__name__, **settings}


def _optimizer(model: keras.Model) -> list[dict[str, Any]]:
    weights, found = _backend.weights(model), []
    for own in optimizers.all_stepping(model.optimizer, weights):
        settings = {
            k: v.item() if isinstance(v, np.number) else v
            for k, v in _backend.plain_attributes(own).items()
            if k[0] != "_"
        }
        exempt = [i for i, weight in enumerate(weights) if own.weight_decay and not _backend.decays(own, weight)]
        found.append({"class": type(own).__name__, "settings": settings, "undecayed": exempt})
    return found


def _adopt_optimizer(wanted: list[dict[str, Any]], model: keras.Model) -> None:
    """One of Keras's own is made from its name. Any other must be the worker's already."""
    weights, names = _backend.weights(model), [own["class"] for own in wanted]
    if names != [own["class"] for own in _optimizer(model)]:
        kind = getattr(keras.optimizers, names[0], None) if len(names) == 1 else None
        if not (isinstance(kind, type) and issubclass(kind, keras.optimizers.Optimizer)) or _backend.overrides(
            model, "compile"
        ):
            raise EngineError(
                f"The server's client optimizer is {' and '.join(names)}. Compile the worker's model with it."
            )
        model.compile(**_backend.compile_arguments(model) | {"optimizer": kind(), "run_eagerly": model.run_eagerly})
    for own, theirs in zip(optimizers.all_stepping(model.optimizer, weights), wanted, strict=True):
        known = _backend.plain_attributes(own)
        vars(own).update({name: value for name, value in theirs["settings"].items() if name in known})
        _backend.reset_exemptions(own, [weights[i] for i in theirs["undecayed"]])
