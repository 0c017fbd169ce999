"""The TensorFlow backend as the contract describes it."""

from keras_fed.backends.contract import Backend
from keras_fed.backends.tensorflow import accelerators, batches, compiler, devices, probes, processes, steps, variables

BACKEND = Backend(compiler, variables, devices, probes, steps, processes, batches.from_arrays, accelerators)
