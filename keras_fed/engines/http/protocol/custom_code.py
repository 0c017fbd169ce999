"""The user's own algorithm and update transforms, which a worker must have by name, since code is never sent."""

import functools
from collections.abc import Collection
from typing import Any

from keras_fed.backends.config import Config
from keras_fed.core import settings
from keras_fed.errors import ArgumentError


def names(config: Config) -> list[str]:
    """Returns the names that a worker's `custom_objects` needs. Raises for code that a name cannot stand for."""
    by_name: dict[str, Any] = {}
    for item in config.algorithm, *config.update_transforms:
        name = settings.name_of(item)
        from_class = not hasattr(item, "__name__") and settings.LEFT_OUT not in settings.describe(item)
        code = type(item) if from_class else item  # what the worker is given under that name
        nameless = name == settings.CUSTOM + "<lambda>" or isinstance(item, functools.partial)
        if nameless or by_name.setdefault(name, code) is not code:
            raise ArgumentError(
                f"Code is never sent to workers, so they must know each transform by its name, and {_plain(name)!r} "
                "is not a name of its own. Define it with `def`, and pass it to run_worker in `custom_objects`."
            )
    return [_plain(name) for name in by_name if name.startswith(settings.CUSTOM)]


def lacking(needed: Collection[str], given: Collection[str]) -> str | None:
    """Says what a worker lacks, with the fix."""
    for name in (name for name in needed if name not in given):
        return (
            f"This run uses {name}, which the worker does not have. Code is never sent, so pass "
            f"custom_objects={{{name!r}: {name}}} to run_worker."
        )
    return None


def _plain(name: str) -> str:
    return name.removeprefix(settings.CUSTOM)
