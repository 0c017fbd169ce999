"""Serves a run's final model in pieces when the store closes. `worker/final_fetch.py` is the other side."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from keras_fed import keras_internals
from keras_fed.client.state import NO_STATE, ClientState
from keras_fed.client.trainer_cache import TrainerCache
from keras_fed.engines.http.protocol import tasks
from keras_fed.engines.http.protocol.adapted_layers import AdaptedLayers
from keras_fed.engines.http.protocol.joining import ExpectedWorker
from keras_fed.engines.http.protocol.offers import Offer
from keras_fed.engines.http.protocol.wire import Message, Refusal, malformed
from keras_fed.inspection import description

PIECE_BYTES = 2**22


@dataclasses.dataclass(eq=False)
class FinalModel:
    """Serves the weights that the server's model has when the store closes.

    Attributes:
        states: The version of each client's state that goes with those weights.
        expected: What the run expects of a worker.
        first_round: The first round that the run has trained on this store.
        offer: The run as it was offered to standing sites when it last trained, or was published.
        trained_by: The clients that its `fit` was given.
    """

    cache: TrainerCache
    states: Mapping[Any, ClientState] = dataclasses.field(default_factory=dict)
    expected: ExpectedWorker = dataclasses.field(default_factory=ExpectedWorker)
    first_round: int | None = None
    offer: Offer | None = None
    trained_by: set[str] = dataclasses.field(default_factory=set)

    @functools.cached_property
    def adapted(self) -> AdaptedLayers:
        """The adapted layers. Workers compare only vocabularies, since the compile settings no longer matter."""
        model = self.cache.model
        return AdaptedLayers.of(model, {"vocabularies": description.of(model)["vocabularies"]})

    def outline(self, client: str, places: Collection[Any]) -> Message:
        """Returns what a worker must know before it fetches pieces: the shapes, and what is frozen or local.

        It has the order of columns only for the worker's own `places`, so another worker's names cannot bloat it.
        """
        model = self.cache.model
        if not model.built:
            raise Refusal(409, "no_model", "The store has closed without a model that is built.")
        fields = {
            "run": self.cache.config.run.id,
            "run_name": self.cache.config.run.name,
            "shapes": [list(weight.shape) for weight in keras_internals.weights(model)],
            **tasks.frozen_of(model),
            "local": sorted(self.cache.config.local(model)),
            "names": {place: order for place, order in self.cache.adapter.names.items() if place in places},
            "local_version": self.states.get(client, NO_STATE).version,
        }
        return Message(fields)

    def piece(self, message: Message) -> Message:
        """Returns as many rows of a weight from `start` on as fit into a piece, and at least one."""
        weights = keras_internals.weights(self.cache.model)
        position, start = message.field("weight", int), message.field("start", int)
        if position not in range(len(weights)):
            raise malformed(f"{position!r:.30} is not the position of a weight")
        values = np.atleast_1d(self.cache.read(weights[position]))
        if start not in range(len(values)):
            raise malformed(f"'start' must be from 0 to {len(values) - 1}")
        count = max(1, PIECE_BYTES * len(values) // max(values.nbytes, 1))
        return Message({}, {"values": values[start : start + count]})

    def continues(self, other: FinalModel) -> bool:
        """Returns whether this is the other's run, resumed from a checkpoint that the other has written."""
        if self.first_round is None or other.first_round is None:
            return False
        return self.cache.config.run.id == other.cache.config.run.id and self.first_round > other.first_round


class FinalChoice:
    """Chooses the run whose model the sites get, from those that have used a store.

    That is the one that is published, or else the only one that has trained. If none has, it is the only one that
    has given any task. Unless one is published, a standing site gets the model of each run that it was to train.

    Attributes:
        of_sites: The runs that have trained with standing sites, in the order of their last `fit`.
    """

    def __init__(self) -> None:
        self.published: FinalModel | None = None
        self.is_used = self._has_trained = False
        self._only: FinalModel | None = None
        self.of_sites: list[FinalModel] = []

    def note(self, final: FinalModel, trained: bool) -> None:
        if not self.is_used or trained > self._has_trained:
            self.is_used, self._has_trained, self._only = True, trained, final
        elif trained == self._has_trained and self._only not in (None, final):
            self._only = final if self._only and final.continues(self._only) else None

    @property
    def chosen(self) -> FinalModel | None:
        return self.published or self._only

    def keep_for_sites(self, final: FinalModel) -> list[FinalModel]:
        """Keeps a run that has just trained. Drops and returns those whose weights it has overwritten."""
        trained = set(map(id, final.cache.model.trainable_weights))
        others = [each for each in self.of_sites if each is not final]
        lost = [each for each in others if not trained.isdisjoint(map(id, each.cache.model.weights))]
        self.of_sites = [*(each for each in others if each not in lost), final]
        return lost

    def for_site(self, client: str) -> list[FinalModel]:
        """Returns the models that a standing site gets."""
        return [self.published] if self.published else [f for f in self.of_sites if client in f.trained_by]

    def why_none(self) -> str:
        if not self.is_used:
            return "The store has closed without a run."
        return "The store has served several runs. To say whose model the sites get, call store.publish(fed) there."
