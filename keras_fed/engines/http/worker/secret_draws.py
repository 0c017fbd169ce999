"""Reseeds the global random generators in secret during a site's tasks.

A script that the site shares with the server may have seeded them, which would let the server replay their numbers.
"""

import contextlib
import random
import threading
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_fed import backends

_LOCK = threading.Lock()
_SCRIPTS_STATES: list[Any] = []  # of Python's and NumPy's generators before each running task, oldest first


class SecretDraws:
    """Hides the random numbers that ignore a task's seed, as in an eager step, `collate` or a transform."""

    def __init__(self, model: keras.Model) -> None:
        self._model, self._is_first = model, True

    @contextlib.contextmanager
    def during_task(self) -> Iterator[None]:
        """Reseeds the generators. Python's and NumPy's are restored afterwards, for the script's other threads."""
        with _LOCK:
            _SCRIPTS_STATES.append((random.getstate(), np.random.get_state()))
            if self._is_first:
                self._is_first = False
                backends.active().processes.reseed(self._model)
            random.seed()
            np.random.seed()
        try:
            yield
        finally:
            with _LOCK:
                of_python, of_numpy = _SCRIPTS_STATES.pop()
                if not _SCRIPTS_STATES:
                    random.setstate(of_python)
                    np.random.set_state(of_numpy)
