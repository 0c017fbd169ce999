"""Compiles a Keras model into a program for clients, on PyTorch."""

from keras_fed.backends.common import tracing
from keras_fed.backends.common.compiler import LoopChoice
from keras_fed.backends.torch.loops.compact_loop import CompactLoop
from keras_fed.backends.torch.loops.plain_step import TorchStep, runs_eagerly
from keras_fed.backends.torch.sparsity.analysis import analyse
from keras_fed.backends.torch.sparsity.row_finder import RecordedRowFinder

__all__ = ["accepts", "compile_program", "is_misfit", "plan_without_data", "runs_eagerly"]


def is_misfit(error: BaseException) -> bool:
    """Returns whether an error from a client's step means that its data does not fit the model."""
    return tracing.is_rejection(error, (ValueError, IndexError, RuntimeError))


_CHOICE = LoopChoice(
    plain_step=TorchStep,
    analyse=analyse,
    finder=RecordedRowFinder,
    loop=CompactLoop,
)
accepts, compile_program, plan_without_data = _CHOICE.accepts, _CHOICE.compile_program, _CHOICE.plan_without_data
