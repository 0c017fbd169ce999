"""Saves a whole run, and brings it back into a new federation or into one that a script has set up again."""

import contextlib
import dataclasses
import pathlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import keras

from keras_fed import backends, keras_internals
from keras_fed.client.data_adapter import DataAdapter
from keras_fed.core import serializer
from keras_fed.core.run import RunIdentity
from keras_fed.data.batches.signature import Signature
from keras_fed.engines.contract import Engine
from keras_fed.errors import ArgumentError, CheckpointError, Error, ModelError, gist
from keras_fed.inspection import description
from keras_fed.plumbing import interrupts
from keras_fed.plumbing.layered import LayeredDict
from keras_fed.saving.checkpoint import (
    archive,
    changes,
    client_states,
    configs,
    given_model,
    growth,
    id_rows,
    models,
    run_description,
    series,
    setups,
)
from keras_fed.saving.checkpoint.run_description import Description
from keras_fed.server import selected_rows
from keras_fed.server.server import Server
from keras_fed.server.state import RunState, Traffic, new_positions
from keras_fed.server.weights.optimizer import ServerOptimizer

State = Mapping[str, Any]


def save(server: Server, path: pathlib.Path, fit: State | None = None) -> None:
    """Writes a checkpoint of the run.

    Args:
        fit: What the Checkpoint callback needs to resume a call of `fit`.
    """
    if path.is_dir() or path.suffix in (".keras", ".h5"):
        problem = "is a folder" if path.is_dir() else "would not open in Keras; model.save writes the model alone"
        raise ArgumentError(f"{str(path)!r} {problem}. A run is saved as one file, such as 'run.kfed'.")
    if not server.model.built and server.signature is None:
        raise ModelError("The model has no weights to save yet. Call fed.build(clients) or fed.fit first.")
    server.look_at_model()
    weights = keras_internals.stored_weights(server.model)
    run = server.state.rekeyed(new_positions(keras_internals.weights(server.model), weights))
    setup = setups.capture(server)
    state: dict[str, Any] = {
        "keras": keras.__version__,
        "run": {name: getattr(server.config.run, name) for name in ("id", "name", "model_as_given")},
        "description": run_description.of_run(server, setup),
        "round": run.round,
        "model": {**models.capture(server.weights), "rows": server.derived(id_rows.record)},
        "listed": server.list_ids.state(),
        "setup": setup,
        "optimizer": server.weights.optimizer_state(),
        "payloads": run.payloads,
        "aggregator": run.aggregator,
        **client_states.pack(run.clients),
        **server.records.state(),
        "selected": server.selected.state(weights),
        "traffic": run.traffic.stored(server.config.privacy is not None, run.round),
        "signature": server.signature and server.signature.plain(),
        "intake": server.cache.adapter.state(),  # the key is part of the stored format
        "fit": fit,
    }
    if server.groups is not None:
        state |= {"groups": server.groups.standing, "thresholds": server.groups.thresholds}
    try:
        archive.write(path, state, secret=server.config.privacy is not None or bool(run.clients))
    except serializer.Unsupported as error:
        check_storable(server)
        raise ArgumentError(
            f"The run cannot be saved, since the id {error}. Use numbers, strings, dates, UUIDs or tuples as ids."
        ) from None
    server.saved_states.append(_held_by_workers(server.state))
    server.saved_by_file[path.resolve()] = server.saved_states[-1]
    server.records.keep_with(series.home(path))


def check_storable(server: Server) -> None:
    """Raises if the run's aggregator or transforms have returned state that a checkpoint cannot hold."""
    try:
        serializer.encode([server.state.aggregator, *(kept.transforms for kept in server.state.clients.values())], [])
    except serializer.Unsupported as error:
        raise ArgumentError(
            "The run cannot be saved, since the state of its aggregator or of a transform holds more than numbers, "
            f"text, arrays and plain containers of those: {error}."
        ) from None


def _held_by_workers(run: RunState) -> dict[Any, Any]:
    """Returns the states that live on workers, which must keep each version that a checkpoint names."""
    return {client: state for client, state in run.clients.items() if state.version}


def load(
    state: State, model: keras.Model | None, custom_objects: Mapping[str, Any], engine: Engine, grow: bool = False
) -> Server:
    """Makes a new server from a checkpoint's contents, around `model` or else around the stored model."""
    with _reading(state):
        made_here = model is None
        model = models.rebuild(state["model"], custom_objects) if model is None else model
        as_given = state["run"]["model_as_given"] if made_here else description.training(model)
        own = set() if made_here else given_model.changed_parts(model, state)
        adapter = DataAdapter(model)  # first, since building a Sequential makes up an input for it
        with backends.active().devices.scope(model):
            settings = models.compile_settings(model, state["model"], custom_objects, own)
        if settings is not None and made_here:  # the user's model is compiled only once it is known to fit
            model.compile(**settings)
        with models.fitting(model, state["model"], _signature(state), grow=grow):
            if not made_here:
                given_model.check(model, state, grow)
            config = setups.rebuild(state["setup"], model, custom_objects)
            optimizer = _optimizer(config.server_optimizer, model, state)
        if settings is not None and not made_here:
            with backends.active().devices.scope(model):
                model.compile(**settings)
        if "optimizer" in own:
            state = {**state, "model": {**state["model"], "tuning": models.tuning(model)}}
        else:
            exemptions = state["model"]["tuning"]["optimizer"]
            configs.set_exemptions(model.optimizer, keras_internals.stored_weights(model), exemptions)
        if "server_optimizer" in custom_objects:  # it keeps its own rate
            state = {**state, "setup": {**state["setup"], "server_tuning": ()}}
        if "frozen" in own:
            state = {**state, "model": models.frozen_as(model, state["model"])}
        run = RunIdentity(state["run"]["id"], state["run"]["name"], as_given, state["digest"], state["round"])
        server = Server(model, dataclasses.replace(config, run=run), engine, adapter)
        _restore(server, state, optimizer)
        return server


