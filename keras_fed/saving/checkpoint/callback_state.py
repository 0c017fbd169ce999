"""Saves and restores what Keras's built-in callbacks remember from one round to the next."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_fed import keras_internals

_ATTRIBUTES = {
    "EarlyStopping": ("best", "wait", "best_epoch", "best_weights", "best_local", "stopped_epoch"),
    "ReduceLROnPlateau": ("best", "wait", "cooldown_counter"),
    "ModelCheckpoint": ("best", *keras_internals.SAVE_COUNTERS),
}


def _known(callbacks: Sequence[Any]) -> list[tuple[str, Any]]:
    """Returns the callbacks that have state to store, each with the name of its Keras class."""
    return [
        (kind, callback)
        for callback in callbacks
        for kind in _ATTRIBUTES
        if isinstance(callback, getattr(keras.callbacks, kind))
    ]


def capture(callbacks: Sequence[Any]) -> list[Any]:
    """Returns each callback's state, under a name such as "EarlyStopping(val_loss)"."""
    return [
        [
            f"{kind}({callback.monitor})",
            {name: getattr(callback, name) for name in _ATTRIBUTES[kind] if name in vars(callback)},
        ]
        for kind, callback in _known(callbacks)
    ]


def restore(callbacks: Sequence[Any], memory: Sequence[Any]) -> None:
    """Gives each callback the stored state of one with the same class and monitor.

    Call it after the callbacks' `on_train_begin`, which resets them.
    """
    left = list(memory)
    for kind, callback in _known(callbacks):
        names = [name for name, _ in left]
        if (name := f"{kind}({callback.monitor})") in names:
            _, stored = left.pop(names.index(name))
            vars(callback).update({key: stored[key] for key in _ATTRIBUTES[kind] if key in stored})


def going_on(memory: Sequence[Any]) -> list[Any]:
    """Returns the stored state with any early stop cleared, for a run that is to train further."""
    return [
        [name, {**kept, "stopped_epoch": 0, "wait": 0} if kept.get("stopped_epoch") else kept] for name, kept in memory
    ]


def stopped_early(memory: Sequence[Any]) -> bool:
    return any(stored.get("stopped_epoch") for _, stored in memory)
