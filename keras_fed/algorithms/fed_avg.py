"""Federated averaging."""

import dataclasses

from keras_fed.algorithms.algorithm import Algorithm


@dataclasses.dataclass(frozen=True)
class FedAvg(Algorithm):
    """FedAvg (McMahan et al., 2017), the default: each client takes a step of its optimizer on every batch."""
