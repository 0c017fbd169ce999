"""Reports one call of `fit` to the study of a task store, and saves a run that an operator stops."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

from keras_fed.engines.http.store.runner import StoreRunner
from keras_fed.engines.http.store.study.record import StopRequested, Study
from keras_fed.errors import gist
from keras_fed.saving.checkpoint import runs
from keras_fed.server.server import Server


class StudyLog:
    """Records the start, the rounds and the end of a `fit`. It does nothing unless the engine keeps a study."""

    def __init__(self, server: Server) -> None:
        self._server, self._run = server, server.config.run
        self._study = server.runner.study if isinstance(server.runner, StoreRunner) else Study(None)
        self._began = time.monotonic()

    @property
    def is_stopped(self) -> bool:
        """Whether an operator has asked the run to stop."""
        return self._study.stopped_by is not None

    @contextlib.contextmanager
    def fitting(self, rounds: int, verbose: int) -> Iterator[None]:
        """Returns the context for a whole `fit`. It saves a stopped run, after the callbacks' last hook."""
        first, state, detail, path = self._server.round, "failed", "", None
        what = f"begins rounds {first + 1} to {first + rounds}" if rounds else f"has no rounds left after {first}"
        if rounds or self._run.id not in self._study.runs:  # a script that resumes passes its finished calls again
            self._study.tell_of(self._run, "fit_began", what, round=first, last_round=first + rounds)
        try:
            yield
            state = "finished"
            if self.is_stopped and self._study.folder is not None:
                target = self._study.folder / "checkpoints" / f"{self._run.id}-{self._server.round}.kfed"
                runs.save(self._server, target)
                state, path = "stopped", str(target)
                detail = f", as {self._study.stopped_by!r} asked. It is saved as {path}"
                if verbose:
                    print(f"Stopped after round {self._server.round}{detail}", flush=True)
        except BaseException as error:
            state = "stopped" if isinstance(error, StopRequested | KeyboardInterrupt) else "failed"
            detail = f" ({gist(error)})"
            raise
        finally:
            with self._study.lock:
                if (record := self._study.runs.get(self._run.id)) and (record.state != "finished" or rounds):
                    what = f"has {state} after round {self._server.round}{detail}"
                    self._study.tell_of(self._run, "fit_ended", what, state=state, checkpoint=path)
                self._study.stopped_by = None

    def begin_round(self) -> None:
        self._began = time.monotonic()

    def end_round(self, logs: Mapping[str, Any]) -> None:
        if self._study.folder is not None:
            self._study.tell_round(self._run, self._server.round, round(time.monotonic() - self._began, 4), logs)
