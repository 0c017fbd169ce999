"""Finds a model's distribution strategy, and works as if there were none."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.saved_model import save_context as _saving


def strategy(made: Any) -> Any:
    """Returns the distribution strategy that a model or an optimizer was made under, or None."""
    found = vars(made).get("_distribute_strategy") or vars(made).get("_distribution_strategy")
    return None if type(found).__name__ == "_DefaultDistributionStrategy" else found


def on_first_replicas() -> contextlib.AbstractContextManager[Any]:
    """Makes a mirrored variable act as its first replica in this thread, as it does while a SavedModel is traced."""
    if _saving.in_save_context():
        return contextlib.nullcontext()
    return _saving.save_context(tf.saved_model.SaveOptions())


@contextlib.contextmanager
def outside_strategy() -> Iterator[None]:
    """Leaves the scope of a distribution strategy for a while, in this thread."""
    graph = tf.compat.v1.get_default_graph()
    stacks = graph._distribution_strategy_stack, graph._variable_creator_stack
    graph._distribution_strategy_stack, graph._variable_creator_stack = [], []
    try:
        yield
    finally:
        graph._distribution_strategy_stack, graph._variable_creator_stack = stacks
