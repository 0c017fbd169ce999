"""What Keras's stock callbacks carry from one round to the next, which a resumed run must give back to them."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_fed import _backend

_ATTRIBUTES = {
    "EarlyStopping": ("best", "wait", "best_epoch", "best_weights", "stopped_epoch"),
    "ReduceLROnPlateau": ("best", "wait", "cooldown_counter"),
    "ModelCheckpoint": ("best", *_backend.SAVE_COUNTERS),
}


def _known(callbacks: Sequence[Any]) -> list[tuple[str, Any]]:
    return [
        (kind, callback)
        for callback in callbacks
        for kind in _ATTRIBUTES
        if isinstance(callback, getattr(keras.callbacks, kind))
    ]


def capture(callbacks: Sequence[Any]) -> list[Any]:
    return [
        [
            f"{kind}({callback.monitor})",
            {name: getattr(callback, name) for name in _ATTRIBUTES[kind] if name in vars(callback)},
        ]
        for kind, callback in _known(callbacks)
    ]


def restore(callbacks: Sequence[Any], memory: Sequence[Any]) -> None:
    """After their `on_train_begin`, and only if they are the same kinds with the same monitors as before."""
    if [name for name, _ in capture(callbacks)] == [name for name, _ in memory]:
        for (kind, callback), (_, stored) in zip(_known(callbacks), memory, strict=True):
            vars(callback).update({name: stored[name] for name in _ATTRIBUTES[kind] if name in stored})


def stopped_early(memory: Sequence[Any]) -> bool:
    return any(stored.get("stopped_epoch") for _, stored in memory)
