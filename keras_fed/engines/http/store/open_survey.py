"""The store's side of one pass of `fed.adapt`, from posting it until the workers have answered."""

from __future__ import annotations

from typing import Any

from keras_fed.adaptation.request import Statistics
from keras_fed.engines.http.protocol import results, wire
from keras_fed.engines.http.protocol.adapted_layers import AdaptedLayers
from keras_fed.engines.http.protocol.wire import Limits, Message, malformed
from keras_fed.engines.http.store.posted_task import PostedTask
from keras_fed.errors import DataError


class OpenSurvey(PostedTask):
    """Checks each worker's statistics. A result is their arrays, which are then safe to merge into `total`."""

    def __init__(self, message: Message, adapted: AdaptedLayers, total: Statistics, limits: Limits) -> None:
        super().__init__(message, adapted, total.max_bytes() + wire.FIELD_BYTES)
        self._total, self._limits = total, limits

    def _read(self, client: str, message: Message) -> Any:
        if not results.examples(message, self._limits):
            return None
        try:
            self._total.check(message.tensors)
        except DataError as error:
            raise malformed(str(error).rstrip(".")) from None
        return message.tensors
