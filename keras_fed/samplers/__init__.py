"""Samplers of the examples within a client, for `fit(sampler=)`, and of clients, for `fit(client_sampler=)`."""

from keras_fed.samplers.across import PoissonClients, RoundRobinClients, UniformClients, WeightedClients
from keras_fed.samplers.within import BucketByLength, ClassBalanced, Random, Sequential, Subset, Weighted

__all__ = [
    "BucketByLength",
    "ClassBalanced",
    "PoissonClients",
    "Random",
    "RoundRobinClients",
    "Sequential",
    "Subset",
    "UniformClients",
    "Weighted",
    "WeightedClients",
]
