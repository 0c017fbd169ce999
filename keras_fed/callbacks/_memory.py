"""What Keras's own callbacks carry from one round to the next, which a resumed run must give back to them."""

import pathlib
from collections.abc import Sequence
from typing import Any

import keras

from keras_fed.core import atomic

_ATTRIBUTES = {
    "EarlyStopping": ("best", "wait", "best_epoch", "best_weights", "stopped_epoch"),
    "ReduceLROnPlateau": ("best", "wait", "cooldown_counter"),
    "ModelCheckpoint": ("best",),
}


def _known(callbacks: Sequence[Any]) -> list[tuple[str, Any]]:
    return [(kind, own) for own in callbacks for kind in _ATTRIBUTES if isinstance(own, getattr(keras.callbacks, kind))]


def capture(callbacks: Sequence[Any]) -> list[Any]:
    return [
        [f"{kind}({own.monitor})", {name: getattr(own, name) for name in _ATTRIBUTES[kind] if name in vars(own)}]
        for kind, own in _known(callbacks)
    ]


def restore(callbacks: Sequence[Any], memory: Sequence[Any]) -> None:
    """After their `on_train_begin`, and only if they are the same kinds with the same monitors as before."""
    if [name for name, _ in capture(callbacks)] == [name for name, _ in memory]:
        for (kind, own), (_, stored) in zip(_known(callbacks), memory, strict=True):
            vars(own).update({name: stored[name] for name in _ATTRIBUTES[kind] if name in stored})


def stopped_early(memory: Sequence[Any]) -> bool:
    return any(stored.get("stopped_epoch") for _, stored in memory)


def continue_logs(callbacks: Sequence[Any], round_index: int) -> None:
    """A CSVLogger is to keep the rounds before this one, and to forget those that will be run again."""
    for own in callbacks:
        if isinstance(own, keras.callbacks.CSVLogger) and (path := pathlib.Path(own.filename)).is_file():
            rows = [(row, row.partition(own.sep.encode())[0]) for row in path.read_bytes().splitlines(keepends=True)]
            with atomic.file(path) as stream:
                stream.writelines(row for row, first in rows if not first.isdigit() or int(first) < round_index)
            own.append = True
