"""What clients send back."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

import numpy as np

from keras_fed.client.own import Own, is_finite
from keras_fed.data.columns import starts_of


@dataclasses.dataclass(frozen=True)
class RowChanges:
    """The changes of several clients to one table."""

    rows: np.ndarray
    values: np.ndarray  # less the client's `shrink` of the row
    starts: np.ndarray  # where each client's rows start, and the end
    real: np.ndarray | None = None  # False for a row that only padding read
    shrink: np.ndarray | None = None  # per client: the fraction of itself by which every row, read or not, changed

    def per_row(self, per_client: np.ndarray) -> np.ndarray:
        return np.repeat(per_client, np.diff(self.starts))

    def select(self, keep: np.ndarray) -> RowChanges:
        rows = self.per_row(keep)
        return RowChanges(
            self.rows[rows],
            self.values[rows],
            starts_of(np.diff(self.starts)[keep]),
            None if self.real is None else self.real[rows],
            None if self.shrink is None else self.shrink[keep],
        )


@dataclasses.dataclass(frozen=True)
class Updates:
    """The results of several clients. Every array has one entry per client, and weights go by their position."""

    clients: list[Any]
    examples: np.ndarray
    dense: dict[int, np.ndarray]
    tables: dict[int, RowChanges]
    metrics: np.ndarray
    download_bytes: np.ndarray
    upload_bytes: np.ndarray
    sent_whole: dict[int, np.ndarray]  # by sparse weight: whether that was cheaper than its ids and rows
    own: list[Own]  # the clients' local weights as they are now, which stay with them

    def finite(self) -> np.ndarray:
        good = np.ones(len(self.clients), bool)
        if any(self.own):
            good &= [is_finite(own) for own in self.own]
        for values in self.dense.values():
            good &= np.isfinite(values.reshape(len(good), -1)).all(axis=1)
        for table in self.tables.values():
            if not np.isfinite(table.values).all():
                bad = ~np.isfinite(table.values.reshape(len(table.rows), -1)).all(axis=1)
                good[table.per_row(np.arange(len(good)))[bad]] = False
            if table.shrink is not None:
                good &= np.isfinite(table.shrink)
        return good

    def select(self, keep: np.ndarray) -> Updates:
        return Updates(
            [client for client, kept in zip(self.clients, keep, strict=True) if kept],
            self.examples[keep],
            {i: values[keep] for i, values in self.dense.items()},
            {i: table.select(keep) for i, table in self.tables.items()},
            self.metrics[keep],
            self.download_bytes[keep],
            self.upload_bytes[keep],
            {i: whole[keep] for i, whole in self.sent_whole.items()},
            list(itertools.compress(self.own, keep)),
        )
