"""What the server's preprocessing layers have learnt, on its way to workers whose own are not adapted."""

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
        version: Its digest, which tasks name, so that a worker fetches each content once.
    """

    content: bytes
    version: str

    @classmethod
    def of(cls, model: keras.Model, described: Mapping[str, Any] | None = None) -> AdaptedLayers:
        """With `described`, the layers are all adapted, and a worker's model must come out as that says."""
        content = json.dumps({"layers": layers.learnt(model), "model": described}).encode()
        return cls(content, hashlib.sha256(content).hexdigest()[:32])

    def message(self) -> Message:
        return Message({}, {"json": np.frombuffer(self.content, np.uint8)})


def take(message: Message, model: keras.Model) -> Mapping[str, Any] | None:
    """Adapts a worker's model, and gives the description of the server's if that has come along."""
    content = json.loads(message.tensors["json"].tobytes())
    layers.apply(model, content["layers"])
    return content["model"]


def require_same(servers: Mapping[str, Any], model: keras.Model) -> None:
    """Compares as much as the server has described. The store never sees the worker's model once it is adapted."""
    ours = description.of(model)
    if found := description.difference({**ours, **servers}, ours):
        raise EngineError(description.refusal_text(found))
