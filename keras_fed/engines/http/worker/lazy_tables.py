"""The former name of `mapped_weights.py`."""

from keras_fed.engines.http.worker.mapped_weights import MappedWeights

Unallocated = MappedWeights
