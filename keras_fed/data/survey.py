"""Counts clients' examples, labels and lengths without a model, for `describe`, plots and client samplers."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from keras_fed.data import datasets, examples
from keras_fed.data.batches.collation import Collation
from keras_fed.data.info import ExampleInfo, ListInfo, class_numbers
from keras_fed.data.matching.inputs import Inputs

MAX_CLASSES = 1000  # labels with more distinct values are taken for measurements


@dataclasses.dataclass(frozen=True)
class ClientSurvey:
    """The labels and lengths of one client's examples. A sampler takes it in place of an `ExampleInfo`."""

    client: Any
    labels: np.ndarray | None
    lengths: np.ndarray
    round: int = 0

    def __len__(self) -> int:
        return len(self.lengths)

    @classmethod
    def of(cls, client: Any, data: Any, collation: Collation) -> ClientSurvey:
        infos: list[ExampleInfo]
        if datasets.is_dataset(data):
            nests = examples.lists_are_nests([(client, data)])
            infos = [_info(client, batch, nests, is_batch=True) for batch in datasets.batches(client, data)]
        elif collation.collate is not None:
            infos = [ListInfo(collation.single_examples(client, data))]
        else:
            infos = [_info(client, data, examples.Nests())]
        infos = [info for info in infos if len(info)]
        labels = [info.labels for info in infos if info.labels is not None]
        joined = np.concatenate(labels) if len({array.shape[1:] for array in labels}) == 1 else None
        return cls(client, joined, np.concatenate([np.zeros(0, np.int64), *(info.lengths for info in infos)]))

    def class_counts(self) -> dict[Any, int]:
        if self.labels is None or self.labels.ndim > 2:
            return {}
        classes, numbers = class_numbers(self.labels)
        return dict(zip(classes.tolist(), np.bincount(numbers).tolist(), strict=True))


def _info(client: Any, data: Any, nests: examples.Nests, is_batch: bool = False) -> ExampleInfo:
    x, y, weight = examples.unpack(client, examples.with_labels(data))
    x = examples.NamedColumns(dict(x.items())) if examples.is_frame(x) else x
    y = None if isinstance(y, examples.NamedColumns) else y  # an autoencoder's, which has no classes
    inputs = Inputs(None, False, nests, own_step=True)
    if is_batch:  # there is no model to give a hint
        return ExampleInfo(inputs.match(client, (x, y, weight if y is None else None), hint=lambda _: ()))
    return ExampleInfo(inputs.match(client, (x, y)))


def describe(surveys: Iterable[ClientSurvey]) -> Any:
    import pandas as pd

    sizes, longest, cells, classes, classes_per_client = [], 0, 0, set[Any](), []
    for survey in surveys:
        sizes.append(len(survey))
        longest, cells = max(longest, int(survey.lengths.max(initial=0))), cells + int(survey.lengths.sum())
        if len(survey) and len(classes) <= MAX_CLASSES:
            classes_per_client.append(len(counts := survey.class_counts()))
            classes.update(counts)
    facts: dict[str, Any] = {"clients": len(sizes), "empty clients": sizes.count(0), "examples": sum(sizes)}
    if sizes:
        facts |= {"smallest client": min(sizes), "median client": float(np.median(sizes)), "largest client": max(sizes)}
    if 0 < len(classes) <= min(MAX_CLASSES, sum(sizes) - 1):
        facts |= {"classes": len(classes), "median classes per client": float(np.median(classes_per_client))}
    if cells != longest * sum(sizes):
        facts |= {"mean length": round(cells / sum(sizes), 1), "longest example": longest}
    return pd.Series(facts, dtype=object)
