"""Compares the model that `load` is given with the one that the stored run was made from."""

import re
from collections.abc import Mapping
from typing import Any

import keras

from keras_fed import keras_internals
from keras_fed.errors import CheckpointError
from keras_fed.inspection import description, fingerprint
from keras_fed.saving.checkpoint import models, run_description

State = Mapping[str, Any]

# These act only in training, so the stored weights mean the same with other values.
_OF_TRAINING = re.compile(r"\.(rate|stddev|momentum|\w*dropout|\w*regularizer|\w*constraint|dtype)(\.|$)")


def changed_parts(model: keras.Model, state: State) -> set[str]:
    """Returns the arguments of `compile` that the user has changed since the run began.

    The set also has `"frozen"` if other layers are frozen. The model keeps its own value for each of these. For the
    other arguments it gets the stored value, which a callback or `from_keras` may have replaced during the run.
    """
    ours, as_given = description.training(model), state["run"]["model_as_given"]
    if as_given is None:  # an older format, in which a callback may be the cause of a different rate
        if not keras_internals.is_compiled(model):
            return set()
        sides = models.tuning(model), state["model"]["tuning"]
        kinds = [[each["class"] for each in side["optimizer"]] for side in sides]
        return {"optimizer"} if kinds[0] != kinds[1] else set()
    given = keras_internals.compile_arguments(model)  # an argument that is None was passed to `from_keras` instead
    parts = [part for part in ours if part in ("optimizer", "frozen") or given.get(part) is not None]
    return {part for part in parts if part not in as_given or run_description.differences(ours[part], as_given[part])}


def check(model: keras.Model, state: State, grow: bool) -> None:
    """Raises if the model would compute something else with the stored weights, or might lose its own settings."""
    older = run_description.older_differences(model, state)
    _check_older_optimizer(model, state, {n: pair for n, pair in older.items() if n.startswith("client_optimizer")})
    changed = run_description.differences(description.architecture(model), state["description"] or {})
    changed |= {name: pair for name, pair in older.items() if name.startswith("architecture.")}
    changed = {name: pair for name, pair in changed.items() if not _OF_TRAINING.search(name)}
    if grow:  # sizes and offsets may differ. `id_rows` checks that each id keeps its row
        changed = {
            name: pair for name, pair in changed.items() if name.startswith("the ") or not any(map(_is_size, pair))
        }
    if changed:
        raise CheckpointError(
            f"The model differs from the one in the checkpoint: {run_description.in_words(changed)}. Make it as it was "
            "made for the run. To use the weights in another model, load the run, and copy them with set_weights. "
            "Nothing has been changed."
        )


def _check_older_optimizer(model: keras.Model, state: State, changed: dict[str, Any]) -> None:
    """Raises if the model's optimizer has other settings than the one in a checkpoint of format 1 or 2.

    Those formats do not say how the model was first compiled, so it is unknown whether the user or the run has made the
    change.
    """
    if not changed or not keras_internals.is_compiled(model) or "optimizer" in changed_parts(model, state):
        return
    if any(name.startswith("ReduceLROnPlateau") for name, _ in (state["fit"] or {}).get("callbacks", ())):
        changed = {name: pair for name, pair in changed.items() if not name.endswith(".learning_rate")}
    if changed:
        raise CheckpointError(
            f"The model's optimizer differs from the stored one: {run_description.in_words(changed)}. This older "
            "checkpoint does not say whether you or the run have changed that. Pass the model uncompiled, or compiled "
            "as stored. To go on with other settings, compile fed.model after loading."
        )


def _is_size(value: Any) -> bool:
    return type(value) in (int, float) or str(value).startswith(fingerprint.DIGEST)
