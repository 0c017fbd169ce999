"""Counts what travels over a federation's life, and what would have if every weight went whole."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from keras_fed.aggregation.totals import Totals
from keras_fed.client.trainer import ClientTrainer


@dataclasses.dataclass(frozen=True)
class Traffic:
    download_bytes: int = 0
    upload_bytes: int = 0
    dense_bytes: int = 0
    served: set[Any] = dataclasses.field(default_factory=set)  # clients that hold the frozen dense weights

    def after(self, worker: ClientTrainer, clients: Sequence[Any], totals: Totals) -> Traffic:
        frozen = worker.frozen_bytes * sum(client not in self.served for client in clients)
        whole = sum(w.bytes * (1 + w.changes) for w in worker.plan.weights if (w.changes or w.sparse) and not w.local)
        return Traffic(
            self.download_bytes + totals.download_bytes + frozen,
            self.upload_bytes + totals.upload_bytes,
            self.dense_bytes + whole * len(clients) + frozen,
            self.served,
        )

    def note_served(self, worker: ClientTrainer, clients: Sequence[Any]) -> None:
        if worker.frozen_bytes:
            self.served.update(clients)
