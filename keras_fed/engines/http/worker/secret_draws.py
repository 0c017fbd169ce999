"""Makes the generators that a site's own code may draw from its secret. A script that the server shares seeds them."""

import contextlib
import random
import threading
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_fed import backends

_LOCK = threading.Lock()
_SCRIPTS_STATES: list[Any] = []  # of Python and NumPy, for each task that runs here. The first is the script's


class SecretDraws:
    """Covers what does not follow a task's seed, as in an eager step, a `collate` function or a transform."""

    def __init__(self, model: keras.Model) -> None:
        self._model, self._is_first = model, True

    @contextlib.contextmanager
    def during_task(self) -> Iterator[None]:
        """Python's and NumPy's generators get their state back, since other threads of the script may count on it."""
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
