"""Matches a page's data to the model's inputs. The server knows only the data's form, and the page has no model."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from keras_fed import keras_internals
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.client.data_adapter import DataAdapter
from keras_fed.data.batches.signature import Signature
from keras_fed.data.columns import ColumnSpec
from keras_fed.errors import DataError


@dataclasses.dataclass(frozen=True)
class PageData:
    """One form of data that pages have, matched to the model's inputs.

    Attributes:
        signature: The signature that a Python worker would give such data.
        sources: For each column of the signature, the page's own name for it.
    """

    signature: Signature
    sources: dict[str, str]

    @classmethod
    def of(cls, client: str, form: Signature, adapter: DataAdapter) -> PageData:
        """Matches a form by way of one made-up example. Each array is filled with its own number, to be traced back."""
        arrays = {name: _filled(spec, number) for number, (name, spec) in enumerate(form.specs.items(), 1)}
        matched = adapter.matched(client, keras_internals.tree.map_structure(arrays.get, form.structure))
        sources = {}
        for name, column in matched.columns.items():
            if column.values.dtype.kind not in "iuf":
                raise DataError(f"Client {client!r}: {name} is {column.spec()}, and a page has only numbers.")
            sources[name] = list(form.specs)[int(column.values.flat[0]) - 1]
        return cls(matched.signature, sources)

    def columns(self, plan: ModelPlan) -> list[dict[str, Any]]:
        """Tells a page how to make each column of the plan. Sample weights that only other pages have get no source."""
        ids = {name for table in plan.tables for name in table.id_columns}
        described = []
        for name, wanted in plan.signature.specs.items():
            own = self.signature.specs.get(name, wanted).shape
            shape = own if len(own) == len(wanted.shape) else wanted.shape  # the shapes () and (1,) count as the same
            described.append(
                {
                    "source": self.sources.get(name),
                    "kind": wanted.kind,
                    "shape": [size or 1 for size in shape],
                    "whole": wanted.dtype.kind != "f",
                    "ids": name in ids,
                }
            )
        return described


def _filled(spec: ColumnSpec, number: int) -> Any:
    shape = [1, *(size or 1 for size in spec.shape)]
    if spec.kind == "sparse":
        import tensorflow as tf

        return tf.SparseTensor([[0] * len(shape)], np.array([number], spec.dtype), shape)
    return np.full(shape, number, spec.dtype)
