"""The identity of a run."""

import dataclasses
import secrets


@dataclasses.dataclass(eq=False)
class Run:
    """Names a run, so that what outlives a call can say which run it belongs to.

    Resuming from a checkpoint changes both attributes in place. So hold this object, and read them when needed.

    Attributes:
        id: 16 hexadecimal digits, which stay the same through saving, loading and growing.
        name: What people call the run, if it was given a name.
    """

    id: str = dataclasses.field(default_factory=lambda: secrets.token_hex(8))
    name: str | None = None
