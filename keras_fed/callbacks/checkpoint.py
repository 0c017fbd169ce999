"""Saves a run as it goes, and resumes it when its script is run again."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pathlib
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from time import monotonic
from typing import Any

from keras_fed.callbacks.callback import Callback
from keras_fed.core import hooks
from keras_fed.errors import ArgumentError, CheckpointError, MissingFileError
from keras_fed.plumbing import atomic, checks
from keras_fed.saving.checkpoint import (
    archive,
    attributes,
    callback_state,
    changes,
    csv_log,
    models,
    run_description,
    runs,
    series,
    setups,
)
from keras_fed.saving.checkpoint.run_description import Description
from keras_fed.server.server import Server

State = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class _FitCall:
    """The run's description when a call of `fit` began, and when it ended."""

    began_with: Description
    left_with: Description

    def as_begun(self, now: Description) -> Description:
        """Returns the description without what the call itself has changed, as through a callback.

        A script that is run again skips finished calls, and so their callbacks' changes. Only the rest can be compared.
        """
        kept = {name for name, value in now.items() if name in self.left_with and self.left_with[name] == value}
        return {name: self.began_with.get(name, value) if name in kept else value for name, value in now.items()}


@dataclasses.dataclass(frozen=True)
class _ScriptPosition:
    """The position of the next call of `fit` in the user's script.

    A script can call `fit` several times, and each call is known by the round at which it began. A resumed run may
    already be past that round.

    Attributes:
        start: The round at which the next call began when the script first ran.
        valid_for: The folder and the federation's round, and after an interrupted call its `rounds`. If the next call
            has others, it is a new one, which starts at the federation's round.
        last: The previous call.
        interrupted: If that call raised, the state of Keras's callbacks and the optimizers' rates after its last
            complete round. They are restored if the same call is made again in this process.
    """

    start: int
    valid_for: tuple[Any, ...]
    last: _FitCall = _FitCall({}, {})
    interrupted: tuple[Any, Any] | None = None


# By run and not by callback, since a script may make a new `Checkpoint` for each call of `fit`.
_POSITIONS: weakref.WeakKeyDictionary[Server, _ScriptPosition] = weakref.WeakKeyDictionary()


