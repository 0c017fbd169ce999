"""The part of the backend contract that answers questions about a model's forward pass."""

from typing import Protocol


class Probes(Protocol):
    """Answers questions about a model's forward pass, without training it."""
