"""Records a step a few times, to learn what it does with each weight and how far one recording can be trusted.

Python runs anew in every step, so a recording shows only what it did once. The plan is made from it all the same. The
proof comes from each step that a client takes, in `loops/guarded_tables.py`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import torch

from keras_fed import keras_internals
from keras_fed.backends.common import dense_tables
from keras_fed.backends.common.flow.analysis import FlowAnalysis
from keras_fed.backends.common.flow.graph import Role, ancestors
from keras_fed.backends.common.plan import num_bytes
from keras_fed.backends.common.sparsity import IdOrigin, RowUses
from keras_fed.backends.common.tracing import HiddenUpdate, Untraceable, is_out_of_memory, users_code
from keras_fed.backends.config import Config
from keras_fed.backends.torch.tracing.feeds import has_fixed_shapes, made_up
from keras_fed.backends.torch.tracing.trace import StepRecorder, StepRecording
from keras_fed.data.batches.signature import Signature
from keras_fed.errors import gist
from keras_fed.keras_internals.preprocessing import local_moments
from keras_fed.plumbing.muting import muted

# Code that keeps no state in Python, since it is written to be compiled too, and the libraries that it calls.
_STOCK = {"keras", "keras_hub", "keras_rs", "keras_fed", "torch", "numpy", "ml_dtypes", "optree", "namedtuple"}
_STOCK |= sys.stdlib_module_names - {"random", "secrets", "time"}


@dataclasses.dataclass(frozen=True)
class RecordedStep:
    """What is known of a step on PyTorch.

    Attributes:
        logs: For each name that the step returns: None for a metric's result, else the shape of the number.
        is_stock: Whether it runs only the code of Keras and PyTorch.
        why_in_python: Why its ops cannot be run without its Python code, if they cannot.
        may_branch: Whether its own code reads a number from a tensor before it trains.
        counts_lookups: Whether it can be taken to make the same number of lookups on every batch.
    """

    tracer: StepRecorder
    logs: dict[str, tuple[int, ...] | None]
    is_stock: bool
    why_in_python: str | None
    may_branch: bool
    counts_lookups: bool


class RecordedAnalysis(FlowAnalysis):
    """The analysis of a recording. A second one, of the same batch, shows the ids that Python makes up."""

    def __init__(self, recording: StepRecording, again: StepRecording, step: RecordedStep) -> None:
        super().__init__(recording.graph, step)
        self._runs = [(r.graph, r.given) for r in (recording, again)]

    def id_origin(self, uses: RowUses) -> IdOrigin:
        origin, places = super().id_origin(uses), [*map(self.graph.ops.index, uses.space.lookups)]
        if self.step.is_stock or any(map(self.changes, origin.variables)):
            return origin
        with torch.no_grad():
            ids = [graph.evaluate([graph.ops[i].inputs[1] for i in places], given) for graph, given in self._runs]
        return origin if all(map(torch.equal, *ids)) else origin._replace(unrepeatable_op="Python")


def analyse(
    model: keras.Model,
    signature: Signature,
    training: bool,
    config: Config,
    sample: Sequence[np.ndarray] | None,
) -> FlowAnalysis:
    """Analyses the step on a batch of zeros, so that the plan depends on no client, or failing that on the `sample`."""
    with muted(), local_moments(model, config.local):
        arrays, other = made_up(signature, 3, 7), None
        try:
            other = _record(StepRecorder(model, signature, training, config), made_up(signature, 2, 6))
        except HiddenUpdate:
            raise
        except Untraceable:
            arrays = made_up(signature, 2, 32) if sample is None else list(sample)
            _record(StepRecorder(model, signature, training, config), arrays)
        tracer = StepRecorder(model, signature, training, config)  # the first step may have made variables
        with _packages_in_use() as packages:
            recording = _record(tracer, arrays)
        is_stock = packages <= _STOCK
        again = recording if is_stock else _record(tracer, arrays)
    if [op.name for op in recording.graph.ops] != [op.name for op in again.graph.ops]:
        raise HiddenUpdate("its Python code does something else each time")
    may_branch = not is_stock and _may_branch(recording)
    lookups = [sum(op.role is Role.LOOKUP for op in r.graph.ops) for r in (recording, other) if r]
    why = why_in_python(recording) if is_stock else "it has Python code of its own, which may keep state"
    # Code of one's own may branch on a shape too, but where there are many shapes, whole steps take too long to record.
    counts = lookups[:1] == lookups[1:] and not may_branch and (is_stock or not has_fixed_shapes(signature))
    step = RecordedStep(tracer, _kinds_of_logs(model, recording), is_stock, why, may_branch, counts)
    return RecordedAnalysis(recording, again, step)


def why_in_python(recording: StepRecording) -> str | None:
    """Returns why the ops of a recording of stock code do not stand for it on every batch of that shape."""
    if recording.recorder.reads or recording.error:
        return "Keras reads some of its numbers in Python, as it does for a seed"
    if any(value.op for op in recording.graph.updates for value in op.inputs[len(op.outputs) :]):
        return "it writes to a weight before the optimizer does"
    return None if recording.recorder.is_whole else "it has an op that cannot be repeated by itself"


def _record(tracer: StepRecorder, arrays: Sequence[np.ndarray]) -> StepRecording:
    recording = tracer.record(arrays)
    if (error := recording.error) is None:
        return recording
    # Operators fail inside the recorder, where `users_code` would take their errors for ours.
    if type(error) in (RuntimeError, IndexError, NotImplementedError) and not is_out_of_memory(error):
        raise Untraceable(gist(error)) from error
    with users_code():
        raise error


@contextlib.contextmanager
def _packages_in_use() -> Iterator[set[str]]:
    """Collects the packages whose Python functions run in this block."""
    packages: set[str] = set()

    def note(frame: Any, event: str, _: Any) -> None:
        if event == "call":
            name = frame.f_globals.get("__name__") or ""
            packages.add("namedtuple" if name.startswith("namedtuple_") else name.partition(".")[0])

    profiler, collects = sys.getprofile(), gc.isenabled()
    gc.disable()  # a collection would run the finalizers of anything
    sys.setprofile(note)
    try:
        yield packages
    finally:
        # cProfile's is no function, and has to install itself.
        getattr(profiler, "enable", lambda: sys.setprofile(profiler))()
        if collects:
            gc.enable()


def _may_branch(recording: StepRecording) -> bool:
    """Returns whether the step may branch on a number. Unless a large table is at stake, it then gives up on it."""
    graph = recording.graph
    last = max(map(graph.ops.index, graph.updates), default=len(graph.ops))
    if all(graph.ops.index(op) > last for op in recording.recorder.branches):
        return False
    tables = graph.sources([op.inputs[0] for op in graph.ops if op.role is Role.LOOKUP])
    if all(num_bytes(table) < dense_tables.SIZEABLE for table in tables):
        raise HiddenUpdate("its Python code reads a number from a tensor, and may branch on it")
    return True


def _kinds_of_logs(model: keras.Model, recording: StepRecording) -> dict[str, tuple[int, ...] | None]:
    """Tells the results of metrics from the plain numbers that the step returns."""
    graph, metrics = recording.graph, keras_internals.metrics(model)
    states = {id(v): metric.name for metric in metrics for v in keras_internals.state_of(metric)}
    ends = {graph.final.get(value, value) for value, v in graph.variables.items() if id(v) in states}
    updated = {states.get(id(v)) for value, v in graph.variables.items() if value in graph.final}

    def is_result(name: str) -> bool:
        if name not in graph.outputs:
            return name in updated
        sources = ancestors([graph.outputs[name]], ends)
        return not ends.isdisjoint(sources) and all(v in ends or v not in recording.given for v in sources)

    return {name: None if is_result(name) else tuple(np.shape(log)) for name, log in recording.logs.items()}
