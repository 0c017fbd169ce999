"""Groups clients that have the same batch sizes into *stacks*, which take each step together.

Nothing is padded, so BatchNorm and summed losses stay exact. This pays off for very many, very small clients on a
CPU, and for almost any on an accelerator.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from keras_fed.backends.common import bundled_tables
from keras_fed.backends.contract import CompactTable
from keras_fed.data.batches.client_batches import ClientBatches
from keras_fed.data.batches.packed_batches import PackedBatches
from keras_fed.data.columns import PackedTensor, starts_of

_MIN_CLIENTS = 64  # with fewer, a round is short anyway
_MIN_DEPTH = 6  # clients in an average step. A step of a stack costs about as much as three of one client
_MIN_DEPTH_ON_DEVICE = 4  # clients in an average stack, below which XLA on one client at a time is likely to be faster
_STACK_BYTES = 2**26  # the most that one step of a stack may compute


def is_worthwhile(group: Sequence[ClientBatches], xla_size: int | None, example_bytes: float = 1) -> bool:
    """Returns whether stacks of these clients would be deep enough to save time.

    Args:
        xla_size: The size of the batches that XLA would run for one client at a time, which is faster than a stack.
        example_bytes: The bytes that a step computes for each example.
    """
    if len(group) < _MIN_CLIENTS:
        return False
    depths = collections.Counter(client_batches.sizes for client_batches in group)
    steps = {sizes: len(sizes) - sizes.count(0) for sizes in depths}
    without_xla = sum(depth * (steps[sizes] - sizes.count(xla_size)) for sizes, depth in depths.items())
    all_steps = sum(depth * steps[sizes] for sizes, depth in depths.items())
    stacked = sum(steps[sizes] * math.ceil(depth / room(sizes, example_bytes)) for sizes, depth in depths.items())
    return without_xla >= _MIN_DEPTH * stacked and 2 * without_xla > all_steps


def is_worthwhile_on_device(group: Sequence[ClientBatches], has_xla: bool) -> bool:
    """Does `is_worthwhile` for an accelerator, which one client's step seldom fills."""
    return len(group) >= (_MIN_DEPTH_ON_DEVICE if has_xla else 1) * len({batches.sizes for batches in group})


def room(sizes: tuple[int, ...], example_bytes: float) -> int:
    """Returns how many clients with batches of these sizes fit into one stack on a CPU."""
    return max(int(_STACK_BYTES / (max(sizes) * example_bytes)), 1)


class Stacks:
    """The stacks of one call. Each is a run of neighbouring clients that have the same batch sizes.

    Args:
        depth: Takes the batch sizes and the length of a run, and returns the most clients that one of its stacks has.

    Attributes:
        clients: The first client of each stack, and the end.
        depths: The number of clients in each stack.
        sizes: For each step of each stack, the number of examples that one client has in it.
        epochs: Per stack and epoch, its first step and the end.
    """

    def __init__(self, batches: PackedBatches, depth: Callable[[tuple[int, ...], int], int]) -> None:
        runs = itertools.groupby(client_batches.sizes for client_batches in batches.group)
        counts = [(count := len(list(alike)), depth(sizes, count)) for sizes, alike in runs]
        self.depths = np.array([min(n - done, most) for n, most in counts for done in range(0, n, most)])
        self.clients, starts = starts_of(self.depths), batches.client_starts()
        firsts, steps = starts[self.clients[:-1]], np.diff(starts)[self.clients[:-1]]
        by_step = [
            np.arange(first, first + deep * n).reshape(deep, n).T
            for first, deep, n in zip(firsts.tolist(), self.depths.tolist(), steps.tolist(), strict=True)
        ]
        self._order = np.concatenate(by_step, axis=None)
        self._leaders = np.concatenate([numbers[:, 0] for numbers in by_step])  # the first client's batch, by step
        self._depth_by_step, self.sizes = np.repeat(self.depths, steps), batches.sizes[self._leaders]
        spans = np.stack([batches.epoch_starts[:-1], batches.epoch_starts[1:]], 1).reshape(len(batches.group), -1, 2)
        self.epochs = spans[self.clients[:-1]] + (starts_of(steps)[:-1] - firsts)[:, None, None]

    def parts(self, batches: PackedBatches, tables: Sequence[CompactTable]) -> list[PackedTensor]:
        """Returns the clients' data and then their ids in each table, with one batch for each step of each stack.

        The first axis of a batch is the clients. Their rows of a table lie end to end, so ids count from the first row
        of the stack.
        """
        parts = list(batches.parts)
        for table in tables:
            first_rows = table.starts[:-1] - np.repeat(table.starts[self.clients[:-1]], self.depths)
            parts += [bundled_tables.shifted(ids, first_rows, batches.client_starts()) for ids in table.local]
        return [self._stacked(part) for part in parts]

    def _stacked(self, part: PackedTensor) -> PackedTensor:
        starts = part.starts()
        counts = np.diff(starts)[self._order]
        places = np.repeat(starts[self._order] - starts_of(counts)[:-1], counts) + np.arange(len(part.values))
        return PackedTensor(
            part.values.take(places), np.column_stack([self._depth_by_step, part.shapes[self._leaders]])
        )
