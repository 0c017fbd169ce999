"""The TensorFlow backend as the contract describes it."""

from keras_fed.backends.contract import Backend
from keras_fed.backends.tensorflow import devices, probes, variables

BACKEND = Backend(variables, devices, probes)
