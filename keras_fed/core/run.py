"""The identity of a run, and the members by which the lower rooms know a `FederatedModel`."""

from __future__ import annotations

import dataclasses
import pathlib
import re
import secrets
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import keras


@dataclasses.dataclass(eq=False)
class RunIdentity:
    """Names a run, so that what outlives a call can say which run it belongs to.

    Resuming from a checkpoint changes it in place. So hold this object, and read it when needed.

    Attributes:
        id: 16 hexadecimal digits, which stay the same through saving, loading and growing.
        name: What people call the run, if it was given a name.
        model_as_given: How the model was compiled and frozen when the user handed it over. A resumed script is
            compared with this, so that what callbacks have changed since is not taken for a change of the script.
        origin: The digest of the checkpoint that this process loaded the run from, if it did.
        origin_round: The round of that checkpoint.
    """

    id: str = dataclasses.field(default_factory=lambda: secrets.token_hex(8))
    name: str | None = None
    model_as_given: dict[str, dict[str, Any]] | None = None
    origin: str | None = None
    origin_round: int = 0

    @property
    def folder(self) -> pathlib.Path:
        """Where a site keeps the run's files. The server chooses the name, so only harmless characters are kept."""
        return pathlib.Path("runs", re.sub(r"[^\w-]", "_", self.name or self.id)[:60])


class Run(Protocol):
    """The type by which rooms below `model.py` take a `kf.FederatedModel`, which they cannot import."""

    @property
    def model(self) -> keras.Model:
        """The Keras model that was wrapped. It holds the global weights."""

    @property
    def run_id(self) -> str:
        """The id of the run, which is saved with it."""

    @property
    def name(self) -> str | None:
        """The name that `from_keras` was given."""

    @property
    def round(self) -> int:
        """The number of rounds completed, which is also the number of the next."""
