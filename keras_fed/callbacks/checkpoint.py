"""Saves a run as it goes, and resumes it when its script is run again."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pathlib
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from time import monotonic
from typing import Any

from keras_fed.callbacks import _csv_log, _memory
from keras_fed.callbacks.callback import Callback
from keras_fed.core import checks
from keras_fed.errors import ArgumentError, CheckpointError, CheckpointWarning, MissingFileError
from keras_fed.saving import archive, attributes, models, runs, series, setups
from keras_fed.server.server import Server


@dataclasses.dataclass(frozen=True)
class _Place:
    """Where the next call of `fit` stands in its script, if that is not the round that the federation is at.

    A script can call `fit` several times, and each call is known by the round at which it began.
    """

    start: int
    valid_for: tuple[Any, ...]  # the folder and the federation's round, and for an interrupted call its `rounds`
    memory: tuple[Any, Any] | None = None  # of callbacks and of learning rates, after the last complete round


_PLACES: weakref.WeakKeyDictionary[Server, _Place] = weakref.WeakKeyDictionary()


class Checkpoint(Callback):
    """Saves the whole run into a folder, and resumes from the newest whole checkpoint that it finds there.

    A `fit` that is resumed stops where it would have: `rounds` after the round at which it first began.

    Args:
        directory: The folder, which no other run may use.
        every_rounds: Save after every so many rounds. With neither this nor `every_seconds`, after each.
        every_seconds: Save after the first round that ends so long after the last save.
        keep: How many of the newest checkpoints stay. The end of a `fit` is always saved, and where a script calls
            `fit` several times, so many of those ends stay as well.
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
        self.directory = checks.path("directory", directory)
        if every_rounds is not None or every_seconds is None:
            every_rounds = checks.whole_number("every_rounds", 1 if every_rounds is None else every_rounds)
        if every_seconds is not None:
            checks.number("every_seconds", every_seconds, 0, ends="[)")
        self.every_rounds, self.every_seconds = every_rounds, every_seconds
        self.keep = checks.whole_number("keep", keep)

    @contextlib.contextmanager
    def _resuming(
        self, server: Server, rounds: int, settings: Mapping[str, Any], callbacks: Sequence[Any], verbose: int
    ) -> Iterator[int]:
        """Around a call of `fit`. Gives the number of rounds that are left of it."""
        if self.directory.exists() and not self.directory.is_dir():
            raise ArgumentError(f"{str(self.directory)!r} is a file. Give Checkpoint a folder to save into.")
        self._server, self._callbacks, self._verbose = server, callbacks, verbose
        folder, place = self.directory.resolve(), _PLACES.get(server)
        if place is None or place.valid_for not in ((folder, server.round), (folder, server.round, rounds)):
            place = _Place(server.round, ())
        self._fit: dict[str, Any] = {"earlier": [], "start": place.start, "rounds": rounds, "settings": settings}
        self._memory: Any = []
        self._unstorable: set[tuple[str, str]] = set()
        ended = self._catch_up(*found) if (found := series.newest(self.directory)) else None
        if place.memory is not None:
            self._memory = place.memory[0]
            models.set_rates(server.model, place.memory[1])
        logs: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if server.round > place.start:
            logs = _csv_log.continued(callbacks, max(server.round, found[1]["round"] if found else 0))
        self._saved_round, self._rates = server.round, models.tuning(server.model)
        over = ended is not None or _memory.stopped_early(self._memory)
        try:
            with logs:
                yield 0 if over else max(0, place.start + rounds - server.round)
        except BaseException:  # the same call, made again in this process, is to stop at the same round
            _PLACES[server] = _Place(place.start, (folder, server.round, rounds), (self._memory, self._rates))
            raise
        _PLACES[server] = _Place(server.round if ended is None else ended, (folder, server.round))

    def _catch_up(self, path: pathlib.Path, state: Mapping[str, Any]) -> int | None:
        """Goes as far as this call had come. If a later one has begun since, gives the round at which it ended."""
        start, stored = self._fit["start"], state["fit"] or {**self._fit, "start": 0, "callbacks": []}
        if start == stored["start"]:
            if self._server.round <= state["round"]:
                self._restore(path, state)
            self._fit["earlier"], self._memory = stored["earlier"], stored["callbacks"]
            if changed := {
                name: was for name, was in stored["settings"].items() if self._fit["settings"].get(name) != was
            }:
                _warn(
                    f"The run in {str(path)!r} goes on with other settings: it had {changed}. For a new run, use "
                    "another folder."
                )
            return None
        if start >= state["round"]:
            self._fit["earlier"] = [*stored["earlier"], [stored["start"], stored["rounds"], state["round"]]]
            return None
        end = next((end for *call, end in stored["earlier"] if call == [start, self._fit["rounds"]]), None)
        if end is None:
            raise CheckpointError(
                f"The checkpoint {str(path)!r} is of another run: it had no fit of {self._fit['rounds']} rounds from "
                f"round {start}, as this one is. Run the script as before, or give Checkpoint another directory."
            )
        end_path = series.path(self.directory, end)
        try:
            end_state = archive.read(end_path)
        except MissingFileError:
            problem = f"The fit that ended at round {end} has no checkpoint any more. A higher `keep` would keep it."
        except (archive.Damaged, archive.Foreign) as error:
            problem = f"The fit that ended at round {end} has no whole checkpoint. {error}"
        else:
            self._restore(end_path, end_state)
            return end
        if self._server.round < state["round"]:
            _warn(f"{problem} What the script does before its next fit sees the weights of round {state['round']}.")
            self._restore(path, state)
        return end

    def _restore(self, path: pathlib.Path, state: Mapping[str, Any]) -> None:
        runs.resume(self._server, state, path)
        if self._verbose:
            print(f"Resumed from {path}, after {self._server.round} rounds", flush=True)

    def on_train_begin(self, logs: Any = None) -> None:
        self._saved_at, self._first = monotonic(), self._server.round
        _memory.restore(self._callbacks, self._memory)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._memory, self._rates = _memory.capture(self._callbacks), models.tuning(self._server.model)
        by_count = self.every_rounds is not None and self._server.round % self.every_rounds == 0
        if by_count or (self.every_seconds is not None and monotonic() - self._saved_at >= self.every_seconds):
            self._save()

    def on_train_end(self, logs: Any = None) -> None:
        rewound = any(getattr(callback, "restore_best_weights", False) for callback in self._callbacks)
        changed_at_end = rewound or self._server.optimizer.model_holds_averages()
        if self._server.round != self._saved_round or (changed_at_end and self._server.round != self._first):
            self._save()

    def _save(self) -> None:
        at = self._server.round
        runs.save(self._server, series.path(self.directory, at), {**self._fit, "callbacks": self._memory})
        attributes.warn_of_unstorable(setups.custom_objects_of(self._server), self._unstorable)
        series.prune(self.directory, at, self.keep, [end for *_, end in self._fit["earlier"][-self.keep :]])
        self._saved_round, self._saved_at = at, monotonic()


def _warn(message: str) -> None:
    warnings.warn(message, CheckpointWarning, stacklevel=2)