@dataclasses.dataclass(frozen=True)
class Script:
    """What is known of a script that resumes a run.

    Attributes:
        description: The run and the call of `fit`, as the script has set them up.
        accepts_changes: Whether it goes on if that differs from what the checkpoint was made from.
        steered: The attributes that its callbacks mention, and so may have set.
    """

    description: Description
    accepts_changes: bool
    steered: Collection[str]


def resume(server: Server, state: State, path: pathlib.Path, script: Script) -> Collection[str]:
    """Gives the script's own objects the stored state, and returns the names of the settings that it has changed."""
    with _reading(state):
        with models.fitting(server.model, state["model"], _signature(state), resuming=True):
            changed = check_script(server, state, path, script)
            before, state = state, changes.applied(server, state, changed)
            try:
                optimizer = _optimizer(server.config.server_optimizer, server.model, state)
            except CheckpointError:
                if not run_description.is_among("server_optimizer", changed):
                    raise
                # The state goes into an optimizer like the stored one, which passes on what still applies.
                like_stored = setups.server_optimizer(before["setup"], keras_internals.stored_weights(server.model), {})
                optimizer = _optimizer(like_stored, server.model, state)
        _restore(server, state, optimizer)
        optimizer.given, run = server.config.server_optimizer, server.config.run
        run.id, run.name = state["run"]["id"], run.name or state["run"]["name"]
        changes.set_tuned(server, state, changed)
    return changed


def check_script(server: Server, state: State, path: pathlib.Path, script: Script) -> Collection[str]:
    """Returns the names of what the script has changed, or raises if the stored run may not go on with that."""
    began_with = state["fit"]["began_with"] if state["fit"] else {}
    ours = {**run_description.of_run(server), **script.description}  # the model is built by now, and shows more
    changed = run_description.differences(ours, began_with, run_description.stored(state, server))
    if state["description"] is None:
        older = run_description.older_differences(server.model, state, setups.capture(server))
        changed |= {name: pair for name, pair in older.items() if name.rpartition(".")[2] not in script.steered}
    obstacle = changes.obstacle(server, state, changed) if changed else None
    if changed and (obstacle or not script.accepts_changes):
        way_on = (
            f"The run cannot go on like that, since {obstacle}. Set it up as before."
            if obstacle
            else "To go on with the new settings, pass accept_changes=True to Checkpoint."
        )
        raise CheckpointError(
            f"The script has changed since it wrote {str(path)!r}: {run_description.in_words(changed)}. {way_on} For a "
            "new run, give Checkpoint another directory."
        )
    return changed


def _signature(state: State) -> Signature | None:
    return state["signature"] and Signature.from_plain(state["signature"])


def _shapes(state: State) -> list[tuple[int, ...]]:
    return [weight["value"].shape for weight in state["model"]["weights"]]


@contextlib.contextmanager
def _reading(state: State) -> Iterator[None]:
    """Refuses a checkpoint of another major version of Keras, and reports odd contents as a `CheckpointError`."""
    try:
        if state["keras"].split(".")[0] != keras.__version__.split(".")[0]:
            raise CheckpointError(
                f"The checkpoint was written under Keras {state['keras']}, whose layers and optimizers keep other "
                f"state than those of this Keras {keras.__version__}. Load it there."
            )
        yield
    except Error:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise CheckpointError(
            f"The checkpoint does not fit this model, or has been altered ({gist(error)}). Make the model as before, "
            "or use an earlier checkpoint."
        ) from error


def _optimizer(given: Any, model: keras.Model, state: State) -> ServerOptimizer:
    optimizer = ServerOptimizer(given)
    with backends.active().devices.apart(model):
        fits = optimizer.prepare_for(state["optimizer"], keras_internals.stored_weights(model), _shapes(state))
    if not fits:
        raise CheckpointError(
            "The server's optimizer keeps other state than the one in the checkpoint. Give it the same settings, such "
            "as `momentum` or `amsgrad`, as before."
        )
    return optimizer


def _restore(server: Server, state: State, optimizer: ServerOptimizer) -> None:
    clients = server.list_ids.resumed(state["listed"], client_states.unpack(state))
    traffic = Traffic(**{**state["traffic"], "served": LayeredDict(dict.fromkeys(state["traffic"]["served"]))})
    run = RunState(state["round"], state["payloads"], state["aggregator"], LayeredDict(clients), traffic)
    run, signature = growth.carried_over(server.weights, state["model"], run, _signature(state))
    weights = keras_internals.stored_weights(server.model)
    selected = selected_rows.from_state(state.get("selected", ()), weights)
    with interrupts.deferred():
        models.restore(server.weights, state["model"])
        setups.restore(server, state["setup"])
        server.weights.load_optimizer(optimizer, state["optimizer"])
        server.signature = signature
        server.restore(run.rekeyed(new_positions(weights, keras_internals.weights(server.model))))
        server.saved_states.append(_held_by_workers(run))
        server.cache.adapter.restore(state["intake"])
        server.records.restore(state)
        server.selected.restore(selected)
        if server.groups is not None:
            server.groups.restore(state["groups"], state.get("thresholds", ()))
