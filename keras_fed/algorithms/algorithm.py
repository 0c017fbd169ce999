"""The base class of algorithms, and what its methods are given."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from keras_fed.core.plan import Weight
from keras_fed.core.update import Update
from keras_fed.errors import ArgumentError
from keras_fed.keras_internals.operations import ops
from keras_fed.plumbing import checks

Tensors = dict[int, Any]  # by the position of a weight in `model.weights`

_ROUTES = ("down", "up", "client", "server")


@dataclasses.dataclass(frozen=True)
class Payload:
    """Declares a value that an algorithm needs beside the weights. Every payload starts as zeros.

    Args:
        route: `"down"` is kept by the server and sent to clients. `"up"` is sent by each client and averaged.
            `"client"` stays with each client from round to round, and `"server"` stays on the server.
        shape: The shape of one float32 array, such as `()`. By default the payload is a dict like the weights.
        weighting: Whether clients count by their `"examples"` or are `"uniform"`. An `"up"` payload goes by examples by
            default, and one with `mean_of` is weighted as the aggregation rule weights clients.
        mean_of: For `"down"`, the name of a `"client"` payload. The library then keeps this one as the mean of that
            over the population. If a client leaves or loses its state, both start again from zeros.
    """

    route: str
    shape: tuple[int, ...] | None = None
    weighting: str | None = None
    mean_of: str | None = None

    def __post_init__(self) -> None:
        if self.route not in _ROUTES:
            raise ArgumentError(f"A payload's `route` must be one of {list(_ROUTES)}. Received: {self.route!r}.")
        if not isinstance(self.shape, tuple | None):
            raise ArgumentError(f"A payload's `shape` must be a tuple, or None. Received: {self.shape!r}.")
        if self.mean_of is not None and self.route != "down":
            raise ArgumentError(f'Only a "down" payload can have `mean_of`. This one is {self.route!r}.')
        if self.weighting is not None:
            checks.weighting(self.weighting)


@dataclasses.dataclass(frozen=True)
class ClientContext:
    """What an algorithm knows about the client that it runs on. The numbers are float32 tensors.

    Attributes:
        optimizer: This client's copy of the client optimizer, to read settings from.
        round: The round's number, from 0.
        batch_size: In `gradients`, the number of examples in this batch. Elsewhere it is 0.
    """

    optimizer: Any
    round: Any
    batch_size: Any

    @property
    def steps(self) -> Any:
        """How many steps the optimizer has taken on this client in this round."""
        return ops.cast(self.optimizer.iterations, "float32")

    @property
    def learning_rate(self) -> Any:
        """The client optimizer's rate in this round."""
        return ops.cast(self.optimizer.learning_rate, "float32") * 1  # a copy, since on PyTorch `*=` acts in place


@dataclasses.dataclass(frozen=True)
class ServerContext:
    """What an algorithm knows about a round on the server.

    Attributes:
        round: The round's number, from 0.
        num_clients: How many clients counted in it.
        population: How many clients there are in all.
    """

    round: int
    num_clients: int
    population: int


class Algorithm:
    """The base class of algorithms. By itself it is FedAvg, so override only the methods that you need.

    `begin`, `gradients`, `last_gradients` and `end` run on one client. They are traced into its compiled step, so write
    them with `keras.ops` or the backend's ops. `server_update` runs on the server, with NumPy. Weights, gradients and
    changes are dicts by position in `model.weights`, and `payloads` is a dict by name.

    Attributes:
        moves_unread_rows: Whether the algorithm can move rows of an embedding table that a client does not read. The
            tables that it applies to then travel whole. This is True for a subclass that overrides any method named
            above, until it says otherwise. Say False only if all its results are sums of multiples of the weights,
            gradients and changes that it is given, in which no row meets another.
        plain_sgd: Whether clients use plain SGD at the client optimizer's rate, in place of that optimizer.
    """

    moves_unread_rows = False
    plain_sgd = False

    def __init_subclass__(cls) -> None:
        if "moves_unread_rows" not in vars(cls) and not vars(cls).keys().isdisjoint(HOOKS):
            cls.moves_unread_rows = True

    def payloads(self) -> Mapping[str, Payload]:
        """Declares, by name, the values that travel or are kept beside the weights."""
        return {}

    def applies_to(self, weight: Weight) -> bool:
        """Returns whether the methods below get this trained weight. Any other is trained as under FedAvg."""
        return not weight.local

    def check(self, optimizer: Any, local_epochs: int | None) -> None:
        """Raises, before the first round of a `fit`, if the algorithm cannot work with these client settings.

        `local_epochs` is None if that is a function, or if clients take `local_steps`.
        """

    def begin(self, weights: Tensors, payloads: dict[str, Any], client: ClientContext) -> dict[Any, Any]:
        """Runs before a client's first step. Returns the *carry*: a dict of tensors or dicts, for later methods.

        Args:
            weights: The global weights.
            payloads: The `"down"` and `"client"` payloads.
        """
        return {}

    def gradients(self, gradients: Tensors, weights: Tensors, carry: dict[Any, Any], client: ClientContext) -> Tensors:
        """Runs at each step. Returns the gradients to apply, and may replace the values in `carry`.

        A weight that the result leaves out takes no step.
        """
        return gradients

    def last_gradients(self, carry: dict[Any, Any], client: ClientContext) -> Tensors:
        """Runs after the last batch. Returns the gradients of one more step, or `{}` for none."""
        return {}

    def end(
        self, change: Tensors, carry: dict[Any, Any], payloads: dict[str, Any], client: ClientContext
    ) -> tuple[Tensors, dict[str, Any]]:
        """Runs last on a client. Returns the change to send, with the `"up"` and any new `"client"` payloads.

        Args:
            change: The client's weights now, less the global weights.
            payloads: The same payloads that `begin` got.
        """
        return change, {}

    def server_update(
        self, change: Update, payloads: dict[str, Any], server: ServerContext
    ) -> tuple[Update, dict[str, Any]]:
        """Returns the change for the server optimizer, with any new `"down"` and `"server"` payloads.

        Args:
            change: The clients' changes, aggregated.
            payloads: The `"down"` and `"server"` payloads, and the average of each `"up"` payload.
        """
        return change, {}


HOOKS = ("begin", "gradients", "last_gradients", "end", "server_update")


def overrides(algorithm: Algorithm, *methods: str) -> bool:
    """Returns whether the algorithm's class overrides any of these methods."""
    return any(getattr(type(algorithm), name) is not getattr(Algorithm, name) for name in methods)
