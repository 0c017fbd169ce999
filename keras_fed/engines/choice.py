"""Turns the `engine` argument of `from_keras` into an engine."""

from collections.abc import Callable
from typing import Any

from keras_fed import keras_internals
from keras_fed.engines.contract import Engine
from keras_fed.engines.local import Local
from keras_fed.engines.ray.engine import Ray
from keras_fed.errors import ArgumentError, suggestion


def _tff() -> Engine:
    keras_internals.require_tensorflow_backend('engine="tff"', 'The engines "local" and "ray" run on any backend.')
    from keras_fed.engines.tff.engine import TFF  # it needs TensorFlow, which the other engines do not

    return TFF()


_BY_NAME: dict[str, Callable[[], Engine]] = {"local": Local, "ray": Ray, "tff": _tff}


def resolve(engine: Any) -> Engine:
    if isinstance(engine, Engine):
        return engine
    if not isinstance(engine, str) or engine not in _BY_NAME:
        raise ArgumentError(
            f"`engine` must be one of {list(_BY_NAME)}, or an object from kf.engines. Received: {engine!r}."
            f"{suggestion(engine, _BY_NAME)}"
        )
    return _BY_NAME[engine]()
