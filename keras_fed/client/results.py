"""What several clients have done in one call."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_fed.backends.common.device.sums import DeviceSums
from keras_fed.client.packing import Packed
from keras_fed.client.state import ClientState
from keras_fed.core.update import Key, UpdateBatch


class Failure(NamedTuple):
    """A client that does not count, and why."""

    client: Any
    error: BaseException


@dataclasses.dataclass(frozen=True)
class ClientResults:
    """The results of the clients of one call. Every array and list has one entry per client.

    Attributes:
        metrics: Vectors of `MetricState`.
        payloads: The algorithm's `"up"` payloads.
        states: What stays with the clients now. It is empty if nothing does.
        messages: With update transforms, the updates as they travel. `updates` are then decoded from these.
        sums: The dense changes that the loop has added up, and that `updates` therefore lacks.
    """

    updates: UpdateBatch
    metrics: np.ndarray
    payloads: Mapping[Key, np.ndarray]
    download_bytes: np.ndarray
    upload_bytes: np.ndarray
    states: Sequence[ClientState] = ()
    messages: Sequence[Packed] = ()
    sums: DeviceSums | None = None

    @property
    def clients(self) -> Sequence[Any]:
        return self.updates.clients

    def select(self, keep: np.ndarray) -> ClientResults:
        return ClientResults(
            self.updates.select(keep),
            self.metrics[keep],
            {key: values[keep] for key, values in self.payloads.items()},
            self.download_bytes[keep],
            self.upload_bytes[keep],
            list(itertools.compress(self.states, keep)),
            list(itertools.compress(self.messages, keep)),
        )
