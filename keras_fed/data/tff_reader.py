"""Reads a `ClientData` of TensorFlow Federated, one client at a time."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_fed.backends.tensorflow import tf_internals
from keras_fed.data import pooled
from keras_fed.errors import ArgumentTypeError


@dataclasses.dataclass(frozen=True)
class ClientDataReader:
    """The function that loads one client of a `ClientData`."""

    source: Any
    label: str | None
    columns: Sequence[str] | None
    batched: bool | None

    def __post_init__(self) -> None:
        if not hasattr(self.source, "create_tf_dataset_for_client"):
            hint = " load_data() returns a pair of them." * isinstance(self.source, tuple)
            raise ArgumentTypeError(
                "`client_data` must be a tff.simulation.datasets.ClientData. Received: "
                f"{type(self.source).__name__}.{hint}"
            )

    def __call__(self, client: Any) -> Any:
        dataset = self.source.create_tf_dataset_for_client(client)
        spec = dataset.element_spec
        if isinstance(spec, Mapping) and set(spec) == {"x", "y"} and self.label is None and self.columns is None:
            dataset = dataset.map(lambda element: (element["x"], element["y"]))  # as TFF's own models take it
        batched = tf_internals.was_batched(dataset) if self.batched is None else self.batched
        dataset = pooled.labelled(dataset, None, self.label, self.columns)
        if pooled.is_batched(dataset) if batched is None else batched:
            return dataset
        if dataset.cardinality() != tf.data.INFINITE_CARDINALITY and not list(dataset.take(1)):
            return tf.nest.map_structure(lambda _: np.zeros(0), dataset.element_spec)
        return pooled.read(dataset, None, None, None, batched=False)
