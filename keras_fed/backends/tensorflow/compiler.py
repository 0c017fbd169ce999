"""Compiles a Keras model into a program for clients, and chooses the loop that runs its step."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Sequence

import keras
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.backends.common import dense_tables, diagnostics
from keras_fed.backends.common.plain_loop import PlainLoop
from keras_fed.backends.common.plan import ModelPlan, plan_from_analysis, plan_without_analysis
from keras_fed.backends.config import Config
from keras_fed.backends.contract import Program
from keras_fed.backends.tensorflow import batches
from keras_fed.backends.tensorflow.loops.compiled_loop import CompiledLoop
from keras_fed.backends.tensorflow.loops.plain_step import PlainStep, runs_eagerly
from keras_fed.backends.tensorflow.loops.sized_loop import SizedLoop
from keras_fed.backends.tensorflow.misfits import is_misfit
from keras_fed.backends.tensorflow.sparsity.analysis import GraphAnalysis
from keras_fed.backends.tensorflow.sparsity.row_finder import GraphRowFinder
from keras_fed.backends.tensorflow.tracing import metrics, trace
from keras_fed.backends.tensorflow.tracing.trace import HiddenUpdate, Untraceable
from keras_fed.data.batches.client_batches import ClientBatches
from keras_fed.data.batches.packed_batches import PackedBatches
from keras_fed.data.batches.signature import Signature
from keras_fed.keras_internals import preprocessing
from keras_fed.plumbing.muting import muted

__all__ = ["accepts", "compile_program", "is_misfit", "plan_without_data", "runs_eagerly"]

_EAGER = "run_eagerly is on, which runs the step on whole weights"


def compile_program(
    model: keras.Model, config: Config, signature: Signature, training: bool, samples: Sequence[ClientBatches]
) -> Program:
    """Compiles the model's step into a client program. If tracing fails, the step is tried on a batch of `samples`."""
    plan, why_plain = _plan(model, config, signature, training, int(samples[0].first_batch().size))
    if plan is not None and plan.step is not None and (not plan.why_plain or plan.sparse_tables()):
        state, plain_numbers = metrics.of_step(model, plan.step)
        if not plan.why_plain:
            return Program(plan, state, functools.partial(CompiledLoop, plan, state, plain_numbers), GraphRowFinder)
        of_size = functools.partial(_analyse, model, config, signature, training, None)
        return Program(plan, state, functools.partial(SizedLoop, plan, state, plain_numbers, of_size), GraphRowFinder)
    step = PlainStep(model, signature, training, config)
    try:
        logs = diagnostics.on_any(
            samples[:8], lambda c: step.try_out(PackedBatches.pack([c.first_batch()], signature, signature.specs))
        )
    except diagnostics.AllFailed as failed:
        raise diagnostics.explain(samples[0], failed.first) from failed.first
    plan = plan or plan_without_analysis(model, signature, training, config, str(why_plain))
    dense_tables.check(plan, functools.partial(_plan_of_evaluation, model, config, signature))
    state = metrics.of_model(model, logs)
    return Program(plan, state, functools.partial(PlainLoop, plan, state, step, logs), GraphRowFinder)


def plan_without_data(model: keras.Model, config: Config, signatures: Iterable[Signature]) -> ModelPlan | None:
    """Returns the plan for training on the first of these kinds of batch that the model takes."""
    for signature in signatures:
        if runs_eagerly(model) and not config.needs_tables:
            return plan_without_analysis(model, signature, True, config, _EAGER)
        if (plan := _plan(model, config, signature, True, 1)[0]) is not None:
            return plan
    return None


def _plan(
    model: keras.Model, config: Config, signature: Signature, training: bool, size: int
) -> tuple[ModelPlan | None, str | None]:
    """Returns the plan, or None if the step cannot be traced, and any reason to use the plain loop.

    A step that needs to know the size of its batch is traced for `size`, if that keeps a large table sparse.
    """
    why_plain = _EAGER if runs_eagerly(model) else None
    if why_plain and not config.needs_tables:
        return None, why_plain
    try:
        return _analyse(model, config, signature, training, why_plain), why_plain
    except Untraceable as error:
        may_need_size = not why_plain and not isinstance(error, HiddenUpdate)
        why_plain = why_plain or f"the step could not be traced for batches of any size ({error})"
    if not may_need_size or (model.built and not dense_tables.has_sizeable_weight(model)):
        return None, why_plain
    try:
        plan = _analyse(model, config, signature, training, None, size)
    except Untraceable:
        return None, why_plain
    large = any(weight.sparse and weight.bytes >= dense_tables.SIZEABLE for weight in plan.weights)
    if not large or any(table.drawn for table in plan.tables):  # draws of ids could not go on from size to size
        return None, why_plain
    return dataclasses.replace(plan, why_plain=why_plain), why_plain


def _plan_of_evaluation(model: keras.Model, config: Config, signature: Signature) -> ModelPlan | None:
    try:
        step = trace.trace(model, signature, False, bool)
    except Untraceable:
        return None
    return plan_from_analysis(model, signature, GraphAnalysis(step), False, config)


def _analyse(
    model: keras.Model,
    config: Config,
    signature: Signature,
    training: bool,
    why_plain: str | None,
    size: int | None = None,
) -> ModelPlan:
    with preprocessing.local_moments(model, config.local):
        step = trace.trace(model, signature, training, functools.partial(config.trains, model), size)
    for name, optimizer in keras_internals.other_optimizers(model).items():
        if any(map(step.assigns, keras_internals.optimizer_variables(optimizer))):
            why_plain = why_plain or f"the step uses the optimizer {name!r} and not model.optimizer"
    return plan_from_analysis(model, signature, GraphAnalysis(step), training, config, why_plain)


def accepts(model: keras.Model, signature: Signature) -> bool:
    """Whether the model can be called on these inputs."""
    specs = batches.tensor_specs(signature)

    def call(*parts: tf.Tensor) -> None:
        model(keras.utils.unpack_x_y_sample_weight(batches.assemble(signature, parts))[0])

    with muted():
        try:
            if runs_eagerly(model):
                call(*(tf.zeros([size or 1 for size in spec.shape], spec.dtype) for spec in specs))
            else:
                tf.function(call, autograph=keras_internals.AUTOGRAPH).get_concrete_function(*specs)
        except MemoryError:
            raise
        except Exception:
            return False
    return True
