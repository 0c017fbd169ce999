"""Stores and restores the Keras model of a run: its config, compile settings, weights and vocabularies."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.adaptation import layer_state
from keras_fed.data.batches.signature import Signature
from keras_fed.errors import CheckpointError, gist
from keras_fed.keras_internals import lora
from keras_fed.plumbing import stored_array
from keras_fed.saving.checkpoint import assets, configs, growth, id_rows
from keras_fed.server.weights.store import WeightStore

State = Mapping[str, Any]


def capture(store: WeightStore) -> dict[str, Any]:
    """Returns the model's entry in a checkpoint."""
    model = store.model
    return {
        **configs_of(model),
        "tuning": tuning(model),
        "weights": [
            {"path": keras_internals.path(w), "trainable": bool(w.trainable), "value": store.read(w)}
            for w in keras_internals.stored_weights(model)
        ],
        "trainable": [bool(layer.trainable) for layer in _weighted_layers(model)],
        "adapted": layer_state.capture(model),
        "assets": assets.capture(model),
        "lora": lora.capture(model),
        **({} if keras_internals.ON_TENSORFLOW else {"backend": keras.backend.backend()}),
    }


def configs_of(model: keras.Model) -> dict[str, Any]:
    """Returns the configs of the architecture and of each argument of `compile`."""
    settings = keras_internals.compile_arguments(model)
    settings |= {"optimizer": getattr(model, "optimizer", None), "run_eagerly": model.run_eagerly}
    with keras_internals.attributes(model, get_compile_config=dict):  # those arguments are stored one by one
        architecture = configs.describe(model)
    return {"architecture": architecture, "compile": {name: configs.describe(v) for name, v in settings.items()}}


def tuning(model: keras.Model) -> dict[str, Any]:
    """Returns what the configs of the model's optimizers leave out, such as their present rates."""
    weights = keras_internals.stored_weights(model)
    return {name: configs.tuning(optimizer, weights) for name, optimizer in _optimizers(model).items()}


def set_rates(model: keras.Model, stored: State) -> None:
    """Gives the model's optimizers the rates that `tuning` returned."""
    for name, optimizer in _optimizers(model).items():
        configs.set_rates(optimizer, keras_internals.stored_weights(model), stored.get(name, ()))


def frozen_as(model: keras.Model, state: State) -> dict[str, Any]:
    """Returns the stored model, with the `trainable` flags of this one."""
    pairs = zip(keras_internals.stored_weights(model), state["weights"], strict=True)
    weights = [{**saved, "trainable": bool(weight.trainable)} for weight, saved in pairs]
    return {**state, "weights": weights, "trainable": [bool(layer.trainable) for layer in _weighted_layers(model)]}


def _optimizers(model: keras.Model) -> dict[str, Any]:
    return {"optimizer": model.optimizer, **keras_internals.other_optimizers(model)}


def _weighted_layers(model: keras.Model) -> list[Any]:
    return [layer for layer in keras_internals.layers(model) if layer is model or keras_internals.weights_of(layer)]


def rebuild(state: State, custom_objects: Mapping[str, Any]) -> keras.Model:
    """Makes the model from its stored config. `restore` gives it its weights later."""
    values = [weight["value"] for weight in state["weights"]]
    try:
        return configs.rebuild(
            state["architecture"], custom_objects, values, lambda model: lora.restore(model, state.get("lora", ()))
        )
    except configs.NotRebuilt as why:
        other = configs.other_backend(state)
        raise CheckpointError(
            f"The checkpoint cannot give the model by itself: {why}. Make the model as before and pass it as "
            "`model=`, or pass its classes and functions in `custom_objects`."
            + (f" If the model needs the backend that wrote it, set KERAS_BACKEND={other}." if other else "")
        ) from why.__cause__


def compile_settings(
    model: keras.Model, state: State, custom_objects: Mapping[str, Any], own: Collection[str]
) -> dict[str, Any] | None:
    """Returns the arguments for `compile`, or None if the model is to be left as it is.

    They are the stored ones, except that the model keeps those named in `own` and those that could not be stored.
    Keras stores `jit_compile` as what "auto" came to, so another backend's is not taken.
    """
    is_task = hasattr(model, "preprocess_samples")  # of KerasHub, which compiles itself with defaults when it is made
    if keras_internals.is_compiled(model) and keras_internals.overrides(model, "compile") and not is_task:
        return None
    compiled_with, settings = keras_internals.compile_arguments(model), {}
    for name, stored in state["compile"].items():
        if name == "jit_compile" and configs.other_backend(state):
            settings[name] = compiled_with.get(name, "auto")
            continue
        if name in own:
            settings[name] = model.optimizer if name == "optimizer" else compiled_with.get(name)
            continue
        try:
            settings[name] = configs.rebuild(stored, custom_objects)
        except configs.NotRebuilt as why:
            if compiled_with.get(name) is None:
                raise CheckpointError(
                    f"The checkpoint cannot give the model's `{name}` by itself: {why}. Pass as `model=` a model "
                    "that is compiled with it, or if it has a config, its class or function in `custom_objects`."
                ) from why.__cause__
            settings[name] = model.optimizer if name == "optimizer" else compiled_with[name]
    return settings


