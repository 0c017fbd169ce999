"""Runs a function once a module has been imported, without importing it.

Its one use is to register our optimizers with Keras, and `keras_fed/__init__.py` says why that must wait. The finder
uses only the documented protocol of `sys.meta_path`, and passes on every other module.
"""

from __future__ import annotations

import dataclasses
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after(name: str, function: Callable[[], Any]) -> None:
    """Calls the function now if the module is imported, and otherwise as soon as its import has finished."""
    if name in sys.modules:
        function()
    else:
        sys.meta_path.insert(0, _Watcher(name, function))


@dataclasses.dataclass
class _Watcher:
    """A finder that lets the other finders find the module, and calls the function after their loader has run."""

    name: str
    function: Callable[[], Any]
    _asking: bool = False  # `importlib.util.find_spec` asks this finder again

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self._asking:
            return None
        self._asking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._asking = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_tell(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # one loader may serve many modules, as pytest's does
                    self.function()

            spec.loader.exec_module = execute_and_tell
        return spec
