"""Makes a round atomic: if it fails, the run is as it was before."""

from __future__ import annotations

import copy
from typing import Any

from keras_fed import backends
from keras_fed.core import settings
from keras_fed.plumbing import interrupts
from keras_fed.server.reports import Report
from keras_fed.server.round import RoundSettings, run_round
from keras_fed.server.server import Server
from keras_fed.server.weights.undo import Undo


class Transaction:
    """A `with` block around one round and the callbacks that get its report.

    Args:
        undoable: Whether an error after the server's step takes the round back. That costs a copy of what moved.

    Attributes:
        report: The round's report, or None before the round and after it has been taken back.
    """

    def __init__(self, server: Server, undoable: bool) -> None:
        self._server, self._undo = server, Undo() if undoable else None
        self._before, self._names = server.state, server.cache.adapter.names
        algorithm = server.config.algorithm
        own = server.choice.custom_rules() + ([] if settings.is_stock(algorithm) else [algorithm])
        self._methods = [(method, copy.deepcopy(settings.attributes(method))) for method in own]
        self.report: Report | None = None

    def __enter__(self) -> Transaction:
        return self

    def run(self, fit: RoundSettings) -> Report:
        server = self._server
        with backends.active().devices.apart(server.model), server.weights.writing(self._undo):
            server.state, self.report = run_round(server, server.state, fit)
            server.records.after_round(self.report)
        return self.report

    def __exit__(self, kind: Any, *_: object) -> None:
        can_go_back = self.report is None or (self._undo is not None and self._undo.possible)
        if kind is None or not can_go_back:
            return
        with interrupts.deferred():
            if self.report is not None and self._undo is not None:
                self._server.weights.take_back(self._undo)
            self._server.state, self.report = self._before, None
            self._server.cache.adapter.names = self._names  # or a wrong first client would lock out the mended data
            for method, attributes in self._methods:
                for name in settings.attributes(method).keys() - attributes.keys():
                    del vars(method)[name]
                vars(method).update(attributes)
