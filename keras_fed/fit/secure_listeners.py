"""The callbacks of a run with secure aggregation, in which there is nothing of single clients to hear of."""

import copy
import dis
import inspect
import itertools
from typing import Any

from keras_fed.fit.listeners import Listeners
from keras_fed.server.reports import Report
from keras_fed.server.setup import secure


class SumsOnlyListeners(Listeners):
    """Refuses callbacks that plainly read single clients, and gives TensorBoard no histograms of them."""

    def __init__(self, callbacks: Any) -> None:
        super().__init__(callbacks)
        for callback in self._transforms:
            read = _read_of_context(callback.transform_metrics)
            read |= {"updates"} if getattr(callback, "needs_updates", None) else set()
            for name in sorted(read & {"clients", "updates"}):
                raise secure.single_clients(f"`context.{name}`, which {type(callback).__name__} reads,")

    def transform(self, report: Report, round_index: int, phase: str) -> dict[str, Any]:
        without_histograms = copy.copy(self)
        without_histograms._tensorboards = {}
        return Listeners.transform(without_histograms, report, round_index, phase)


def _read_of_context(method: Any) -> set[str]:
    """The attributes that the method's own code reads of its last argument."""
    if not inspect.ismethod(method) or not inspect.isfunction(method.__func__):
        return set()
    context, read = list(inspect.signature(method).parameters)[-1], set()
    for load, attribute in itertools.pairwise(dis.get_instructions(method)):
        loaded = load.argval[-1] if isinstance(load.argval, tuple) and load.argval else load.argval
        if load.opname.startswith("LOAD_FAST") and loaded == context and attribute.opname == "LOAD_ATTR":
            read.add(attribute.argval)
    return read
