"""The identity of a run."""

import dataclasses
import secrets
from typing import Any


@dataclasses.dataclass(eq=False)
class RunIdentity:
    """Names a run, so that what outlives a call can say which run it belongs to.

    Resuming from a checkpoint changes it in place. So hold this object, and read it when needed.

    Attributes:
        id: 16 hexadecimal digits, which stay the same through saving, loading and growing.
        name: What people call the run, if it was given a name.
        model_as_given: How the model was compiled and frozen when the user handed it over. If a later model is the
            same in that, its maker has changed nothing, whatever callbacks have done since.
        origin: The digest of the checkpoint that this process loaded the run from, if it did.
        origin_round: The round of that checkpoint.
    """

    id: str = dataclasses.field(default_factory=lambda: secrets.token_hex(8))
    name: str | None = None
    model_as_given: dict[str, dict[str, Any]] | None = None
    origin: str | None = None
    origin_round: int = 0
