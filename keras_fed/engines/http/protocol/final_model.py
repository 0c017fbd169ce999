"""Serves a run's final model in pieces when the store closes. `worker/final_fetch.py` is the other side."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.adaptation import layer_state
from keras_fed.client.state import NO_STATE, ClientState, LocalRows
from keras_fed.client.trainer_cache import TrainerCache
from keras_fed.engines.http.protocol import tasks
from keras_fed.engines.http.protocol.adapted_layers import AdaptedLayers
from keras_fed.engines.http.protocol.joining import ExpectedWorker
from keras_fed.engines.http.protocol.wire import Message, Refusal, malformed
from keras_fed.engines.http.worker import mapped_weights
from keras_fed.engines.http.worker.connection import Connection
from keras_fed.engines.http.worker.mapped_weights import MappedWeights
from keras_fed.engines.http.worker.state_store import ClientStateStore
from keras_fed.errors import EngineError
from keras_fed.inspection import description
from keras_fed.plumbing import aligned

PIECE_BYTES = 2**22


@dataclasses.dataclass(eq=False)
class FinalModel:
    """Serves the weights that the server's model has when the store closes.

    Attributes:
        states: The version of each client's state that goes with those weights.
        expected: What the run expects of a worker.
        first_round: The first round that the run has trained on this store.
    """

    cache: TrainerCache
    states: Mapping[Any, ClientState] = dataclasses.field(default_factory=dict)
    expected: ExpectedWorker = dataclasses.field(default_factory=ExpectedWorker)
    first_round: int | None = None

    @functools.cached_property
    def adapted(self) -> AdaptedLayers:
        """The adapted layers. Workers compare only vocabularies, since the compile settings no longer matter."""
        model = self.cache.model
        return AdaptedLayers.of(model, {"vocabularies": description.of(model)["vocabularies"]})

    def outline(self, client: str) -> Message:
        """Returns what a worker must know before it fetches pieces: the shapes, and what is frozen or local."""
        model = self.cache.model
        if not model.built:
            raise Refusal(409, "no_model", "The store has closed without a model that is built.")
        fields = {
            "run": self.cache.config.run.id,
            "run_name": self.cache.config.run.name,
            "shapes": [list(weight.shape) for weight in keras_internals.weights(model)],
            **tasks.frozen_of(model),
            "local": sorted(self.cache.config.local(model)),
            "local_version": self.states.get(client, NO_STATE).version,
        }
        return Message(fields)

    def piece(self, message: Message) -> Message:
        """Returns as many rows of a weight from `start` on as fit into a piece, and at least one."""
        weights = keras_internals.weights(self.cache.model)
        position, start = message.field("weight", int), message.field("start", int)
        if position not in range(len(weights)):
            raise malformed(f"{position!r:.30} is not the position of a weight")
        values = np.atleast_1d(backends.active().variables.read(weights[position]))
        if start not in range(len(values)):
            raise malformed(f"'start' must be from 0 to {len(values) - 1}")
        count = max(1, PIECE_BYTES * len(values) // max(values.nbytes, 1))
        return Message({}, {"values": values[start : start + count]})

    def continues(self, other: FinalModel) -> bool:
        """Returns whether this is the other's run, resumed from a checkpoint that the other has written."""
        if self.first_round is None or other.first_round is None:
            return False
        return self.cache.config.run.id == other.cache.config.run.id and self.first_round > other.first_round


class FinalChoice:
    """Chooses the run whose model the sites get, from those that have used a store.

    That is the one that is published, or else the only one that has trained. If none has, it is the only one that
    has given any task.
    """

    def __init__(self) -> None:
        self.published: FinalModel | None = None
        self.is_used = self._has_trained = False
        self._only: FinalModel | None = None

    def note(self, final: FinalModel, trained: bool) -> None:
        if not self.is_used or trained > self._has_trained:
            self.is_used, self._has_trained, self._only = True, trained, final
        elif trained == self._has_trained and self._only not in (None, final):
            self._only = final if self._only and final.continues(self._only) else None

    @property
    def chosen(self) -> FinalModel | None:
        return self.published or self._only

    def why_none(self) -> str:
        if not self.is_used:
            return "The store has closed without a run."
        return "The store has served several runs. To say whose model the sites get, call store.publish(fed) there."


@dataclasses.dataclass(frozen=True)
class FinalFetch:
    """Fetches the final weights into a worker's model. With `large`, only a piece of a large weight is in memory."""

    connection: Connection
    model: keras.Model
    states: ClientStateStore
    large: MappedWeights | None

    def run(self, outline: Message) -> None:
        """Sets the model's weights. Raises if the worker lacks its local weights, without which it is half trained."""
        tasks.adopt_frozen(outline.fields, self.model)  # in Keras 2, freezing changes the order of the weights
        weights, local = keras_internals.weights(self.model), outline.field("local", list)
        if [list(weight.shape) for weight in weights] != outline.field("shapes", list):
            raise EngineError("The server's model has other weights than this one, which may be unbuilt.")
        state = self.states.get(outline.field("local_version", str, None)) if local else NO_STATE
        if state is None:
            raise EngineError("It has lost the local weights that go with them. Give it the `directory` with those.")
        own = state.weights
        if local and not own:
            raise EngineError(
                "No round has trained its local weights. To train them, call fed.reconstruct(store.clients()) on the "
                "server before the store closes."
            )
        variables = backends.active().variables
        for i, weight in enumerate(weights):
            variables.snapshot(weight)  # or TensorFlow would copy the value, if the table has been gathered from
            variables.write(weight, self._value(i, weight, own.get(i) if i in local else None))
        backends.active().devices.mirror(weights)
        layer_state.refresh(self.model)
        keras_internals.forget_traces(self.model)

    def _value(self, position: int, weight: Any, own: np.ndarray | LocalRows | None) -> np.ndarray:
        """Returns a weight's final value: the server's, with what the worker has trained for itself laid over it."""
        shape, dtype = tuple(weight.shape), keras_internals.dtype_of(weight)
        if own is not None and not isinstance(own, LocalRows):
            return np.array(own, dtype)
        pieces = self._pieces(position, shape or (1,), dtype, own) if math.prod(shape) else iter(())
        if self.large is not None and mapped_weights.is_large(shape, dtype):
            return self.large.array(shape, dtype, pieces)
        value, start = aligned.shareable(shape or (1,), dtype), 0
        for piece in pieces:
            value[start : start + len(piece)] = piece
            start += len(piece)
        return value.reshape(shape)

    def _pieces(
        self, position: int, shape: tuple[int, ...], dtype: np.dtype, own: LocalRows | None
    ) -> Iterator[np.ndarray]:
        start = 0
        while start < shape[0]:
            answer = self.connection.call("final/weights", Message({"weight": position, "start": start}))
            values = (answer or Message()).tensors.get("values", np.zeros(0))
            if values.ndim != len(shape) or values.shape[1:] != shape[1:] or not 0 < len(values) <= shape[0] - start:
                raise EngineError(f"The store sent a piece of shape {values.shape} for a weight of shape {shape}.")
            piece = values.astype(dtype)
            if own is not None:
                own.overlay(np.arange(start, start + len(piece)), piece)
            yield piece
            start += len(piece)
