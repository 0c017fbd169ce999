"""Carries what the server's preprocessing layers have learnt to workers, whose own layers are not adapted."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_fed.adaptation import layers
from keras_fed.engines.http.protocol.wire import Message
from keras_fed.errors import EngineError
from keras_fed.inspection import description


@dataclasses.dataclass(frozen=True)
class AdaptedLayers:
    """Vocabularies, moments and bin boundaries. They travel as a tensor, since they may not fit into a header.

    Attributes:
        content: JSON text.
        version: Its digest. Every task names it, so that a worker fetches the content only when it changes.
    """

    content: bytes
    version: str

    @classmethod
    def of(cls, model: keras.Model, described: Mapping[str, Any] | None = None) -> AdaptedLayers:
        """Collects what the model's layers have learnt.

        Args:
            described: Once all layers are adapted, the model's description, which a worker's model must then match.
        """
        content = json.dumps({"layers": layers.learnt(model), "model": described}).encode()
        return cls(content, hashlib.sha256(content).hexdigest()[:32])

    def message(self) -> Message:
        return Message({}, {"json": np.frombuffer(self.content, np.uint8)})


def take(message: Message, model: keras.Model) -> Mapping[str, Any] | None:
    """Adapts a worker's model. Returns the description of the server's model, if the message has one."""
    content = json.loads(message.tensors["json"].tobytes())
    layers.apply(model, content["layers"])
    return content["model"]


def require_same(servers: Mapping[str, Any], model: keras.Model) -> None:
    """Raises unless the worker's model matches the server's description. The store checks only the unadapted model."""
    ours = description.of(model)
    if found := description.difference({**ours, **servers}, ours):
        raise EngineError(description.refusal_text(found))
