"""Keeps Ctrl-C out of changes that must not be left half made."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def deferred(insistent: bool = False) -> Iterator[None]:
    """Holds back a Ctrl-C until the block ends. With `insistent`, a second one takes effect at once."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    caught: list[tuple[Any, ...]] = []

    def hold(*arguments: Any) -> None:
        if insistent and caught:
            caught.clear()
            handler(*arguments)
        else:
            caught.append(arguments)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])
