"""Saves a run as it goes, and resumes it when its script is run again."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterator, Sequence
from time import monotonic
from typing import Any

import keras

from keras_fed import _arguments
from keras_fed.callbacks.callback import Callback
from keras_fed.errors import ArgumentError, CheckpointError
from keras_fed.saving import runs, series
from keras_fed.server.server import Server

# What Keras's own callbacks remember from one epoch to the next.
_MEMORY = {
    "EarlyStopping": ("best", "wait", "best_epoch", "best_weights", "stopped_epoch"),
    "ReduceLROnPlateau": ("best", "wait", "cooldown_counter"),
    "ModelCheckpoint": ("best",),
}
# A script can call `fit` several times, and each call is known by the round at which it began. Where a federation is
# ahead of its script, this has the round at which the script's next call began, and the round that it is at.
_AHEAD: weakref.WeakKeyDictionary[Server, tuple[int, int]] = weakref.WeakKeyDictionary()


class Checkpoint(Callback):
    """Saves the whole run into a folder, and resumes from the newest whole checkpoint that it finds there.

    A `fit` that is resumed stops where it would have: `rounds` after the round at which it first began.

    Args:
        directory: The folder, which no other run may use.
        every_rounds: Save after every so many rounds. With neither this nor `every_seconds`, after each.
        every_seconds: Save after the first round that ends so long after the last save.
        keep: How many of the newest checkpoints stay. The end of a `fit` is always saved.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        every_rounds: int | None = None,
        every_seconds: float | None = None,
        keep: int = 3,
    ) -> None:
        super().__init__()
        self.directory = _arguments.path("directory", directory)
        if every_rounds is not None or every_seconds is None:
            every_rounds = _arguments.whole_number("every_rounds", 1 if every_rounds is None else every_rounds)
        if every_seconds is not None:
            _arguments.number("every_seconds", every_seconds, 0, ends="[)")
        self.every_rounds, self.every_seconds = every_rounds, every_seconds
        self.keep = _arguments.whole_number("keep", keep)

    @contextlib.contextmanager
    def _resuming(self, server: Server, rounds: int, callbacks: Sequence[Any], verbose: int) -> Iterator[int]:
        """Around a call of `fit`. Gives the number of rounds that are left of it."""
        if self.directory.exists() and not self.directory.is_dir():
            raise ArgumentError(f"{str(self.directory)!r} is a file. Give Checkpoint a folder to save into.")
        self._server, following = server, None
        self._watched = [
            (name, c) for c in callbacks for name in _MEMORY if isinstance(c, getattr(keras.callbacks, name))
        ]
        start, at = _AHEAD.get(server, (0, -1))
        start = start if at == server.round else server.round
        self._starts, self._memory = [start], []
        path, state = series.newest(self.directory) or (self.directory, None)
        if state is not None:
            fit = state["fit"] or {"starts": [0], "callbacks": []}
            starts = fit["starts"]
            if start not in starts and start < state["round"]:
                raise CheckpointError(
                    f"The checkpoint {str(path)!r} is of another run: no fit of that began at round {start}, as this "
                    "one does. Run the script as before, or give Checkpoint another directory."
                )
            self._starts = starts if start in starts else [*starts, start]
            if start in starts[:-1]:  # this call ended long ago
                rounds, following = 0, starts[starts.index(start) + 1]
            if server.round < state["round"] + (start == starts[-1]):
                runs.resume(server, state, path)
                if verbose:
                    print(f"Resumed from {path}, after {server.round} rounds", flush=True)
            if start == starts[-1]:
                self._memory = fit["callbacks"]
                rounds *= not any(own.get("stopped_epoch") for _, own in self._memory)
        self._saved_round = server.round
        try:
            yield max(0, start + rounds - server.round)
        except BaseException:  # the same call, made again in this process, is to stop at the same round
            _AHEAD[server] = start, server.round
            raise
        _AHEAD[server] = server.round if following is None else following, server.round

    def on_train_begin(self, logs: Any = None) -> None:
        self._saved_at, self._first = monotonic(), self._server.round
        if [name for name, _ in self._memory] == [self._name(*own) for own in self._watched]:
            for (_, callback), (_, memory) in zip(self._watched, self._memory, strict=True):
                vars(callback).update(memory)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        by_count = self.every_rounds is not None and self._server.round % self.every_rounds == 0
        if by_count or (self.every_seconds is not None and monotonic() - self._saved_at >= self.every_seconds):
            self._save()

    def on_train_end(self, logs: Any = None) -> None:
        server = self._server
        rewound = any(getattr(callback, "restore_best_weights", False) for _, callback in self._watched)
        if server.round != self._saved_round or (rewound and server.round != self._first):
            self._save()

    def _save(self) -> None:
        memory = [
            [
                self._name(name, callback),
                {key: getattr(callback, key) for key in _MEMORY[name] if key in vars(callback)},
            ]
            for name, callback in self._watched
        ]
        at = self._server.round
        runs.save(self._server, series.path(self.directory, at), {"starts": self._starts, "callbacks": memory})
        series.prune(self.directory, at, self.keep)
        self._saved_round, self._saved_at = at, monotonic()

    @staticmethod
    def _name(kind: str, callback: Any) -> str:
        return f"{kind}({callback.monitor})"
