"""What a store allows."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Limits:
    """The arguments of `TaskStore` that bound what a worker can make it do."""

    deadline: float
    body_bytes: int
    rows: int
    examples: int
    requests_per_second: float
