"""The arguments of `from_csv` that say how a file is written."""

import dataclasses
import numbers
from collections.abc import Collection, Mapping
from typing import Any

from keras_fed.errors import ArgumentError, ArgumentTypeError


@dataclasses.dataclass(frozen=True)
class Format:
    """What the user has said about the format of their text files. What is None is detected."""

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    names: Collection[str] | None = None
    na_values: Any = None  # one value, a list of them, or a dict of either by column

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ArgumentError(f'`decimal` must be "." or ",". Received: {self.decimal!r}.')
        if self.delimiter is not None and (
            not isinstance(self.delimiter, str) or not self.delimiter or set(self.delimiter) & set("\r\n")
        ):
            raise ArgumentError(
                f'`delimiter` must be the text between the values, such as ";" or "::". Received: {self.delimiter!r}.'
            )
        if self.names is not None and not _is_list_of_names(self.names):
            raise ArgumentTypeError(
                f'`names` must list a name for each column in order, such as ["user", "item"]. Received: '
                f"{self.names!r:.200}."
            )
        self.all_na_values()

    def na_values_of(self, column: str) -> set[str]:
        return _as_texts(self.na_values.get(column) if isinstance(self.na_values, Mapping) else self.na_values)

    def all_na_values(self) -> set[str]:
        if isinstance(self.na_values, Mapping):
            return set().union(*map(_as_texts, self.na_values.values()))
        return _as_texts(self.na_values)


def _is_list_of_names(names: Any) -> bool:
    if isinstance(names, str | set | frozenset) or not isinstance(names, Collection):
        return False
    return len(names) > 0 and all(isinstance(name, str) for name in names)


def _as_texts(given: Any) -> set[str]:
    if given is None:
        return set()
    listed = given if isinstance(given, Collection) and not isinstance(given, str | bytes) else [given]
    if not all(isinstance(value, str | numbers.Real) for value in listed):
        raise ArgumentTypeError(
            f'`na_values` must be a list such as ["?", -999], or a dict of such lists by column. Received: {given!r}.'
        )
    return {str(value).strip() for value in listed}
