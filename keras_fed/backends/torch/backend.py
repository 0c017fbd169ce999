"""The PyTorch backend as the contract describes it."""

from keras_fed.backends.contract import Backend
from keras_fed.backends.torch import devices, processes, steps, variables

BACKEND = Backend(
    compiler=None,  # type: ignore[arg-type]
    variables=variables,
    devices=devices,
    probes=None,  # type: ignore[arg-type]
    steps=steps,
    processes=processes,
    make_batch=None,  # type: ignore[arg-type]
)
