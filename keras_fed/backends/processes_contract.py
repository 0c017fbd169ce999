"""The part of the backend contract that sets up another process to run clients: a Ray actor, or a site's worker."""

from collections.abc import Container
from typing import Any, Protocol

import keras


class Processes(Protocol):
    """Configures the framework in a process that runs clients, and lets a model be copied there."""

    def environment(self, has_gpu: bool) -> dict[str, str]:
        """Returns the environment variables for a process that may share its machine's GPUs with others."""

    def limit_threads(self, count: int) -> None:
        """Limits the threads that one operation uses. It must be called before the first operation runs."""

    def reduce(self, value: Any, without_values: Container[int]) -> Any:
        """Returns how to pickle one of the framework's objects, as `__reduce__` does, or None for any other value.

        A variable whose `keras_internals.raw_value` has its `id` in `without_values` is unpickled as zeros.
        """

    def reseed(self, model: keras.Model) -> None:
        """Gives secret seeds to the framework's global generator, if it was seeded, and to those that layers hold."""
