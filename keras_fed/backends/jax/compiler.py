"""Compiles a Keras model into a program for clients, on JAX."""

from keras_fed.backends.common import tracing
from keras_fed.backends.common.compiler import LoopChoice
from keras_fed.backends.jax.loops.compiled_loop import JaxLoop
from keras_fed.backends.jax.loops.plain_step import JaxStep, runs_eagerly
from keras_fed.backends.jax.sparsity.row_finder import JaxprRowFinder
from keras_fed.backends.jax.tracing.trace import analyse

__all__ = ["accepts", "compile_program", "is_misfit", "plan_without_data", "runs_eagerly"]


def is_misfit(error: BaseException) -> bool:
    """Returns whether an error from a client's step means that its data does not fit the model."""
    return tracing.is_rejection(error, (ValueError, TypeError, IndexError))


_CHOICE = LoopChoice(
    plain_step=JaxStep,
    analyse=analyse,
    finder=JaxprRowFinder,
    loop=JaxLoop,
)
accepts, compile_program, plan_without_data = _CHOICE.accepts, _CHOICE.compile_program, _CHOICE.plan_without_data