class Checkpoint(Callback):
    """Saves the whole run into a folder, and resumes from the newest whole checkpoint that it finds there.

    A `fit` that is resumed stops where it would have: `rounds` after the round at which it first began.

    Args:
        directory: The folder, which no other run may use.
        every_rounds: Save after every so many rounds. With neither this nor `every_seconds`, after each.
        every_seconds: Save after the first round that ends this many seconds after the last save.
        keep: How many of the newest checkpoints are kept. The end of a `fit` is always saved. If a script calls `fit`
            several times, as many of those ends are kept as well, and more while they take under 1 GiB.
        accept_changes: Whether to go on if the script differs from the one that wrote the folder. The script's
            settings then take effect. By default, that raises an error which names the differences.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        every_rounds: int | None = None,
        every_seconds: float | None = None,
        keep: int = 3,
        accept_changes: bool = False,
    ) -> None:
        super().__init__()
        self.directory = checks.path("directory", directory)
        if every_rounds is not None or every_seconds is None:
            every_rounds = checks.whole_number("every_rounds", 1 if every_rounds is None else every_rounds)
        if every_seconds is not None:
            checks.number("every_seconds", every_seconds, 0, ends="[)")
        self.every_rounds, self.every_seconds = every_rounds, every_seconds
        self.keep, self.accept_changes = checks.whole_number("keep", keep), bool(accept_changes)

    @contextlib.contextmanager
    def _resuming(
        self,
        server: Server,
        rounds: int,
        describe_fit: Callable[[], Description],
        callbacks: Sequence[Any],
        verbose: int,
    ) -> Iterator[int]:
        """Wraps a call of `fit`: restores the run from the folder, and yields the number of rounds that are left."""
        if self.directory.exists() and not self.directory.is_dir():
            raise ArgumentError(f"{str(self.directory)!r} is a file. Give Checkpoint a folder to save into.")
        attributes.check(setups.custom_objects_of(server))
        self._server, self._callbacks, self._verbose = server, callbacks, verbose
        folder, place = self.directory.resolve(), _POSITIONS.get(server, _ScriptPosition(server.round, ()))
        if place.valid_for not in ((folder, server.round), (folder, server.round, rounds)):
            place = _ScriptPosition(server.round, (), place.last)
        now = {**run_description.of_run(server), **describe_fit()}
        script = place.last.as_begun(now)
        self._fit: dict[str, Any] = {"earlier": [], "start": place.start, "rounds": rounds, "began_with": script}
        self._fit["origin"] = server.config.run.origin
        self._memory: Any = []  # the state of the other callbacks after the last round
        with series.held(self.directory) as hold:
            ended = self._catch_up(*found) if (found := self._newest()) else None
            if place.interrupted:
                self._memory, rates = place.interrupted
                if not changes.has_client_rate(run_description.differences(now, place.last.left_with)):
                    models.set_rates(server.model, rates)
            over = ended is not None or callback_state.stopped_early(self._memory)
            left = 0 if over else max(0, place.start + rounds - server.round)
            if left:
                atomic.check_writable(self.directory)
                hold()
            logs: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
            if server.round > place.start:
                logs = csv_log.continued(callbacks, max(server.round, found[1]["round"] if found else 0))
            self._saved_round, self._rates = server.round, models.tuning(server.model)

            def call() -> _FitCall:
                return _FitCall(script, {**run_description.of_run(server), **describe_fit()})

            try:
                with logs:
                    yield left
            except BaseException:  # the same call, made again in this process, is to stop at the same round
                interrupted = self._memory, self._rates
                _POSITIONS[server] = _ScriptPosition(place.start, (folder, server.round, rounds), call(), interrupted)
                raise
            _POSITIONS[server] = _ScriptPosition(
                server.round if ended is None else ended, (folder, server.round), call()
            )

    def _newest(self) -> tuple[pathlib.Path, State] | None:
        """Returns the checkpoint to resume from. Raises if it is past the round that the script asks for."""
        found, at = series.newest(self.directory), self._server.round
        if found is None:
            return None
        (path, state), end = found, self._fit["start"] + self._fit["rounds"]
        is_loaded = self._server.config.run.origin is not None
        if is_loaded:
            self._require_same_run(path, state)
        if is_loaded and state["round"] > at and not self._was_cut_short(state):
            last, problem = at, f"the run that was loaded: it has {state['round']} rounds, and the loaded run {at}"
            ways = "To go on from the folder, load the folder. To go on from the loaded run"
        elif self._fit["rounds"] and state["round"] > end and (state["fit"] or {}).get("start") == self._fit["start"]:
            last, problem = end, f"this fit: it has {state['round']} rounds, and `rounds` asks for {end} in all"
            ways = "To go on from the folder, raise `rounds`. To end at that round"
        else:
            return found
        if not self.accept_changes:
            raise CheckpointError(
                f"The folder {str(self.directory)!r} is ahead of {problem}. {ways}, give Checkpoint another directory, "
                "or pass accept_changes=True, which sets the later checkpoints aside."
            )
        self._say(f"Moved the checkpoints after round {last} to {series.set_aside(self.directory, last)}")
        return series.newest(self.directory)

    def _was_cut_short(self, state: State) -> bool:
        """Returns whether the checkpoint is of an unfinished fit that loaded the same file and had the same data."""
        fit = state["fit"]
        if not fit or fit["origin"] != self._fit["origin"] or callback_state.stopped_early(fit["callbacks"]):
            return False
        theirs, ours = (each["began_with"].get(run_description.DATA) for each in (fit, self._fit))
        is_same_data = ours is not None and (theirs == ours or fit["start"] != self._fit["start"])
        return is_same_data and state["round"] < fit["start"] + fit["rounds"]

    def _require_same_run(self, path: pathlib.Path, state: State) -> None:
        ours, theirs = self._server.config.run.id, state["run"]["id"]
        if ours != theirs and state["description"] is not None:  # older formats name no run
            raise CheckpointError(
                f"The checkpoint {str(path)!r} is of another run: its id is {theirs}, and this run's is {ours}. Give "
                "Checkpoint another directory."
            )

    def _catch_up(self, path: pathlib.Path, state: State) -> int | None:
        """Brings the run to where this call of `fit` had got when the script ran before.

        If a later call had begun by then, returns the round at which this one ended. Otherwise returns None.
        """
        start, stored = self._fit["start"], state["fit"] or {**self._fit, "start": 0, "callbacks": []}
        if start == stored["start"]:
            if self._server.round <= state["round"]:
                changed = self._restore(path, state, self._fit["began_with"])
            else:
                self._require_same_run(path, state)
                changed = runs.check_script(self._server, state, path, self._script(self._fit["began_with"]))
            self._fit["earlier"] = stored["earlier"]
            self._memory = callback_state.going_on(stored["callbacks"]) if changed else stored["callbacks"]
            return None
        if start >= state["round"]:
            self._require_same_run(path, state)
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
            problem = f"The fit that ended after round {end} has no checkpoint any more. A higher `keep` would keep it."
        except (archive.Damaged, archive.Foreign) as error:
            problem = f"The fit that ended after round {end} has no whole checkpoint. {error}"
        else:
            self._restore(end_path, end_state, self._fit["began_with"])
            return end
        if not self.accept_changes:
            raise CheckpointError(
                f"{problem} What the script does before its next fit would see the weights of round {state['round']}. "
                "If that does no harm, pass accept_changes=True to Checkpoint."
            )
        if self._server.round < state["round"]:  # that checkpoint has the settings of a later call
            self._restore(path, state, stored["began_with"])
        return end

    def _script(self, description: Description) -> runs.Script:
        """Returns what the script asks for, with the names of the settings that its callbacks may be changing."""
        steered = {name for c in self._callbacks if c is not self for name in hooks.mentioned_by(c)}
        return runs.Script(
            description, self.accept_changes, steered | ({"learning_rate"} if "lr" in steered else set())
        )

    def _restore(self, path: pathlib.Path, state: State, description: Description) -> Collection[str]:
        """Loads the checkpoint into the run, and returns the names of the settings that the script has changed."""
        changed = runs.resume(self._server, state, path, self._script(description))
        self._say(f"Resumed from {path}, after {self._server.round} rounds")
        return changed

    def _say(self, text: str) -> None:
        if self._verbose:
            print(text, flush=True)

    def on_train_begin(self, logs: Any = None) -> None:
        self._saved_at, self._first = monotonic(), self._server.round
        callback_state.restore(self._callbacks, self._memory)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._memory, self._rates = callback_state.capture(self._callbacks), models.tuning(self._server.model)
        attributes.check(setups.custom_objects_of(self._server))
        if self._server.round == self._first + 1:  # fail now, since the first save may be hours away
            runs.check_storable(self._server)
        by_count = self.every_rounds is not None and self._server.round % self.every_rounds == 0
        if by_count or (self.every_seconds is not None and monotonic() - self._saved_at >= self.every_seconds):
            self._save()

    def on_train_end(self, logs: Any = None) -> None:
        rewound = any(getattr(callback, "restore_best_weights", False) for callback in self._callbacks)
        changed_at_end = rewound or self._server.weights.holds_averages()
        if self._server.round != self._saved_round or (changed_at_end and self._server.round != self._first):
            self._save()

    def _save(self) -> None:
        at = self._server.round
        runs.save(self._server, series.path(self.directory, at), {**self._fit, "callbacks": self._memory})
        ends = [end for *_, end in self._fit["earlier"]]
        passed_again = [end for end in ends if end > self._server.config.run.origin_round]  # a rerun needs these
        kept = [*ends[-self.keep :], *series.affordable(self.directory, passed_again)]
        series.prune(self.directory, at, self.keep, kept)
        self._saved_round, self._saved_at = at, monotonic()
