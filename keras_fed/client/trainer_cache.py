"""A model where clients run it: keeps workers that fit the model as it is now, and the data that it has seen."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import keras

from keras_fed import _backend
from keras_fed.algorithms import FedAvg
from keras_fed.client.data_adapter import DataAdapter
from keras_fed.client.trainer import ClientTrainer, RowSource
from keras_fed.compiler import analysis, diagnostics, guess, trace
from keras_fed.compiler.analysis import Plan
from keras_fed.compiler.compiled_loop import CompiledLoop
from keras_fed.compiler.config import Recipe
from keras_fed.compiler.plain_loop import PlainLoop, PlainStep, runs_eagerly
from keras_fed.compiler.trace_key import TraceKey
from keras_fed.core.task import Task
from keras_fed.data.batching import ClientBatches, PackedBatches, full_size
from keras_fed.data.signature import Signature
from keras_fed.errors import DataError, Error, gist

T = TypeVar("T")
_KEPT_WORKERS = 4
_EAGER = "run_eagerly is on, which runs the step on whole weights"


@dataclasses.dataclass(frozen=True)
class Options:
    recipe: Recipe
    needs_tables: bool  # whether the result depends on knowing the tables, so that even an eager step is analysed
    jit_compile: bool | str


class Site:
    def __init__(self, model: keras.Model, options: Options, adapter: DataAdapter) -> None:
        self.model, self.options = model, options
        self.adapter = adapter
        self._workers: list[ClientTrainer] = []
        self._seen: dict[bool, tuple[Signature, set[Any]]] = {}  # in this call, for training and for evaluation
        self._settings = TraceKey.of(model)

    def refresh(self) -> None:
        """Starts a call of the user's: the model may have been changed, and the data may be of another form."""
        self._seen.clear()
        self._drop_stale_workers()

    def _drop_stale_workers(self) -> None:
        if self._settings != TraceKey.of(self.model):
            self._workers.clear()

    def worker_of(self, made: Plan) -> ClientTrainer | None:
        """The worker of this plan, if a round would still go by it."""
        current = self._settings == TraceKey.of(self.model)
        return next((worker for worker in self._workers if worker.plan is made and current), None)

    def plan_without_data(self, signatures: Iterable[Signature]) -> Plan | None:
        """The plan for training on the first of these kinds of batch that the model takes."""
        why_plain = _EAGER if runs_eagerly(self.model) else None
        for signature in signatures:
            if why_plain and not self.options.needs_tables:
                return analysis.without_step(self.model, signature, True, self.options.recipe, why_plain)
            with contextlib.suppress(Exception):
                return self._analyse(signature, True, why_plain)
        return None

    def worker(self, group: Sequence[ClientBatches], task: Task) -> ClientTrainer:
        """A worker for these clients, none of them empty, and for all that this call has seen before."""
        signature, keys = self._seen.get(task.training, (group[0].signatures()[0], set()))
        forms = [signature]
        for own in (own for client_batches in group for own in client_batches.signatures()):
            key = tuple(own.specs.items())
            if key not in keys and (wider := signature.covering(own)) is not signature:
                forms.append(own)
                signature = wider
            keys.add(key)
        self._seen[task.training] = signature, keys
        worker = next((known for known in self._workers if _serves(known.plan, signature, task.training)), None)
        if worker is None:
            self._drop_stale_workers()
            diagnostics.check_signatures(self.model, forms, task.training)
            worker = self._make_worker(signature, task, group)
            self._workers = [*self._workers[1 - _KEPT_WORKERS :], worker]
            self._settings = TraceKey.of(self.model)
        return worker

    def signature(self, task: Task) -> Signature:
        """That of all the data that this call has seen."""
        return self._seen[task.training][0]

    def worker_for(self, signature: Signature, task: Task, alone: bool = False) -> ClientTrainer:
        """For a server whose clients' data is elsewhere. It gives the plan and finalizes metrics, and runs no one.

        With `alone`, it need not also serve the data that this call has seen before.
        """
        if alone:
            self._seen.pop(task.training, None)
        return self.worker([guess.client_batches(signature)], task)

    def _make_worker(self, signature: Signature, task: Task, group: Sequence[ClientBatches]) -> ClientTrainer:
        diagnostics.check_algorithm(self.model, self.options.recipe)
        why_plain = _EAGER if runs_eagerly(self.model) else None
        analysed = None
        if not why_plain or self.options.needs_tables:
            try:
                analysed = self._analyse(signature, task.training, why_plain)
            except Error:
                raise
            except Exception as error:
                why_plain = why_plain or f"the step could not be traced for batches of any size ({gist(error)})"
        if analysed is not None and not analysed.why_plain:
            diagnostics.warn_if_densified(analysed, task.batching.batch_size)
            return ClientTrainer(analysed, CompiledLoop(analysed, self.options.jit_compile))
        step = PlainStep(self.model, signature, task.training, self.options.recipe)
        try:
            logs = _on_any(
                group[:8], lambda s: step.try_out(PackedBatches.pack([s.first_batch()], signature, signature.specs))
            )
        except _AllFailed as failed:
            raise diagnostics.explain(group[0], failed.first) from failed.first
        analysed = analysed or analysis.without_step(
            self.model, signature, task.training, self.options.recipe, str(why_plain)
        )
        return ClientTrainer(analysed, PlainLoop(analysed, step, logs))

    def _analyse(self, signature: Signature, training: bool, why_plain: str | None) -> Plan:
        step = trace.trace(self.model, signature, training, self.options.recipe.trains)
        for name, optimizer in _backend.other_optimizers(self.model).items():
            if any(map(step.assigns, _backend.optimizer_variables(optimizer))):
                why_plain = why_plain or f"the step uses the optimizer {name!r} and not model.optimizer"
        return analysis.from_step(self.model, signature, step, training, self.options.recipe, why_plain)


class Sites:
    """A model's two sites: reconstruction trains other weights, so it has plans of its own."""

    def __init__(self, model: keras.Model, options: Options, adapter: DataAdapter) -> None:
        self.model, self.adapter, self.main = model, adapter, Site(model, options, adapter)
        self.calls = 0  # of `refresh`
        only_local = dataclasses.replace(options.recipe, algorithm=FedAvg(), only_local=True)
        self._reconstruction = Site(model, Options(only_local, False, options.jit_compile), adapter)

    def of(self, task: Task) -> Site:
        return self._reconstruction if task.reconstructing else self.main

    def refresh(self) -> None:
        _backend.use_eager_classes(self.model)
        self.calls += 1
        self.main.refresh()
        self._reconstruction.refresh()


def check_metrics(worker: ClientTrainer, group: Sequence[ClientBatches], task: Task, source: RowSource) -> None:
    if not worker.metrics_checked:
        with contextlib.suppress(_AllFailed):  # the round itself will report them
            _on_any(group, lambda own: worker.check_metrics(own, full_size(group, task.batching), source))


class _AllFailed(Exception):
    def __init__(self, first: Exception) -> None:
        self.first = first


def _on_any(group: Sequence[ClientBatches], function: Callable[[ClientBatches], T]) -> T:
    """The result for the first client that does not break down."""
    errors = []
    for client_batches in group:
        try:
            return function(client_batches)
        except Error:
            raise
        except Exception as error:
            errors.append(error)
    raise _AllFailed(errors[0])


def _serves(made: Plan, signature: Signature, training: bool) -> bool:
    ours = made.signature
    if made.training != training or ours.structure != signature.structure:
        return False
    try:
        alike = all(spec.kind == ours.specs[name].kind for name, spec in signature.specs.items())
        return alike and ours.covering(signature) is ours
    except DataError:
        return False
