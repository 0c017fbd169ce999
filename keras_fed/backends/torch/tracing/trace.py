"""Records the model's own `train_step` or `test_step`, with a marker where the optimizer would act."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import torch

from keras_fed import keras_internals
from keras_fed.backends.common.flow.graph import FlowGraph, Op, Role, Value
from keras_fed.backends.common.loops import randomness
from keras_fed.backends.common.optimizers import FreshOptimizer, rates_of_copies
from keras_fed.backends.common.tracing import HiddenUpdate, flat_logs
from keras_fed.backends.config import Config
from keras_fed.backends.torch import batches
from keras_fed.backends.torch.tracing import feeds
from keras_fed.backends.torch.tracing.recorder import Recorder
from keras_fed.data.batches.signature import Signature

RandomState = tuple[torch.Tensor, Sequence[Any]]  # of PyTorch's own generator, and of each of the `seed_states`


@dataclasses.dataclass(eq=False)
class StepRecording:
    """One run of the step on one batch.

    Attributes:
        given: The tensor of each input of the graph, and the numbers of each draw.
        logs: What the step has returned.
        error: What the step has raised, if it has. The graph then ends there.
        random_state: Where the generators stood afterwards, if it was said where they should start.
    """

    graph: FlowGraph
    recorder: Recorder
    given: dict[Value, torch.Tensor]
    logs: dict[str, Any] = dataclasses.field(default_factory=dict)
    error: Exception | None = None
    random_state: RandomState | None = None


class _Enough(BaseException):
    """Ends a recording early. It passes the handlers in which Keras and users catch errors."""


class StepRecorder:
    """Records a model's step on any batch. The model, its optimizer and all generators stay as they were.

    Attributes:
        seed_states: Those of the model's seed generators, then that of Keras's global one, as the plain step has them.
        generator: The module of PyTorch that has the generator of the `device`.
        counters: By name, the variables of what the step sees as `model.optimizer`.
    """

    def __init__(self, model: keras.Model, signature: Signature, training: bool, config: Config) -> None:
        self.model, self.signature, self.training = model, signature, training
        self._left_alone = {id(weight) for weight in model.weights if not config.trains(model, weight)}
        self.device = keras.ops.zeros(()).device
        self.generator: Any = torch if self.device.type == "cpu" else torch.get_device_module(self.device)
        self._modules, self._seeds = list(model.modules()), keras.random.SeedGenerator(0)
        self.seed_states = [*randomness.seed_states(model), self._seeds.state]
        self._held = {name: value for name, value in vars(model).items() if keras_internals.is_optimizer(value)}
        for name, value in vars(model).items() if training else ():
            if isinstance(value, torch.optim.Optimizer):
                _refuse(name)
        fresh = FreshOptimizer(model.optimizer) if training and model.optimizer else None
        self._optimizer: Any = fresh and fresh.optimizer
        self._pairs = fresh.pairs if fresh else []
        if fresh and keras_internals.scales_once_built(fresh.optimizer):
            fresh.optimizer.build([keras.Variable(0.0)])
        self.counters = keras_internals.scalar_state(self._optimizer) if self._optimizer else {}
        originals = (v for held in self._held.values() for v in keras_internals.scalar_state(held).values())
        self._counters = [*self.counters.values(), *(originals if training else ())]
        self._variables = keras_internals.distinct(
            [
                *model.variables,
                *keras_internals.metric_variables(model),
                *keras_internals.held_variables(model),
                *keras_internals.loss_variables(model),
                *self.seed_states,
                *self._counters,
            ]
        )

    def record(
        self, arrays: Sequence[np.ndarray], lookups: int | None = None, random_state: RandomState | None = None
    ) -> StepRecording:
        """Records the step on the arrays of one batch, or only up to the end of so many `lookups`."""
        recorder, batch = Recorder(self._variables), batches.from_arrays(self.signature, arrays)
        graph, recording = recorder.graph, StepRecording(recorder.graph, recorder, {})
        for name, column in feeds.by_column(self.signature, batch).items():
            graph.batch[value := recorder.input(column)] = name
            recording.given[value] = column.clone()
        seen: list[Op] = []

        def count(op: Op) -> None:
            seen.extend([op] if op.role is Role.LOOKUP else [])
            if len(seen) == lookups:
                raise _Enough

        recorder.after_op = count
        with self._lent(recorder), contextlib.suppress(_Enough), recorder.recording():
            if random_state is not None:
                self.generator.set_rng_state(random_state[0])
                for state, value in zip(self.seed_states, random_state[1], strict=True):
                    state.assign(value)
            try:
                logs = keras_internals.run_step(self.model, self.training, batch)
            except Exception as error:
                logs, recording.error = {}, error
            recording.logs = {name: log for name, log in flat_logs(logs).items() if not isinstance(log, str)}
            graph.outputs = {n: recorder.value(log) for n, log in recording.logs.items() if torch.is_tensor(log)}
            if random_state is not None:
                recording.random_state = self.generator.get_rng_state(), [v.value.clone() for v in self.seed_states]
        recording.given |= recorder.drawn | {
            value: keras_internals.raw_value(v) for value, v in graph.variables.items()
        }
        counters = set(map(id, self._counters))
        graph.counters = {value: v for value, v in graph.variables.items() if id(v) in counters}
        graph.variables = {value: v for value, v in graph.variables.items() if id(v) not in counters}
        return recording

    def _lent(self, recorder: Recorder) -> contextlib.ExitStack:
        """Returns a scope in which the model is set up as for a client, but its optimizer only leaves a marker."""

        def mark(*args: Any, **kwargs: Any) -> None:
            if len(args) + len(kwargs) == 1:  # it was built for all that the model trains
                args = (*args, *kwargs.values(), self.model.trainable_weights)
                kwargs = {}
            pairs = [(g, v) for g, v in keras_internals.applied_pairs(*args, **kwargs) if g is not None]
            if not pairs:
                raise HiddenUpdate("No gradients provided for any variable")
            if pairs := [(keras.ops.convert_to_tensor(g), v) for g, v in pairs if id(v) not in self._left_alone]:
                recorder.update(pairs)

        scope, swap = contextlib.ExitStack(), keras_internals.attributes
        for module in self._modules:
            scope.callback(vars(module).__setitem__, "training", module.training)
            vars(module)["training"] = self.training
        for name, held in self._held.items():
            scope.enter_context(swap(held, apply=functools.partial(_refuse, name)))
        if self._optimizer is not None:
            scope.enter_context(swap(self._optimizer, apply=mark))
            scope.enter_context(swap(self.model, optimizer=self._optimizer))
        scope.enter_context(keras_internals.as_global_generator(self._seeds))
        scope.enter_context(rates_of_copies(self._pairs))
        scope.enter_context(torch.set_grad_enabled(self.training))
        return scope


def _refuse(name: str, *_: Any, **__: Any) -> None:
    if name == "optimizer":
        raise HiddenUpdate("it applies gradients other than through model.optimizer")
    raise HiddenUpdate(f"the step uses the optimizer {name!r} and not model.optimizer")
