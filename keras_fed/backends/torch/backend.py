"""The PyTorch backend as the contract describes it."""

from keras_fed.backends.common.probes.graph_probes import GraphProbes
from keras_fed.backends.contract import Backend
from keras_fed.backends.torch import batches, compiler, devices, probes, processes, steps, variables

BACKEND = Backend(
    compiler=compiler,
    variables=variables,
    devices=devices,
    probes=GraphProbes(probes),
    steps=steps,
    processes=processes,
    make_batch=batches.from_arrays,
)
