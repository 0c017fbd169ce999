"""The parts of `variables_contract.Devices` for a backend on which each variable has only one copy."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np

from keras_fed.errors import ModelError


def of(model: keras.Model) -> tuple[str, ...]:
    if (distribution := keras.distribution.distribution()) is not None:
        raise ModelError(
            f"Keras's distribution is set to {type(distribution).__name__}, which splits each step over devices. "
            "Clients train independently, so call keras.distribution.set_distribution(None) before building the model."
        )
    return ()


def scope(model: keras.Model) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()


apart = scope


def first_copies() -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()


def is_distributed(optimizer: Any) -> bool:
    return False


def mirror(variables: Iterable[Any], rows: Mapping[int, np.ndarray] | None = None) -> None:
    """Does nothing, since there are no other copies."""
