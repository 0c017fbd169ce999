"""Sparsification with error feedback."""

import dataclasses
import math
from typing import Any

import numpy as np

from keras_fed.core.rows import Rows, as_matrix
from keras_fed.core.update import Change, Key, Update, values_of, with_values
from keras_fed.plumbing import checks
from keras_fed.updates.transform import Message, Transform, TransformContext


@dataclasses.dataclass(frozen=True)
class TopK(Transform):
    """Sends only the values of largest magnitude. The client keeps the rest, and adds it to its next update.

    This is top-k with error feedback (Stich et al., 2018), over all trained weights together.

    Args:
        fraction: How many values to send, as a share of those in the update. Of an embedding table, an update has the
            rows that the client read.
    """

    fraction: float

    def __post_init__(self) -> None:
        checks.number("fraction", self.fraction, 0, 1, ends="(]")

    def encode(
        self, update: Update, state: dict[Key, Any], context: TransformContext
    ) -> tuple[Message, dict[Key, Any]]:
        changes = context.trained(update)
        owed = {i: _plus(change, state.get(i), context.weights[i].shape) for i, change in changes.items()}
        count = math.ceil(round(self.fraction * sum(values_of(change).size for change in changes.values()), 6))
        if not count:
            return update, state
        message, rest = dict(update), dict(state)
        for (i, change), chosen in zip(owed.items(), _largest(list(map(values_of, owed.values())), count), strict=True):
            message[i] = with_values(change, np.where(chosen, values_of(change), 0).astype(values_of(change).dtype))
            rest[i] = with_values(change, values_of(change) - values_of(message[i]))
            if isinstance(read := changes[i], Rows):  # the rows that it read stay, since rules can go by readers
                message[i], rest[i] = _without_zeros(message[i], read.rows), _without_zeros(rest[i], read.rows[:0])
        return message, rest


def _plus(change: Any, kept: Any, shape: tuple[int, ...]) -> Change:
    """Between two calls of `fit`, a table can go from travelling by rows to travelling whole, or back."""
    if kept is None:
        return change
    if isinstance(change, Rows):
        return change + (kept if isinstance(kept, Rows) else Rows(np.arange(len(kept)), kept))
    return change + (kept.to_dense(shape[0]) if isinstance(kept, Rows) else kept)


def _largest(arrays: list[np.ndarray], count: int) -> list[np.ndarray]:
    """For each array, which of its values are among the `count` largest of all. Of equal ones, the first are."""
    sizes = np.concatenate([np.abs(array).ravel() for array in arrays])
    least = np.partition(sizes, -count)[-count]
    chosen = sizes > least
    chosen[np.flatnonzero(sizes == least)[: count - np.count_nonzero(chosen)]] = True
    parts = np.split(chosen, np.cumsum([array.size for array in arrays])[:-1])
    return [part.reshape(array.shape) for part, array in zip(parts, arrays, strict=True)]


def _without_zeros(change: Any, but: np.ndarray) -> Rows:
    keep = as_matrix(change.values).any(axis=1) | np.isin(change.rows, but)
    return Rows(change.rows[keep], change.values[keep])
