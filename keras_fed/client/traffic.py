"""Counts the bytes that a client's round takes, without update transforms."""

from collections.abc import Mapping

import numpy as np

from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.common.sparsity import Table


def down_and_up(plan: ModelPlan, rows_read: Mapping[Table, np.ndarray], count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the bytes that each of `count` clients receives and sends, given how many rows it reads of each table."""
    dense = sum(weight.bytes for weight in plan.weights if weight.returns and not weight.sparse)
    down, up = np.full(count, dense + plan.payload_bytes("down")), np.full(count, dense + plan.payload_bytes("up"))
    for table, rows in rows_read.items():
        weights = [plan.weights[i] for i in plan.positions(table) if not plan.weights[i].local]
        id_bytes = (4 if table.rows < 2**31 else 8) * bool(weights)
        down += rows * (sum(weight.bytes for weight in weights) // table.rows)
        up += rows * (sum(weight.bytes for weight in weights if weight.changes) // table.rows + id_bytes)
    return down, up
