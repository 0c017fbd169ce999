"""Moved."""

from typing import Any

from keras_fed import backends


def standing_in(model: Any) -> Any:
    return backends.active().probes.standing_in(model)
