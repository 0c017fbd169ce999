"""Reads `local_epochs` and `local_steps`, which say how long each client trains in a round."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from keras_fed.core.task import Batching
from keras_fed.data.batches.batching import checked_amount
from keras_fed.errors import ArgumentError
from keras_fed.plumbing import checks

Amount = int | Callable[[int, Any], int]


@dataclasses.dataclass(frozen=True)
class LocalWork:
    """The batching of one `fit`. A function of the user's is called on the server, so it works on every engine.

    Attributes:
        batching: If there is a `function`, this has 1 as its number of epochs or steps.
        function: Gives that number from the round and the client's id.
    """

    batching: Batching
    function: Callable[[int, Any], int] | None = None

    @classmethod
    def of(cls, batching: Batching, local_epochs: Amount, local_steps: Amount | None) -> LocalWork:
        if local_steps is not None and (callable(local_epochs) or local_epochs != 1):
            raise ArgumentError("`local_steps` replaces `local_epochs`. Pass only one of them.")
        name, amount = ("local_epochs", local_epochs) if local_steps is None else ("local_steps", local_steps)
        if callable(amount):
            checks.function(name, amount, "(round_index, client_id) -> a whole number", 2)
        number = 1 if callable(amount) else checked_amount(name, amount)
        epochs, steps = (number, None) if local_steps is None else (1, number)
        return cls(dataclasses.replace(batching, epochs=epochs, steps=steps), amount if callable(amount) else None)

    @property
    def name(self) -> str:
        return "local_epochs" if self.batching.steps is None else "local_steps"

    def in_round(self, index: int, cohort: Sequence[Any]) -> Batching:
        """Returns the batching for one round, with each client's own amount if there is a function."""
        if (function := self.function) is None:
            return self.batching
        amounts = {c: checked_amount(f"{self.name}({index}, {c!r})", function(index, c)) for c in cohort}
        return self.batching.with_amounts(amounts)
