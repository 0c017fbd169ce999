"""The rows that each client reads, for the union of a group under secure aggregation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_fed.client.trainer import ClientTrainer
from keras_fed.data.batches.client_batches import ClientBatches


class RowsRead(NamedTuple):
    """The rows of one table that a client's steps need, and those among them that its real examples read."""

    rows: np.ndarray
    real: np.ndarray


ByTable = dict[int, RowsRead]  # a table goes by the position of its first weight


def of_each(trainer: ClientTrainer, group: Sequence[ClientBatches], replica: int = 0) -> dict[Any, ByTable]:
    """Returns, by client, the rows that it reads of each table whose ids are known."""
    found: dict[Any, ByTable] = {batches.client: {} for batches in group}
    for table, reads in trainer.reads(group, replica).items():
        for tables, start, end in zip(found.values(), reads.starts, reads.starts[1:], strict=False):
            rows = reads.rows[start:end]
            real = rows if reads.real is None else rows[reads.real[start:end]]
            tables[trainer.plan.positions(table)[0]] = RowsRead(rows, real)
    return found
