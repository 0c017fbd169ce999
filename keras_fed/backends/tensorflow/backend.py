"""The TensorFlow backend as the contract describes it."""

from keras_fed.backends.contract import Backend
from keras_fed.backends.tensorflow import probes, variables

BACKEND = Backend(variables, probes)
