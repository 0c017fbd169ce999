"""Finds TensorFlow without importing it."""

import sys
from typing import Any


def loaded_tensorflow() -> Any:
    """Returns the module if something has imported it, else None. No value can be one of its objects until then."""
    return sys.modules.get("tensorflow")
