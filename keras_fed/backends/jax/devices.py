"""Tells where JAX computes. `variables_contract.Devices` describes the functions."""

import jax

from keras_fed.backends.common import single_copy

of, scope, apart, first_copies = single_copy.of, single_copy.scope, single_copy.apart, single_copy.first_copies
is_distributed, mirror = single_copy.is_distributed, single_copy.mirror


def has_accelerator() -> bool:
    return jax.default_backend() != "cpu"
