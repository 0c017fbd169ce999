"""SCAFFOLD."""

import dataclasses
from typing import Any

import tensorflow as tf

from keras_fed.algorithms.algorithm import Algorithm, ClientContext, Payload, Tensors
from keras_fed.algorithms.sgd import effective_steps, require_sgd
from keras_fed.core.plan import Weight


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
        per_change = tf.math.divide_no_nan(-1.0, client.learning_rate * effective_steps(client))
        moved = {i: change[i] * tf.cast(per_change, change[i].dtype) - payloads["c"][i] for i in change}
        return change, {"c_i": {i: payloads["c_i"][i] + moved[i] for i in moved}}