@contextlib.contextmanager
def fitting(
    model: keras.Model, state: State, signature: Signature | None, resuming: bool = False, grow: bool = False
) -> Iterator[None]:
    """Builds the model, gives it the stored vocabularies and checks that its weights fit the checkpoint.

    After an error in here or in the block, the model has its own vocabularies again.

    When `resuming` or with `grow`, a vocabulary that extends the stored one stays, and any other is an error. With
    `grow`, weights may also have rows for more ids.
    """
    with contextlib.ExitStack() as undo:
        early = layer_state.fits(model, state["adapted"])  # a layer cannot be built without its vocabulary
        if early:
            overruled = _adapt(model, state, undo, resuming or grow)
        _build(model, state, signature)
        _check(model, state, signature, grow)
        if not early:
            overruled = _adapt(model, state, undo, resuming or grow)
        if state.get("assets"):
            undo.callback(assets.restore, model, assets.capture(model))
            replaced = assets.restore(model, state["assets"], keep_longer=resuming or grow)
            if resuming or grow:
                overruled += [f"layer {name!r} has another vocabulary than the checkpoint's" for name in replaced]
        if overruled:
            where = "the larger model" if grow else "this script"
            raise CheckpointError(
                f"In {where}, {'; '.join(overruled)}. Each stored id must keep its row, so put new ids at the end: "
                "old + [id for id in new if id not in old]. A layer that is left without a vocabulary or bins gets the "
                "stored ones. Nothing has been changed."
            )
        if moved := id_rows.difference(model, state, signature, grow):
            raise CheckpointError(f"The model does not fit the checkpoint: {moved}. Nothing has been changed.")
        yield
        undo.pop_all()


def _adapt(model: keras.Model, state: State, undo: contextlib.ExitStack, resuming: bool) -> list[str]:
    """Gives the layers their stored vocabularies and bins. Returns a phrase for each of the script's that differs."""
    if not layer_state.fits(model, state["adapted"]):
        raise CheckpointError(
            "The model has other lookup or discretization layers than the one in the checkpoint. Make it as before."
        )
    undo.callback(layer_state.restore, model, layer_state.capture(model))
    chosen, overruled = layer_state.for_resuming(model, state["adapted"]) if resuming else (state["adapted"], [])
    try:
        layer_state.restore(model, chosen)
    except (ValueError, RuntimeError) as error:
        raise CheckpointError(
            f"The model cannot take a vocabulary of the checkpoint ({gist(error)}). Make it as before."
        ) from error
    return overruled


def _build(model: keras.Model, state: State, signature: Signature | None) -> None:
    """Makes the model create its weights, if it has fewer than the checkpoint."""

    def incomplete() -> bool:
        return len(keras_internals.stored_weights(model)) < len(state["weights"])

    if signature is not None and (incomplete() or not model.built):
        backends.active().compiler.accepts(model, signature)
    if signature is not None and incomplete() and keras_internals.is_compiled(model):
        with contextlib.suppress(Exception):  # tracing the step builds the loss, which may have weights of its own
            backends.active().probes.can_trace_step(model, signature, training=True)
    if incomplete() and not model.built:
        raise CheckpointError("The model is not built yet. Call it on a batch first, so that it has its weights.")


def _check(model: keras.Model, state: State, signature: Signature | None, grow: bool) -> None:
    """Raises unless each weight has its stored type and shape, or with `grow` a shape that it may grow to."""
    weights, stored = keras_internals.stored_weights(model), state["weights"]
    fix = "Make the model as it was made for the run. Nothing has been changed."
    for weight, saved in zip(weights, stored, strict=False):
        shape, dtype = tuple(weight.shape), keras_internals.dtype_of(weight)
        value, advice = saved["value"], fix
        if dtype == value.dtype or _fits_other_integer(value, dtype):
            if shape == value.shape:
                continue
            obstacle = growth.obstacle(model, weight, value.shape, growth.id_counts(state["adapted"], signature))
            if grow and obstacle is None:
                continue
            if grow:
                advice = f"{obstacle}. Nothing has been changed."
            elif obstacle is None:
                advice = f"{fix} If it has rows for new ids, use FederatedModel.load(path, model=..., grow=True)."
        raise CheckpointError(
            f"The model has other shapes than the checkpoint: its weight {keras_internals.path(weight)!r} is {dtype} "
            f"of shape {shape}, but the stored {saved['path']!r} is {value.dtype} of shape {value.shape}. {advice}"
        )
    if len(weights) != len(stored):
        raise CheckpointError(
            f"The model has other shapes than the checkpoint: it has {len(weights)} weights, and the checkpoint "
            f"{len(stored)}. {fix}"
        )


def _fits_other_integer(value: Any, dtype: np.dtype) -> bool:
    """Returns whether these are integers that the type holds. Keras's "int" has 64 bits on TensorFlow, and else 32."""
    if {value.dtype.name, dtype.name} != {"int32", "int64"}:
        return False
    blocks = (block for _, block in stored_array.blocks(value)) if value.shape else [value]
    return all((block.astype(dtype) == block).all() for block in blocks)


def restore(store: WeightStore, state: State) -> None:
    """Gives the store's model its stored weights, freezing and rates. The model must have passed `fitting`."""
    model = store.model
    weights, layers = keras_internals.stored_weights(model), _weighted_layers(model)
    flags = state["trainable"] if len(layers) == len(state["trainable"]) else ()
    for layer, trainable in zip(layers, flags, strict=False):
        if layer.trainable != trainable:  # outer layers come first, since they set all inside them
            layer.trainable = trainable
    for weight, saved in zip(weights, state["weights"], strict=True):
        keras_internals.set_trainable(weight, saved["trainable"])
    store.load([saved["value"] for saved in state["weights"]])
    set_rates(model, state["tuning"])
