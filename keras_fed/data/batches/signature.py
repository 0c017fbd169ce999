"""The structure and types of a batch, which is all that a traced step knows about the data."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_fed.data import columns, trees
from keras_fed.data.columns import STRING, ColumnSpec
from keras_fed.errors import DataError

WEIGHT = "sample_weight"


class ArraySpec(NamedTuple):
    """One of the dense arrays that make up a batch. A sparse or ragged column has several."""

    column: str
    dtype: np.dtype  # `STRING` for text
    shape: tuple[int | None, ...]


@dataclasses.dataclass(frozen=True)
class Signature:
    """The form of a batch: how its columns are nested, and the type and shape of each."""

    structure: tuple[Any, Any, Any]  # x, y and sample weight, as nests of column names
    specs: dict[str, ColumnSpec]  # by name: "input 'movie'", "y", ...
    source: Any = dataclasses.field(default=None, compare=False)  # the client that it was taken from

    def __str__(self) -> str:
        return ", ".join(f"{name} is {spec}" for name, spec in self.specs.items())

    def plain(self) -> dict[str, Any]:
        """Returns the signature as the plain data that is stored in checkpoints and sent to workers."""
        return {"structure": self.structure, "specs": {name: _plain(spec) for name, spec in self.specs.items()}}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Signature:
        specs = {
            name: ColumnSpec(**{**spec, "dtype": STRING if spec["dtype"] == "string" else np.dtype(spec["dtype"])})
            for name, spec in plain["specs"].items()
        }
        return cls(plain["structure"], specs)

    def arrays(self) -> list[ArraySpec]:
        """Returns the dense arrays that make up a batch, column by column."""
        return [ArraySpec(name, *array) for name, spec in self.specs.items() for array in spec.arrays()]

    def covering(self, other: Signature) -> Signature:
        """Returns the narrowest signature that fits the data of both, which is `self` if that already does.

        Raises a `DataError` that names both clients if there is none.
        """
        if other == self:
            return self
        client, known = f"Client {other.source!r}", f"client {self.source!r}"
        for name in (self.specs.keys() ^ other.specs.keys()) - {WEIGHT}:
            if name in self.specs:
                raise DataError(f"{client}: {name} is missing, though {known} has it. Give every client the same ones.")
            raise DataError(f"{client}: there is {name}, which {known} lacks. Give every client the same ones.")
        specs = {**other.specs, **self.specs}
        for name in self.specs.keys() & other.specs.keys():
            spec = _covering(self.specs[name], other.specs[name])
            inputs = trees.flatten(self.structure[0])
            fixed = all(self.specs[n].shape == other.specs[n].shape and None not in self.specs[n].shape for n in inputs)
            # Losses broadcast, so labels of another shape for inputs of the same shape would pass in silence.
            if spec is None or (
                fixed and self.source != other.source and _broadcast(self.specs[name], other.specs[name])
            ):
                raise DataError(
                    f"{client}: {name} is {other.specs[name]}, but for {known} it is {self.specs[name]}. "
                    "Give it the same shape and type for every client."
                )
            specs[name] = spec
        weighted = self if WEIGHT in self.specs else other
        result = Signature((*self.structure[:2], weighted.structure[2]), specs, self.source)
        return self if result == self else result


def _plain(spec: ColumnSpec) -> dict[str, Any]:
    """Returns the spec as plain data, without the flags that are not set."""
    fields = {name: value for name, value in spec._asdict().items() if value is not False}
    return {**fields, "dtype": "string" if spec.dtype == STRING else spec.dtype.name}


def _broadcast(one: ColumnSpec, other: ColumnSpec) -> bool:
    """Returns whether one column has a dimension of size 1 where the other has another known size."""
    sizes = zip(one.of_rows().shape, other.of_rows().shape, strict=False)
    return any(a != b and 1 in (a, b) and None not in (a, b) for a, b in sizes)


def _covering(ours: ColumnSpec, theirs: ColumnSpec) -> ColumnSpec | None:
    """Returns the narrowest spec that fits both columns, or None if there is none."""
    if ours.shared or theirs.shared:  # in some batches, a shared input is as long as the others by chance
        rows = _covering(ours.of_rows(), theirs.of_rows())
        return rows and rows.as_shared()
    if {(ours.kind, ours.ragged_rank), (theirs.kind, theirs.ragged_rank)} == {("dense", 0), ("ragged", 1)}:
        # Where the model takes lists without padding, some clients may have theirs as one array.
        ours, theirs = (spec._replace(kind="ragged", ragged_rank=1) for spec in (ours, theirs))
        if not (ours.shape and theirs.shape):
            return None
    if (ours.dtype == STRING) != (theirs.dtype == STRING) or ours.ragged_rank != theirs.ragged_rank:
        return None
    shape = ours.shape
    if {ours.shape, theirs.shape} != {(), (1,)}:
        if len(ours.shape) != len(theirs.shape):
            return None
        shape = tuple(a if a == b else None for a, b in zip(ours.shape, theirs.shape, strict=True))
    dtype = ours.dtype if ours.dtype == theirs.dtype else np.promote_types(ours.dtype, theirs.dtype)
    if dtype.kind == "f" and ours.dtype != theirs.dtype:
        dtype = columns.floatx()
    kind = "sparse" if theirs.kind == "sparse" else ours.kind
    return ColumnSpec(kind, dtype, shape, ours.ragged_rank, never_empty=ours.never_empty or theirs.never_empty)
