"""Runs ops that were recorded on a whole table on the rows that one client holds."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from keras_fed import keras_internals
from keras_fed.backends.common.flow.graph import Op, Role
from keras_fed.backends.common.sparsity import Table
from keras_fed.backends.torch.tracing.aten import RESIZABLE
from keras_fed.errors import ModelError

_NO_ROW = np.int64(2**63 - 1)  # ends the ids, so that any id has a place among them


class ClientRows:
    """Says which rows of one table the present client holds.

    Attributes:
        count: Their number, with any proxy row.
    """

    def __init__(self, table: Table, device: torch.device) -> None:
        self.table, self.count, self._device = table, 0, device
        self._has_proxy = table.has_proxy_row

    def hold(self, rows: np.ndarray) -> None:
        self.count = len(rows) + self._has_proxy
        self._ids = torch.from_numpy(np.append(rows, _NO_ROW)).to(self._device)

    def positions(self, ids: torch.Tensor) -> torch.Tensor:
        """Returns where the rows with these ids lie in the compact table."""
        ids = ids.long().contiguous()
        found = torch.searchsorted(self._ids, ids)
        if not torch.equal(self._ids.take(found), ids):
            raise self.refusal("reads rows that it did not read when the same batch was searched for ids")
        return found

    def run(self, op: Op, axis: int, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        """Runs an op whose outputs have the table's rows along this axis."""
        if op.params is RESIZABLE:
            shape = op.outputs[0].shape
            return op.run(*inputs, shape=(*shape[:axis], self.count, *shape[axis + 1 :]))
        results = op.run(*inputs)
        if self._has_proxy and op.role not in (Role.COPY, Role.MOVE, Role.SCATTER):
            # The proof takes zero times anything for zero, but a function of the proxy row need not be finite.
            for result in results:
                result.select(axis, -1).nan_to_num_(0, 0, 0)
        return results

    def refusal(self, deed: str) -> ModelError:
        return ModelError(
            f"Clients get only the rows that they read of {keras_internals.path(self.table.weights[0])!r}, but on one "
            f"batch the step {deed}. Its Python code must have taken another branch. Do the same with the table in "
            'every step, as with keras.ops.where in place of an `if`, or send it whole with aggregation="dense".'
        )
