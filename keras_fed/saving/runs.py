"""Saves a whole run, and brings it back into a new federation or into one that a script has set up again."""

import contextlib
import dataclasses
import pathlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from keras_fed import _backend
from keras_fed.client.data_adapter import DataAdapter
from keras_fed.client.own import HELD
from keras_fed.compiler import devices
from keras_fed.core import interrupts, serializer
from keras_fed.data.signature import Signature
from keras_fed.engines.contract import Engine
from keras_fed.errors import ArgumentError, CheckpointError, CheckpointWarning, Error, ModelError, gist
from keras_fed.saving import archive, configs, local_weights, models, setups
from keras_fed.server.optimizer import ServerOptimizer
from keras_fed.server.server import Server
from keras_fed.server.traffic import Traffic

State = Mapping[str, Any]


def save(server: Server, path: pathlib.Path, fit: State | None = None) -> None:
    """`fit` is what the Checkpoint callback needs to go on with a call of `fit`."""
    if path.is_dir() or path.suffix in (".keras", ".h5"):
        problem = "is a folder" if path.is_dir() else "would not open in Keras; model.save writes the model alone"
        raise ArgumentError(f"{str(path)!r} {problem}. A run is saved as one file, such as 'run.kfed'.")
    if not server.model.built and server.signature is None:
        raise ModelError("The model has no weights to save yet. Call fed.build(clients) or fed.fit first.")
    weights = _backend.stored_weights(server.model)
    state = {
        "keras": keras.__version__,
        "round": server.round,
        "model": models.capture(server.model),
        "setup": setups.capture(server),
        "optimizer": server.optimizer.state(weights),
        "local": local_weights.pack(server.own, weights),
        "held": {client: str(own[HELD]) for client, own in server.own.items() if HELD in own},
        "noise": server.noise and server.noise.state(),
        "traffic": dict(vars(server.traffic)),
        "signature": server.signature and server.signature.plain(),
        "intake": server.site.adapter.state(),
        "fit": fit,
    }
    try:
        archive.write(path, state, secret=server.noise is not None)
    except serializer.Unsupported as error:
        raise ArgumentError(
            f"The run cannot be saved, since the id {error}. Use numbers, strings, dates, UUIDs or tuples as ids."
        ) from None
    _note_saved(server)


def _note_saved(server: Server) -> None:
    """Workers keep the versions of their local weights that a checkpoint names."""
    server.saved.append({client: own for client, own in server.own.items() if HELD in own})


def load(state: State, model: keras.Model | None, custom_objects: Mapping[str, Any], engine: Engine) -> Server:
    with _reading(state):
        made_here = model is None
        model = models.rebuild(state["model"], custom_objects) if model is None else model
        adapter = DataAdapter(model)  # before the model is built, when a Sequential makes up an input
        with devices.scope(model):
            settings = models.compile_settings(model, state["model"], custom_objects)
        if settings is not None and made_here:  # the user's own is left alone until it is known to fit
            model.compile(**settings)
        with models.fitting(model, state["model"], _signature(state)):
            setup = setups.rebuild(state["setup"], model, custom_objects)
            optimizer = _optimizer(setup.optimizer, model, state)
        if settings is not None and not made_here:
            with devices.scope(model):
                model.compile(**settings)
        configs.set_exemptions(model.optimizer, _backend.stored_weights(model), state["model"]["tuning"]["optimizer"])
        server = Server(model, setup, engine, adapter)
        _restore(server, state, optimizer)
        return server


def resume(server: Server, state: State, path: pathlib.Path) -> None:
    """Keeps the script's own objects, and gives them the stored state."""
    with _reading(state):
        with models.fitting(server.model, state["model"], _signature(state)):
            if difference := setups.difference(server, state["setup"]) or models.difference(
                server.model, state["model"]
            ):
                raise CheckpointError(
                    f"The checkpoint {str(path)!r} is of another run: {difference}. Set the run up as before, or give "
                    "Checkpoint another directory."
                )
            optimizer = _optimizer(server.setup.optimizer, server.model, state)
        _restore(server, state, optimizer)


def _signature(state: State) -> Signature | None:
    return state["signature"] and Signature.from_plain(state["signature"])


@contextlib.contextmanager
def _reading(state: State) -> Iterator[None]:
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
    with devices.apart(model):
        fits = optimizer.prepare_for(state["optimizer"], _backend.stored_weights(model))
    if not fits:
        raise CheckpointError(
            "The server's optimizer keeps other state than the one in the checkpoint. Give it the same settings, such "
            "as `momentum` or `amsgrad`, as before."
        )
    return optimizer


def _restore(server: Server, state: State, optimizer: ServerOptimizer) -> None:
    own = local_weights.unpack(state["local"], _backend.stored_weights(server.model))
    for client, version in state.get("held", {}).items():
        own.setdefault(client, {})[HELD] = np.array(version)
    if lost := {c for c, mine in own.items() if (HELD in mine) != server.runner.may_drop}:
        warnings.warn(
            f"The local weights of {len(lost)} clients start again from their initial values, since they do not pass "
            "between workers and other engines. Use fed.reconstruct to fit them.",
            CheckpointWarning,
            stacklevel=2,
        )
    traffic, signature = dataclasses.replace(Traffic(), **state["traffic"]), _signature(state)
    with interrupts.deferred():
        models.restore(server.model, state["model"])
        setups.restore(server, state["setup"])
        optimizer.restore(state["optimizer"])
        server.optimizer, server.round, server.traffic, server.signature = optimizer, state["round"], traffic, signature
        server.own.clear()
        server.own.update(own)
        _note_saved(server)
        server.site.adapter.restore(state["intake"])
        if server.noise is not None:
            server.noise.restore(state["noise"])
