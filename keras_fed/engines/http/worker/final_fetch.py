"""Fetches a run's final model when the store closes. `protocol/final_model.py` is the other side."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.adaptation import layer_state
from keras_fed.client.state import NO_STATE, LocalRows
from keras_fed.engines.http.protocol import tasks
from keras_fed.engines.http.protocol.wire import Message, Refusal
from keras_fed.engines.http.worker import mapped_weights
from keras_fed.engines.http.worker.answering import Session
from keras_fed.engines.http.worker.connection import Connection, Unreachable
from keras_fed.engines.http.worker.mapped_weights import MappedWeights
from keras_fed.engines.http.worker.state_store import ClientStateStore
from keras_fed.engines.http.worker.task_handler import TaskHandler
from keras_fed.errors import EngineError, Error
from keras_fed.plumbing import aligned


@contextlib.contextmanager
def finishing(session: Session) -> Iterator[Callable[[TaskHandler], Message]]:
    """Yields a function that gives a handler's model its final weights, and returns their outline.

    Afterwards the store is told that it can close.
    """
    connection, complete = session.connection, False
    connection.patience = min(connection.patience, session.lease_seconds)  # as the store does

    def fetch(handler: TaskHandler) -> Message:
        nonlocal complete
        complete, outline = False, connection.call("final", Message({"names": list(handler.names)})) or Message()
        if connection.audit is not None:
            connection.audit.begin_run(outline.fields)
        if handler.is_unadapted:
            handler.take_adapted("final", connection)
        handler.lent.note()
        FinalFetch(connection, handler.model, handler.states, handler.large).run(outline)
        complete = True
        return outline

    try:
        yield fetch
    finally:
        with contextlib.suppress(Refusal, Unreachable, Error):
            connection.once("final/done", Message({"complete": complete}).encode())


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
            variables.peek(weight)  # or TensorFlow would copy the value, if the table has been gathered from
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
