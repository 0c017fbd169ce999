"""What a store allows."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Limits:
    deadline: float
    body_bytes: int
    rows: int
    examples: int
    requests_per_second: float
