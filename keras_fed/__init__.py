"""Federated learning for any Keras model, sparse by default.

Only what `__all__` lists, here and in the modules that it names, is public. Each name is imported when it is first
used, so that the `keras-fed` command starts without Keras.
"""

import importlib
from typing import TYPE_CHECKING, Any

from keras_fed.core.version import __version__ as __version__
from keras_fed.plumbing import import_hook

if TYPE_CHECKING:
    from keras_fed import (
        aggregation,
        algorithms,
        callbacks,
        engines,
        errors,
        optimizers,
        partition,
        plot,
        privacy,
        samplers,
        sparse,
        tff,
        updates,
    )
    from keras_fed.adaptation.single_layer import adapt
    from keras_fed.data.clients import Clients
    from keras_fed.engines.http.worker.run import run_worker
    from keras_fed.errors import Error
    from keras_fed.model import FederatedModel
    from keras_fed.studies import cross_evaluate, describe

__all__ = [
    "Clients",
    "Error",
    "FederatedModel",
    "adapt",
    "aggregation",
    "algorithms",
    "callbacks",
    "cross_evaluate",
    "describe",
    "engines",
    "errors",
    "optimizers",
    "partition",
    "plot",
    "privacy",
    "run_worker",
    "samplers",
    "sparse",
    "tff",
    "updates",
]
_HOMES = {
    "Clients": "data.clients",
    "Error": "errors",
    "FederatedModel": "model",
    "adapt": "adaptation.single_layer",
    "cross_evaluate": "studies",
    "describe": "studies",
    "run_worker": "engines.http.worker.run",
}

if not TYPE_CHECKING:  # a type checker would take any misspelt name for one of these

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
        globals()[name] = getattr(module, name) if name in _HOMES else module
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# After `import keras_fed`, Keras must be able to load a model that was compiled with one of our optimizers. Keras knows
# only the classes that have been registered, and has no plug-in mechanism. Registering them here would import Keras and
# its backend, which takes seconds and which the `keras-fed` command does not need. So it waits until Keras is imported.
import_hook.after("keras", lambda: importlib.import_module("keras_fed.optimizers"))
