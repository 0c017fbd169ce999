"""Caches the programs and trainers that were compiled for a model, for as long as the model stays the same."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from keras_fed import backends, keras_internals
from keras_fed.adaptation import layer_state, layers
from keras_fed.backends.common import diagnostics
from keras_fed.backends.common.device.example_cache import ExampleCache
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.config import Config
from keras_fed.backends.contract import Program
from keras_fed.client.data_adapter import DataAdapter
from keras_fed.client.trainer import ClientTrainer, ReadWeight
from keras_fed.core import serializer, settings
from keras_fed.core.task import Task
from keras_fed.data.batches import sample_batches
from keras_fed.data.batches.client_batches import ClientBatches
from keras_fed.data.batches.signature import Signature
from keras_fed.errors import DataError
from keras_fed.inspection.trace_key import TraceKey

_KEPT_PROGRAMS = 6
# XLA's code is never freed. So after each change of the model but the first, a program waits this much longer for XLA.
_ROUNDS_PER_LOSS = 5


class TrainerCache:
    """Compiles a model once for each kind of task and of batch, and again whenever the model has changed.

    Attributes:
        calls: Goes up with each call of the user's.
        key: What the programs were compiled from. It is replaced whenever the model is found to have changed.
        holds_global_weights: False for the copy of the model on a Ray actor or a worker.
        read: Returns the global value of a whole weight. A server puts its weight store's method here.
        examples: The clients' examples that are on accelerators.
    """

    def __init__(self, model: keras.Model, config: Config, adapter: DataAdapter | None = None) -> None:
        self.model, self.config, self.adapter = model, config, adapter or DataAdapter(model)
        self.calls, self.holds_global_weights = 0, False
        self.read: ReadWeight = backends.active().variables.read
        self.examples = ExampleCache()
        self._xla_losses = 0  # how often a change of the model has made XLA's code useless
        self._awaits_adapt = layers.hinders_calls(model)
        self._programs: dict[Program, ClientTrainer | None] = {}
        self._seen: dict[tuple[bool, bool], tuple[Signature, set[Any]]] = {}  # in this call, by kind of task
        self._is_running, self._fit_to_run = False, set[tuple[bool, bool]]()  # the kinds of task checked in this call
        self.key = self._latest_key = self._current_key()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Marks a task that trains or evaluates. Unlike building, such a task needs every `Normalization` adapted."""
        self._is_running = True
        try:
            yield
        finally:
            self._is_running = False

    def start_call(self) -> None:
        """Starts a call of the user's. Since the last one, the model and the form of the data may have changed."""
        keras_internals.use_eager_classes(self.model)
        self.calls += 1
        self._awaits_adapt = layers.hinders_calls(self.model)
        if self.holds_global_weights:
            layer_state.refresh_stale(self.model)
        self._seen.clear()
        self._fit_to_run.clear()
        self.adapter.forget_clients()
        self.drop_stale()

    def trying_out(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a scope for testing which data the model takes, in which layers that await `adapt` do not object."""
        return backends.active().probes.standing_in(self.model) if self._awaits_adapt else contextlib.nullcontext()

    def drop_stale(self) -> None:
        """Forgets all programs if the model or the algorithm has changed since they were compiled."""
        self._latest_key = self._current_key()
        if self.key != self._latest_key:
            loops = (trainer.loop for trainer in self._programs.values() if trainer is not None)
            self._xla_losses += any(loop.has_used_xla() for loop in loops)
            self._programs.clear()
            self.key = self._latest_key

    def may_be_stale(self) -> bool:
        """Whether the model may have changed. It is quicker than `drop_stale`, and meant for between rounds."""
        of_model, *of_algorithm = self._latest_key
        return not of_model.is_current() or of_algorithm != self._algorithm_key()

    def seen(self, task: Task) -> Signature | None:
        """Returns the signature that covers all data which this call has seen for this kind of task."""
        return self._seen[_kind(task)][0] if _kind(task) in self._seen else None

    def assume(self, signature: Signature, task: Task) -> None:
        """Makes later programs cover this signature too, which another process has seen."""
        self._seen[_kind(task)] = signature.covering(self.seen(task) or signature), set()

    def program_of(self, plan: ModelPlan) -> Program | None:
        """Returns the program of this plan, or None if it is out of date."""
        self.drop_stale()
        return next((program for program in self._programs if program.plan is plan), None)

    def trainer(self, group: Sequence[ClientBatches], task: Task) -> ClientTrainer:
        """Returns a trainer that serves these clients, none of them empty, and all that this call has seen before."""
        program = self._program(group, task)
        if (trainer := self._programs[program]) is None:
            trainer = self._programs[program] = ClientTrainer(program, self.read, self.examples)
            if self.config.jit_compile == "auto":
                trainer.loop.rounds_before_xla = _ROUNDS_PER_LOSS * (self._xla_losses - 1)
        return trainer

    def program_for(self, signature: Signature, task: Task, alone: bool = False) -> Program:
        """Returns the program for data in another process. With `alone`, it need not cover earlier data too."""
        if alone:
            self._seen.pop(_kind(task), None)
        return self._program([sample_batches.client_batches(signature)], task)

    def _program(self, group: Sequence[ClientBatches], task: Task) -> Program:
        signature, known = self._seen.get(_kind(task), (group[0].signatures()[0], set()))
        forms, firsts = [signature], dict[int, Signature]()  # clients of one form mostly share their `specs`
        for form in (form for client_batches in group for form in client_batches.signatures()):
            firsts.setdefault(id(form.specs), form)
        for form in firsts.values():
            specs = tuple(form.specs.items())
            if specs not in known and (wider := signature.covering(form)) is not signature:
                forms.append(form)
                signature = wider
            known.add(specs)
        self._seen[_kind(task)] = signature, known
        program = next((program for program in self._programs if _serves(program.plan, signature, task)), None)
        if program is None:
            self.drop_stale()
            layers.check_adapted(self.model, signature)
            diagnostics.check_signatures(self.model, forms, task.training)
            config = self.config.for_reconstruction() if task.reconstructing else self.config
            diagnostics.check_other_optimizers(self.model, config)
            program = backends.active().compiler.compile_program(self.model, config, signature, task.training, group)
            diagnostics.warn_if_densified(program.plan, task.batching.batch_size or group[0].size)
            self._programs = dict(list(self._programs.items())[1 - _KEPT_PROGRAMS :]) | {program: None}
            self.key = self._latest_key = self._current_key()  # tracing may have built the model
        if self._is_running and _kind(task) not in self._fit_to_run:
            layers.check_moments(self.model, signature, self.config.local(self.model))
            self.adapter.follow_moments(signature)
            self._fit_to_run.add(_kind(task))
        return program

    def _current_key(self) -> tuple[Any, ...]:
        return TraceKey.of(self.model), *self._algorithm_key()

    def _algorithm_key(self) -> list[Any]:
        arrays: list[Any] = []
        algorithm = serializer.encode(settings.attributes(self.config.algorithm), arrays)
        return [algorithm, [array.tobytes() for array in arrays]]


def _kind(task: Task) -> tuple[bool, bool]:
    return task.training, task.reconstructing


def _serves(plan: ModelPlan, signature: Signature, task: Task) -> bool:
    ours = plan.signature
    if (plan.training, plan.config.only_local) != _kind(task) or ours.structure != signature.structure:
        return False
    try:
        alike = all(spec.kind == ours.specs[name].kind for name, spec in signature.specs.items())
        return alike and ours.covering(signature) is ours
    except DataError:
        return False
