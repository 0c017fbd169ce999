"""Makes what Keras's seed generators draw depend on the client's seed alone."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_fed import keras_internals


def seed_states(model: keras.Model, others: Sequence[Any] = ()) -> list[Any]:
    """Returns the state variables of the seed generators, in an order that is the same however the model is run.

    Args:
        others: More variables of a step. They include generators that the model does not list, such as Keras's global
            one and any in a closure.
    """
    variables = keras_internals.distinct([*keras_internals.model_variables(model), *others])
    return [keras_internals.storage(v) for v in variables if keras_internals.is_seed_state(v)]


def first_states(states: Sequence[Any], seeds: np.ndarray) -> list[np.ndarray]:
    """Returns, for each generator's state, the value that each client starts from, on JAX and PyTorch.

    They are the top 30 bits of SplitMix64's numbers, which leaves room to count up in any type of 32 bits.
    """
    counts = np.arange(1, 2 * len(states) + 1, dtype=np.uint64).reshape(-1, 1, 2)
    z = np.asarray(seeds).astype(np.uint64)[:, None] + counts * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        z = (z ^ (z >> np.uint64(shift))) * np.uint64(factor)
    return [each.astype(state.dtype) for state, each in zip(states, z >> np.uint64(34), strict=True)]


def reseed(states: Sequence[Any], seed: int) -> None:
    """Gives the generators their `first_states` for one of `PackedBatches.seeds`."""
    for state, value in zip(states, first_states(states, np.array([seed])), strict=True):
        state.assign(value[0])
