"""The base class of update transforms."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_fed.core import hooks, seeds
from keras_fed.core.plan import Weight
from keras_fed.core.update import Change, Key, Update
from keras_fed.errors import ArgumentTypeError, SettingWarning
from keras_fed.plumbing import checks

Message = Mapping[Key, Change]


@dataclasses.dataclass
class TransformContext:
    """Where an update comes from.

    Attributes:
        client: The client's id.
        round: The round's number, from 0.
        weights: A `kf.algorithms.Weight` for each position in `model.weights`.
    """

    client: Any
    round: int
    weights: Sequence[Weight] = dataclasses.field(repr=False)
    _seed: tuple[int, ...] = dataclasses.field(repr=False)

    @functools.cached_property
    def rng(self) -> np.random.Generator:
        """A generator that derives from the run's seed, the round and the client, or is a real worker's secret.

        It is not secret in the run's last transform if that has a `decode` of your own, which may repeat the draws.
        The generator starts afresh each time that keras_fed calls `encode` or `decode`, but not when `encode` calls
        `decode`.
        """
        return seeds.generator(*self._seed, self.round, self.client, "transform")

    def trained(self, update: Message) -> dict[int, Change]:
        """Returns the changes of the weights that an optimizer moves, without moving statistics."""
        return {key: change for key, change in update.items() if isinstance(key, int) and self.weights[key].trained}


class Transform:
    """The base class of update transforms. Subclass it for one that keeps state, or that compresses.

    A plain function `(update, context) -> update` serves for any other. Transforms of several clients can run at once.

    Attributes:
        keeps_state: Set this to False if `encode` returns no state, so that the transform can be used with `privacy`.
    """

    keeps_state = True

    def encode(
        self, update: Update, state: dict[Key, Any], context: TransformContext
    ) -> tuple[Message, dict[Key, Any]]:
        """Runs on the client. Returns the message to send, and the client's state for its next round.

        The message is a dict of numeric arrays or `Rows`, whose keys are positions, names, or `(name, position)`.
        Integers and runs of zeros in it are compressed on the way, without loss.

        Args:
            state: What this client's last call returned, at first `{}`. Return a new dict, and leave this one as it is.
        """
        raise NotImplementedError

    def decode(self, message: Message, context: TransformContext) -> Message:
        """Runs on the server, and turns the message back into an update. By default it is one already."""
        return message


@dataclasses.dataclass(frozen=True)
class FunctionTransform(Transform):
    """A plain function as a `Transform`."""

    function: Callable[[Update, TransformContext], Message]
    keeps_state = False

    def encode(
        self, update: Update, state: dict[Key, Any], context: TransformContext
    ) -> tuple[Message, dict[Key, Any]]:
        return self.function(update, context), state


def as_transform(given: Any) -> Transform:
    return given if isinstance(given, Transform) else FunctionTransform(given)


def checked_transforms(given: Any) -> tuple[Any, ...]:
    """Returns the argument `update_transforms` as a checked tuple. A lone transform counts as a list."""
    transforms = () if given is None else tuple(given) if isinstance(given, list | tuple) else (given,)
    for transform in transforms:
        if not isinstance(transform, Transform):
            checks.function("update_transforms", transform, "(update, context) -> update, or a kf.updates.Transform", 2)
            continue
        hooks.check_spelling(transform)
        if type(transform).encode is Transform.encode:
            raise ArgumentTypeError(f"{type(transform).__name__} needs a method encode(self, update, state, context).")
    for early, late in itertools.pairwise(map(as_transform, transforms)):
        if type(early).decode is not Transform.decode and type(late).decode is Transform.decode:
            warnings.warn(
                f"Only the message of the last update transform travels, so {type(early).__name__} changes the update "
                "but saves no bytes. To save them, put it last.",
                SettingWarning,
                stacklevel=3,
            )
    return transforms
