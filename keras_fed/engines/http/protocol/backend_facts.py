"""What a worker on another backend must know of the server's program, beyond its layout."""

from typing import Any

import keras

from keras_fed import keras_internals
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.contract import Program
from keras_fed.client.named_arrays import name_of


def of(program: Program) -> dict[str, Any]:
    """Returns the field `backend` of a task."""
    plan = program.plan
    return {
        "name": keras.backend.backend(),
        "tables": [plan.positions(table) for table in plan.tables if not table.hidden_ids],
        "shrinking": [i for i, weight in enumerate(plan.weights) if weight.shrinks],
        "others": _names_of_others(plan),
        "numbers": [[name, list(shape)] for name, shape in program.metrics.plain_shapes.items()],
        "payloads": sorted(map(name_of, plan.payloads)),
    }


def _names_of_others(plan: ModelPlan) -> list[list[Any]]:
    """Names each variable that is no weight by its shape, and by its place among those that layers and losses hold.

    Backends list them in the order of their own traces. The place is None for one that is held elsewhere.
    """
    if not (others := plan.variables[len(plan.weights) :]):
        return []
    losses = keras_internals.tree.flatten(keras_internals.compile_arguments(plan.model).get("loss"))
    of_losses = [value for loss in losses for value in getattr(loss, "__dict__", {}).values()]
    weights = plan.variables[: len(plan.weights)]
    held = keras_internals.distinct([*weights, *of_losses, *keras_internals.held_variables(plan.model)])
    places = {id(keras_internals.storage(variable)): place for place, variable in enumerate(held[len(weights) :])}
    return [[places.get(id(keras_internals.storage(variable))), list(variable.shape)] for variable in others]
