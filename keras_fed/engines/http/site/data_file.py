"""A site's data file, which is read again when it has changed."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Collection
from typing import Any

import numpy as np

from keras_fed.data.clients import Clients
from keras_fed.data.columns import NamedArray
from keras_fed.data.examples import NamedColumns
from keras_fed.data.names import folded
from keras_fed.data.statistics.flat_columns import Columns
from keras_fed.engines.http.site.settings import DataSettings
from keras_fed.errors import ArgumentError, DataError, MissingFileError, suggestion

_GOLDEN = (5**0.5 - 1) / 2
_SETTLED = 1.0  # seconds for which a file must not have changed, since it may still be being copied
_OF_CSV = "delimiter", "decimal", "encoding", "names", "na_values"


@dataclasses.dataclass(frozen=True)
class SiteData:
    """The content of a site's file.

    Attributes:
        table: All its columns, the labels included.
        held_out: Marks the rows for validation.
    """

    table: NamedColumns
    labels: list[str]
    held_out: np.ndarray

    @property
    def features(self) -> list[str]:
        return [name for name in self.table if name not in self.labels]

    def columns(self, part: str) -> Columns:
        """Returns the columns of the "data" or the "validation_data"."""
        rows = self.held_out == (part == "validation_data")
        return {name: self.table[name][rows] for name in (*self.features, *self.labels)}

    def clients(self, part: str, features: Collection[str], labels: Any) -> Clients:
        """Returns one part as a single client, as `Clients.from_csv` would give it, with only these features.

        Args:
            labels: A list of the names of the columns that make up `y`, or a dict or tuple of such lists by output.
        """
        columns = self.columns(part)

        def joined(names: Any) -> Any:
            if not isinstance(names, list):
                return (
                    {key: joined(own) for key, own in names.items()}
                    if isinstance(names, dict)
                    else tuple(map(joined, names))
                )
            return NamedArray.of(
                np.column_stack([columns[n] for n in names]) if names[1:] else columns[names[0]], names
            )

        x = NamedColumns({name: columns[name] for name in features}, None, self.table.spellings)
        return Clients({0: (x, joined(labels))})

    def gaps(self, names: Collection[str]) -> dict[str, int]:
        """Returns the number of gaps in each of these columns that has any. Empty text is a gap only in a label."""
        counts = {}
        for name in names:
            if (column := self.table[name]).dtype.kind == "f":
                counts[name] = int((~np.isfinite(column)).sum())
            elif name in self.labels and column.dtype == object:
                counts[name] = int((column == "").sum())
        return {name: count for name, count in counts.items() if count}


class DataFile:
    """Reads the file that `[data]` names."""

    def __init__(self, settings: DataSettings) -> None:
        self._settings, self._last = settings, dict[Any, SiteData]()

    def stamp(self) -> tuple[int, ...] | None:
        """Returns a value that changes with the file."""
        try:
            status = self._settings.path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size

    def current(self) -> SiteData:
        """Returns what the file holds now."""
        stamp = self.stamp()
        while stamp not in self._last:
            if stamp is None or not self._settings.path.is_file():
                raise MissingFileError(f"data.path: there is no file at {str(self._settings.path)!r}.")
            time.sleep(min(max(stamp[1] / 1e9 + _SETTLED - time.time(), 0), _SETTLED))
            if stamp == self.stamp():
                self._last = {stamp: self._read()}
            stamp = self.stamp()
        return self._last[stamp]

    def _read(self) -> SiteData:
        settings = self._settings
        wanted = [settings.label] if isinstance(settings.label, str) else settings.label
        chosen = None if settings.columns is None else list(dict.fromkeys([*settings.columns, *wanted]))
        options = {name: value for name in _OF_CSV if (value := getattr(settings, name)) is not None}
        is_parquet = settings.path.suffix.lower() in (".parquet", ".pq")
        for name in options if is_parquet else ():
            raise ArgumentError(f"data.{name}: it is for text files, and {settings.path.name!r} is Parquet. Remove it.")
        # The labels are read as features, since those may have gaps.
        read: Any = Clients.from_parquet if is_parquet else Clients.from_csv
        try:
            found = list(read(settings.path, columns=chosen, dtypes=settings.dtypes, **options).values())
        except (ArgumentError, DataError) as error:
            raise type(error)(f"[data]: {error}") from None
        table = found[0][0] if found else NamedColumns()
        if not (count := len(next(iter(table.values()), ()))):
            raise DataError(f"data.path: {str(settings.path)!r} has no rows.")
        by_key = {folded(name): name for name in table} | {name: name for name in table}
        for name in (name for name in wanted if name not in by_key and folded(name) not in by_key):
            raise DataError(f"data.label: the file has no column {name!r}, but {list(table)}.{suggestion(name, table)}")
        # A row's side depends on its number alone, so rows that are appended move none of the others.
        held_out = np.arange(1, count + 1) * _GOLDEN % 1 < settings.validation
        return SiteData(table, [by_key.get(name) or by_key[folded(name)] for name in wanted], held_out)
