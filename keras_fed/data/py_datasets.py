"""A `PyDataset` in memory. This module needs Keras, so it is imported only once a `PyDataset` has been given."""

from typing import Any

import keras


class ReadPyDataset(keras.utils.Sequence):  # the name that `PyDataset` has in both Keras 2 and 3
    """A `PyDataset` whose batches are held in a list."""

    def __init__(self, batches: list[Any], class_names: tuple[str, ...]) -> None:
        super().__init__()
        self._batches, self.class_names = batches, class_names

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int) -> Any:
        return self._batches[index]
