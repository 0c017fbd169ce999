"""The records of what a run has revealed about its clients. No undo, load or new wrapping of the model resets them."""

from __future__ import annotations

import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import keras

from keras_fed import keras_internals
from keras_fed.backends.config import Config
from keras_fed.data.clients import Clients
from keras_fed.engines.secure.record import SumRecord
from keras_fed.privacy.ledger import Ledger
from keras_fed.server.lineage import Lineage
from keras_fed.server.reports import Report


class Records:
    """Keeps the privacy ledger and the record of secure sums: with the weights, in checkpoints, and beside those.

    A checkpoint cannot know what was released after it. So each later release is first written to the files beside it.

    Attributes:
        ledger: The count of private rounds.
        sums: The secure sums that have been unmasked. The server sets it if the run has secure aggregation.
        on_evaluation: Is called with the clients whose metrics are about to be computed.
    """

    def __init__(self, model: keras.Model, config: Config) -> None:
        self._model, self._run, self._private = model, config.run, config.privacy is not None
        self.ledger = Ledger()
        self.sums: SumRecord | None = None
        self.on_evaluation: Callable[[Clients], None] | None = None
        self._lineage = Lineage(self.ledger)

    def start_fit(self) -> None:
        self._inherit()
        if self._is_counting():
            self._lineage.start_fit(keras_internals.weights(self._model))

    def after_round(self, report: Report) -> None:
        """Notes the new weights. A round without noise, after private ones, makes their epsilon infinite."""
        if not self._private and report.result.examples and self.ledger.rounds():
            self.ledger.record(1.0, 0.0)
        if self._is_counting():
            self._lineage.moved([weight.variable for weight in report.program.plan.weights if weight.returns])

    def end_fit(self) -> None:
        """Notes the final weights, which may be moving averages that no round has produced."""
        if self.ledger.rounds():
            self._lineage.moved(self._model.trainable_weights)

    def state(self) -> dict[str, Any]:
        """Returns the checkpoint's entries "released" and "shown"."""
        self._inherit()
        ledger, sums = self.ledger, self.sums.state(self._model) if self.sums else []
        return {"released": ledger.entries(), "shown": {"draws": ledger.draws, "branch": ledger.branch, "sums": sums}}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Merges a checkpoint's records into these. The model must already have the checkpoint's weights."""
        ledger, shown = self.ledger, state.get("shown", {})
        ledger.runs.add(state["run"]["id"])
        ledger.merge(state["released"], shown.get("draws"))
        for other in ledger.relatives():
            ledger.take_over(other)
        ledger.branch = int(shown.get("branch", 0))
        self._lineage.restored(keras_internals.weights(self._model))
        if self.sums is not None:
            self.sums.restore(shown.get("sums", ()), self._model)

    def keep_with(self, path: pathlib.Path, loaded: bool = False) -> None:
        """Reads the records in a `Checkpoint`'s folder or beside a saved file, and from now on writes there.

        Args:
            loaded: Whether the run was only read from there. Nothing is then created beside a file that was copied
                alone.
        """
        folder, suffix = (path.resolve().parent, f"-{self._run.id}") if path.is_file() else (path.resolve(), "")
        file, sums = folder / f"privacy{suffix}.json", folder / f"secure{suffix}"
        self.ledger.read(file)
        if file.exists() if loaded else self._is_counting():
            if not loaded:
                self.ledger.write(file)
            self.ledger.files.add(file)
        if self.sums is not None and (sums.is_dir() or not loaded):
            self.sums.keep_in(sums)

    def _inherit(self) -> None:
        self.ledger.runs.add(self._run.id)
        self._lineage.inherit(keras_internals.weights(self._model))

    def _is_counting(self) -> bool:
        return self._private or bool(self.ledger.rounds())
