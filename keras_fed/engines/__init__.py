"""Where clients run, for `from_keras(engine=)`.

Each engine is imported when it is first used, so that importing one module of this package does not import all.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from keras_fed.engines.http.store.engine import TaskStore
    from keras_fed.engines.ray.engine import Ray

__all__ = ["Ray", "TaskStore"]
_HOMES = {"Ray": "ray.engine", "TaskStore": "http.store.engine"}

if not TYPE_CHECKING:  # a type checker would take any misspelt name for one of these

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
