"""Compiles a Keras model into a program for clients, from a trace that serves batches of any size if there is one."""

from __future__ import annotations

import dataclasses
import functools

import keras
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.backends.common import dense_tables
from keras_fed.backends.common.compiler import LoopChoice, Sample
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.common.tracing import Untraceable
from keras_fed.backends.config import Config
from keras_fed.backends.contract import Program
from keras_fed.backends.tensorflow import batches, probes
from keras_fed.backends.tensorflow.loops.compiled_loop import CompiledLoop
from keras_fed.backends.tensorflow.loops.plain_step import GraphStep, runs_eagerly
from keras_fed.backends.tensorflow.loops.sized_loop import SizedLoop
from keras_fed.backends.tensorflow.misfits import is_misfit
from keras_fed.backends.tensorflow.sparsity.analysis import GraphAnalysis
from keras_fed.backends.tensorflow.sparsity.row_finder import GraphRowFinder
from keras_fed.backends.tensorflow.tracing import metrics, trace
from keras_fed.data.batches.signature import Signature
from keras_fed.keras_internals import preprocessing

__all__ = ["accepts", "compile_program", "is_misfit", "plan_without_data", "runs_eagerly"]


class _GraphChoice(LoopChoice):
    """The choice of loop for traces that need no sample, and that build the model themselves."""

    def _call(self, model: keras.Model, signature: Signature) -> None:
        specs = batches.tensor_specs(signature)
        if preprocessing.has_unbuilt_normalization(model):  # which Keras would build with the tensors of a trace
            with probes.standing_in(model):
                probes.output_lengths(model, signature, {})

        def call(*parts: tf.Tensor) -> None:
            model(keras.utils.unpack_x_y_sample_weight(batches.assemble(signature, parts))[0])

        if runs_eagerly(model):
            call(*(tf.zeros([size or 1 for size in spec.shape], spec.dtype) for spec in specs))
        else:
            tf.function(call, autograph=keras_internals.AUTOGRAPH).get_concrete_function(*specs)

    def _prepare(self, model: keras.Model, signature: Signature, sample: Sample) -> None:
        return None

    def _traced_program(self, plan: ModelPlan) -> Program:
        state, plain_numbers = metrics.of_step(plan.model, plan.step)
        if not plan.why_plain:
            return Program(plan, state, functools.partial(self.loop, plan, state, plain_numbers), self.finder)
        of_size = functools.partial(self._analysed, plan.model, plan.config, plan.signature, plan.training, None)
        return Program(plan, state, functools.partial(SizedLoop, plan, state, plain_numbers, of_size), self.finder)

    def _untraced(
        self, model: keras.Model, config: Config, signature: Signature, training: bool, size: int | None, error: str
    ) -> tuple[ModelPlan | None, str]:
        """Traces a step that needs to know the size of its batch for `size`, if that keeps a large table sparse."""
        why_plain = f"the step could not be traced for batches of any size ({error})"
        if size is None or (model.built and not dense_tables.has_sizeable_weight(model)):
            return None, why_plain
        try:
            plan = self._analysed(model, config, signature, training, None, size)
        except Untraceable:
            return None, why_plain
        large = any(weight.sparse and weight.bytes >= dense_tables.SIZEABLE for weight in plan.weights)
        if not large or any(table.drawn for table in plan.tables):  # draws of ids could not go on from size to size
            return None, why_plain
        return dataclasses.replace(plan, why_plain=why_plain), why_plain


def _analyse(
    model: keras.Model, signature: Signature, training: bool, config: Config, size: int | None
) -> GraphAnalysis:
    with preprocessing.local_moments(model, config.local):
        return GraphAnalysis(trace.trace(model, signature, training, functools.partial(config.trains, model), size))


_CHOICE = _GraphChoice(GraphStep, _analyse, GraphRowFinder, CompiledLoop)
accepts, compile_program, plan_without_data = _CHOICE.accepts, _CHOICE.compile_program, _CHOICE.plan_without_data
