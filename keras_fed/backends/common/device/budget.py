"""Decides how many clients share a step on an accelerator."""

import threading

from keras_fed import backends

_SHARE = 0.5  # of a device's memory. The rest is for the model, cached examples and the kernels' scratch space
_MAX_DEPTH = 1024


class StackBudget:
    """Gives the depth of stacks from the size of a device's memory, and lowers it whenever that has run out.

    Attributes:
        limit: The most clients that a stack may have, however small they are.
        deepest: The most clients that a stack has had under this limit.
    """

    def __init__(self) -> None:
        accelerators = backends.active().accelerators
        assert accelerators is not None
        self._bytes, self._lock = _SHARE * accelerators.memory(), threading.Lock()
        self.limit, self.deepest = _MAX_DEPTH, 0

    def depth(self, client_bytes: float, clients: int) -> int:
        """Returns how many of these clients go into one stack. If they need several, those are about equally deep.

        Args:
            client_bytes: What a step takes for one client: its weights, gradients, slots and activations.
        """
        with self._lock:
            room = max(min(int(self._bytes // max(client_bytes, 1)), self.limit), 1)
            depth = -(-clients // -(-clients // room))
            self.deepest = max(self.deepest, depth)
            return depth

    def lower(self, limit: int) -> bool:
        """Halves the depth after memory has run out under this `limit`. Returns False if it cannot be lower."""
        with self._lock:
            if self.limit == limit and self.deepest > 1:  # else another device may have lowered it already
                self.limit, self.deepest = self.deepest // 2, 0
            return self.limit < limit

    def describe(self) -> str:
        lowered = f", and at most {self.limit} since memory ran out" if self.limit < _MAX_DEPTH else ""
        return f"The deepest stack had {self.deepest} client{'s' * (self.deepest != 1)}{lowered}."
