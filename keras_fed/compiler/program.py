"""A Keras model in, a client program out."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import keras

from keras_fed import _backend
from keras_fed.algorithms.algorithm import overrides
from keras_fed.compiler import analysis, diagnostics, metrics, trace
from keras_fed.compiler.analysis import TracedPlan
from keras_fed.compiler.compiled_loop import CompiledLoop
from keras_fed.compiler.config import Config
from keras_fed.compiler.loop import Loop
from keras_fed.compiler.metrics import MetricState
from keras_fed.compiler.plain_loop import PlainLoop, PlainStep, runs_eagerly
from keras_fed.data.batching import ClientBatches, PackedBatches
from keras_fed.data.signature import Signature
from keras_fed.errors import Error, ModelError, gist

T = TypeVar("T")
_EAGER = "run_eagerly is on, which runs the step on whole weights"


@dataclasses.dataclass(eq=False)
class Program:
    """What clients run for one kind of batch. A server whose clients are elsewhere needs only its plan and metrics."""

    plan: TracedPlan
    metrics: MetricState
    _make_loop: Callable[[], Loop]
    last_loop: Loop | None = None  # `loop`, or its form for stacks of clients

    @functools.cached_property
    def loop(self) -> Loop:
        return self._make_loop()


def compile_program(
    model: keras.Model, config: Config, signature: Signature, training: bool, samples: Sequence[ClientBatches]
) -> Program:
    """`samples` are clients whose first batch can be tried, where the step cannot be traced."""
    _check_other_optimizers(model, config)
    why_plain = _EAGER if runs_eagerly(model) else None
    plan = None
    if not why_plain or config.needs_tables:
        try:
            plan = _analyse(model, config, signature, training, why_plain)
        except Error:
            raise
        except Exception as error:
            why_plain = why_plain or f"the step could not be traced for batches of any size ({gist(error)})"
    if plan is not None and plan.step is not None and not plan.why_plain:
        state, plain_numbers = metrics.of_step(model, plan.step)
        return Program(plan, state, functools.partial(CompiledLoop, plan, state, plain_numbers))
    step = PlainStep(model, signature, training, config)
    try:
        logs = on_any(
            samples[:8], lambda c: step.try_out(PackedBatches.pack([c.first_batch()], signature, signature.specs))
        )
    except AllFailed as failed:
        raise diagnostics.explain(samples[0], failed.first) from failed.first
    plan = plan or analysis.without_step(model, signature, training, config, str(why_plain))
    state = metrics.of_model(model, logs)
    return Program(plan, state, functools.partial(PlainLoop, plan, state, step, logs))


def plan_without_data(model: keras.Model, config: Config, signatures: Iterable[Signature]) -> TracedPlan | None:
    """The plan for training on the first of these kinds of batch that the model takes."""
    why_plain = _EAGER if runs_eagerly(model) else None
    for signature in signatures:
        if why_plain and not config.needs_tables:
            return analysis.without_step(model, signature, True, config, why_plain)
        with contextlib.suppress(Exception):
            return _analyse(model, config, signature, True, why_plain)
    return None


def _analyse(
    model: keras.Model, config: Config, signature: Signature, training: bool, why_plain: str | None
) -> TracedPlan:
    step = trace.trace(model, signature, training, functools.partial(config.trains, model))
    for name, optimizer in _backend.other_optimizers(model).items():
        if any(map(step.assigns, _backend.optimizer_variables(optimizer))):
            why_plain = why_plain or f"the step uses the optimizer {name!r} and not model.optimizer"
    return analysis.from_step(model, signature, step, training, config, why_plain)


def _check_other_optimizers(model: keras.Model, config: Config) -> None:
    others = list(_backend.other_optimizers(model))
    if others and (config.only_local or overrides(config.algorithm, "gradients", "last_gradients", "end")):
        what = "reconstruct" if config.only_local else type(config.algorithm).__name__
        raise ModelError(
            f"{what} acts through model.optimizer, but the model also keeps the optimizers {others}. Train with "
            "model.optimizer alone, or use FedAvg."
        )


class AllFailed(Exception):
    """Every client that was tried broke down."""

    def __init__(self, first: Exception) -> None:
        self.first = first


def on_any(group: Sequence[ClientBatches], function: Callable[[ClientBatches], T]) -> T:
    """The result for the first client that does not break down."""
    errors = []
    for client_batches in group:
        try:
            return function(client_batches)
        except Error:
            raise
        except Exception as error:
            errors.append(error)
    raise AllFailed(errors[0])
