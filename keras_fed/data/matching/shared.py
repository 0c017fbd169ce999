"""Ready-made batches in which some inputs belong to all examples together, such as sampled negatives."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from keras_fed.errors import DataError


def batch_size(
    client: Any,
    inputs: Mapping[str, int | None],
    targets: Mapping[str, int | None],
    hint: Callable[[], Collection[int]],
) -> int:
    """Returns the number of examples in a batch whose arrays differ in length.

    Labels and weights, the `targets`, have one entry per example, and so has at least one input. For a batch that has
    no targets, `hint` gives the numbers that are possible.
    """
    counts = set(targets.values()) if targets else set(hint()) & set(inputs.values())
    if len(counts) == 1 and (count := counts.pop()) is not None and count in inputs.values():
        return count
    raise mismatch(
        client,
        {**inputs, **targets},
        "Only inputs can be shared by a batch's examples, and not all of them."
        if targets
        else "If some inputs are shared by the batch's examples, add labels or sample weights, which tell how many "
        "examples there are.",
    )


def mismatch(client: Any, lengths: Mapping[str, int | None], advice: str) -> DataError:
    """Returns the error for a batch whose arrays have lengths that do not go together."""
    found = ", ".join(f"{name} has {length}" for name, length in lengths.items())
    return DataError(
        f"Client {client!r}: every input, label and weight must have the same number of examples, but {found}. Give "
        f"each one entry per example along its first dimension. {advice}"
    )
