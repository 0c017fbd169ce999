"""Tells where JAX runs clients. `variables_contract.Devices` describes the functions.

Each weight has one copy. Clients are spread over all local accelerators, each of which is sent the weights in a round.
"""

import keras

from keras_fed.backends.common import single_copy
from keras_fed.backends.jax import accelerators

scope, apart, first_copies = single_copy.scope, single_copy.apart, single_copy.first_copies
is_distributed, mirror = single_copy.is_distributed, single_copy.mirror


def of(model: keras.Model) -> tuple[str, ...]:
    return single_copy.of(model) or (names if len(names := accelerators.names()) > 1 else ())


def has_accelerator() -> bool:
    return bool(accelerators.names())
