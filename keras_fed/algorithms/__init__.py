"""What clients do with their gradients, and the server with their changes, for `from_keras(algorithm=)`.

FedAvgM, FedAdam, FedAdagrad and FedYogi are `FedAvg` with that optimizer as the `server_optimizer`.
"""

from keras_fed.algorithms.algorithm import Algorithm, ClientContext, Payload, ServerContext
from keras_fed.algorithms.builtin import FedAvg, FedNova, FedProx, FedSGD, Scaffold, effective_steps, require_sgd
from keras_fed.core.plan import Weight

__all__ = [
    "Algorithm",
    "ClientContext",
    "FedAvg",
    "FedNova",
    "FedProx",
    "FedSGD",
    "Payload",
    "Scaffold",
    "ServerContext",
    "Weight",
    "effective_steps",
    "require_sgd",
]
