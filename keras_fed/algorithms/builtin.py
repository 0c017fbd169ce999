"""The built-in algorithms, and the helpers that they share with users' own."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import keras

from keras_fed.algorithms.algorithm import Algorithm, ClientContext, Payload, ServerContext, Tensors
from keras_fed.core import settings
from keras_fed.core.plan import Weight
from keras_fed.core.update import Update
from keras_fed.errors import ArgumentError
from keras_fed.keras_internals.operations import ops
from keras_fed.keras_internals.optimizers import stock_class
from keras_fed.plumbing import checks

_WIDE = "float64" if keras.backend.backend() == "tensorflow" else "float32"  # the others may have no float64


@dataclasses.dataclass(frozen=True)
class FedAvg(Algorithm):
    """FedAvg (McMahan et al., 2017), the default: each client takes a step of its optimizer on every batch."""


@settings.stores(mu="mu")
@dataclasses.dataclass(frozen=True)
class FedProx(Algorithm):
    """FedProx (Li et al., 2020): adds `mu * (w - global w)` to every gradient, to hold clients near the global weights.

    The reported loss does not include the term. Local weights do not get it.
    """

    mu: float
    moves_unread_rows = False

    def __post_init__(self) -> None:
        checks.number("mu", self.mu, 0, ends="[)")

    def applies_to(self, weight: Weight) -> bool:
        return self.mu > 0 and not weight.local

    def begin(self, weights: Tensors, payloads: dict[str, Any], client: ClientContext) -> dict[Any, Any]:
        return {"global": weights}

    def gradients(self, gradients: Tensors, weights: Tensors, carry: dict[Any, Any], client: ClientContext) -> Tensors:
        return {i: gradient + self.mu * (weights[i] - carry["global"][i]) for i, gradient in gradients.items()}


@dataclasses.dataclass(frozen=True)
class FedSGD(Algorithm):
    """FedSGD (McMahan et al., 2017): each client takes one plain step along the gradient of all its data.

    Of the client optimizer, only the learning rate counts.
    """

    moves_unread_rows = False
    plain_sgd = True

    def applies_to(self, weight: Weight) -> bool:
        return True

    def check(self, optimizer: Any, local_epochs: int | None) -> None:
        if local_epochs != 1:
            raise ArgumentError(
                "FedSGD takes one step on all of a client's data. Leave out `local_epochs` and `local_steps`, or "
                "use FedAvg."
            )

    def begin(self, weights: Tensors, payloads: dict[str, Any], client: ClientContext) -> dict[Any, Any]:
        return {
            "sum": {i: ops.zeros_like(weight) for i, weight in weights.items()},
            "examples": ops.zeros((), _WIDE),
        }

    def gradients(self, gradients: Tensors, weights: Tensors, carry: dict[Any, Any], client: ClientContext) -> Tensors:
        carry["examples"] += ops.cast(client.batch_size, _WIDE)
        for i, gradient in gradients.items():
            carry["sum"][i] += gradient * ops.cast(client.batch_size, gradient.dtype)
        return {}

    def last_gradients(self, carry: dict[Any, Any], client: ClientContext) -> Tensors:
        return {
            i: total / ops.cast(ops.maximum(carry["examples"], 1), total.dtype) for i, total in carry["sum"].items()
        }


@dataclasses.dataclass(frozen=True)
class FedNova(Algorithm):
    """FedNova (Wang et al., 2020): clients send their change per step, and the server multiplies by the mean steps.

    A client that takes more steps than others then has no more say than its examples give it. Clients must use SGD.
    """

    moves_unread_rows = False

    def payloads(self) -> dict[str, Payload]:
        return {"steps": Payload("up", shape=())}

    def check(self, optimizer: Any, local_epochs: int | None) -> None:
        require_sgd(self, optimizer)

    def end(
        self, change: Tensors, carry: dict[Any, Any], payloads: dict[str, Any], client: ClientContext
    ) -> tuple[Tensors, dict[str, Any]]:
        steps = effective_steps(client)
        return {i: change[i] / ops.cast(steps, change[i].dtype) for i in change}, {"steps": steps}

    def server_update(
        self, change: Update, payloads: dict[str, Any], server: ServerContext
    ) -> tuple[Update, dict[str, Any]]:
        return change * payloads["steps"], {}


@settings.stores(correct_tables="correct_tables")
@dataclasses.dataclass(frozen=True)
class Scaffold(Algorithm):
    """SCAFFOLD (Karimireddy et al., 2020, option II): adds `c - c_i` to every gradient, against the drift of clients.

    `c_i` is the mean gradient of client `i` in its last round, and `c` the mean of all `c_i`, weighted as the rule
    weights the clients. Clients must use SGD.

    Args:
        correct_tables: The correction moves rows that a client does not read, so embedding tables travel whole. With
            False they stay sparse, and are not corrected.
    """

    correct_tables: bool = True
    moves_unread_rows = True

    def payloads(self) -> dict[str, Payload]:
        return {"c": Payload("down", mean_of="c_i"), "c_i": Payload("client")}

    def applies_to(self, weight: Weight) -> bool:
        return not weight.local and (self.correct_tables or not weight.is_table)

    def check(self, optimizer: Any, local_epochs: int | None) -> None:
        require_sgd(self, optimizer)

    def begin(self, weights: Tensors, payloads: dict[str, Any], client: ClientContext) -> dict[Any, Any]:
        return {i: payloads["c"][i] - payloads["c_i"][i] for i in weights}

    def gradients(self, gradients: Tensors, weights: Tensors, carry: dict[Any, Any], client: ClientContext) -> Tensors:
        return {i: gradient + carry[i] for i, gradient in gradients.items()}

    def end(
        self, change: Tensors, carry: dict[Any, Any], payloads: dict[str, Any], client: ClientContext
    ) -> tuple[Tensors, dict[str, Any]]:
        per_change = ops.divide_no_nan(-1.0, client.learning_rate * effective_steps(client))
        moved = {i: change[i] * ops.cast(per_change, change[i].dtype) - payloads["c"][i] for i in change}
        return change, {"c_i": {i: payloads["c_i"][i] + moved[i] for i in moved}}


def require_sgd(algorithm: Algorithm, optimizer: Any) -> None:
    """Refuses a client optimizer for which `effective_steps` does not hold. Call it in `Algorithm.check`."""
    if stock_class(optimizer) is not keras.optimizers.SGD or optimizer.use_ema:
        found = type(optimizer).__name__ + " with use_ema" * bool(getattr(optimizer, "use_ema", False))
        raise ArgumentError(
            f"{type(algorithm).__name__} works out a client's gradient from its steps, which holds only for SGD, with "
            f"or without momentum. The client optimizer is {found}. Use keras.optimizers.SGD on the clients."
        )


def effective_steps(client: ClientContext) -> Any:
    """Returns how many steps of plain SGD would go as far as this client's did on a constant gradient.

    It is at least 1. Without momentum it is the number of steps. FedNova's paper calls it the L1 norm of `a`.
    """
    steps, momentum = ops.cast(client.steps, _WIDE), float(client.optimizer.momentum)
    if momentum == 1:
        total = steps * (steps + 1) / 2
    else:
        total = (steps - momentum * _faded(momentum, steps) / (1 - momentum)) / (1 - momentum)
    if client.optimizer.nesterov:
        total = steps + momentum * total
    return ops.maximum(ops.cast(total, "float32"), 1)


def _faded(momentum: float, steps: Any) -> Any:
    """Returns `1 - momentum**steps`: the share of the first gradient that has left the velocity after these steps."""
    if _WIDE == "float32" and momentum > 0:  # the difference would lose the digits that its caller needs
        return -ops.expm1(steps * math.log(momentum))
    return 1 - ops.convert_to_tensor(momentum, _WIDE) ** steps
