"""The JAX backend as the contract describes it."""

from keras_fed.backends.contract import Backend
from keras_fed.backends.jax import accelerators, batches, compiler, devices, processes, steps, variables

BACKEND = Backend(
    compiler=compiler,
    variables=variables,
    accelerators=accelerators,
    devices=devices,
    probes=None,  # type: ignore[arg-type]
    steps=steps,
    processes=processes,
    make_batch=batches.from_arrays,
)
