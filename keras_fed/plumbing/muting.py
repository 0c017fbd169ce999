"""Hides warnings that mean nothing to the user, on one thread alone.

`warnings.catch_warnings` cannot do this. It swaps the filters of the whole process, so it hides other threads' warnings
too, and two threads that overlap in it can leave all warnings off for good.
"""

import contextlib
import threading
import warnings
from collections.abc import Iterator


class _OnThread(type):
    """A category to which every warning belongs that is raised on its `thread`."""

    thread: int | None

    def __subclasscheck__(cls, category: type) -> bool:
        return cls.thread == threading.get_ident()


@contextlib.contextmanager
def muted(message: str = "") -> Iterator[None]:
    """Ignores this thread's warnings whose text starts with a match of `message`, which is a regular expression."""

    class Muted(Warning, metaclass=_OnThread):
        thread: int | None = threading.get_ident()

    warnings.filterwarnings("ignore", message, Muted)
    try:
        yield
    finally:
        Muted.thread = None  # for copies of the filter, which others' `catch_warnings` may have made
        for entry in [entry for entry in list(warnings.filters) if entry[2] is Muted]:
            with contextlib.suppress(ValueError):
                warnings.filters.remove(entry)  # type: ignore[attr-defined]
