"""What the file readers share: finding files, matching column names, and saying where a value stands."""

from __future__ import annotations

import collections
import dataclasses
import glob
import os
import pathlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from keras_fed.data.files import partitions
from keras_fed.data.grouping import Roles
from keras_fed.data.names import composed, folded
from keras_fed.errors import ArgumentError, ArgumentTypeError, DataError, MissingFileError, suggestion

MAX_COLUMNS = 50_000


@dataclasses.dataclass(frozen=True)
class ColumnRequest:
    """The columns that the user wants of a file, with their roles and types."""

    roles: Roles
    columns: Sequence[str] | None
    dtypes: Mapping[str, Any]

    def __post_init__(self) -> None:
        if isinstance(self.columns, str) or not isinstance(self.dtypes, Mapping):
            raise ArgumentTypeError('`columns` must be a list of names, and `dtypes` a dict such as {"zip": str}.')
        for name in self.dtypes:
            self.dtype(name)

    def names(self) -> list[str]:
        return list(dict.fromkeys([*(self.columns or ()), *self.roles.required(), *self.dtypes]))

    def dtype(self, name: str) -> np.dtype | None:
        """Returns the dtype that the user gave a column, with `object` for text, or None."""
        given = self.dtypes.get(name)
        try:
            dtype = None if given is None else np.dtype(object if given in (str, "str", "string") else given)
        except TypeError:
            dtype = np.dtype("V")
        if dtype is not None and dtype.kind not in "iufbO":
            raise ArgumentError(
                f'The dtype of column {name!r} must be str, bool or a number type such as "int32". Received: {given!r}.'
            )
        return dtype

    def positions(self, header: Sequence[str], where: str, hint: str = "") -> dict[str, int]:
        """Returns the position of each column to read, by the name that it gets. Case and outer spaces are ignored."""
        if len(header) > MAX_COLUMNS:
            raise DataError(
                f"{where}: there are {len(header):,} columns, and the limit is {MAX_COLUMNS:,}. Use sparse data."
            )
        header = [composed(name.strip()) for name in header]
        alike = collections.defaultdict(list)
        for at, name in enumerate(header):
            alike[folded(name)].append(at)
        found = {name: _position(name, alike[folded(name)], header, where, hint) for name in self.names()}
        if self.columns is not None:
            chosen = {*self.columns, *self.roles.required()}
            return {name: at for name, at in found.items() if name in chosen}
        # A header that has the user's lower-case names in another case has all its names so.
        recased = any(name != header[at] for name, at in found.items()) and all(n == n.lower() for n in found)
        names = {at: name.lower() if recased else name for at, name in enumerate(header) if name}
        names |= {at: name for name, at in found.items()}
        positions = {name: at for at, name in names.items()}
        for at, name in names.items():
            if positions[name] != at:
                raise DataError(f"{where}: two columns are named {name!r}. Rename one, or choose with `columns=`.")
        return positions


def _position(name: str, alike: list[int], header: list[str], where: str, hint: str) -> int:
    """Returns the position of a column: among those whose names are alike, the exact match or else the only one."""
    matches = [at for at in alike if header[at] == name] or alike
    if not matches:
        raise DataError(
            f"{where}: there is no column {name!r}; the header has {header[:30]}.{suggestion(name, header)} "
            f"Name one of these, or add the column.{hint}"
        )
    if len(matches) > 1:
        raise DataError(f"{where}: two columns are named {name!r}. Rename one.")
    return matches[0]


@dataclasses.dataclass(frozen=True)
class Sheet:
    """The chosen columns of one file."""

    path: pathlib.Path
    table: pa.Table
    place: Callable[[int], str]  # says where a row stands in the file


class SheetStack:
    """The rows of several files, one after the other."""

    def __init__(self, sheets: Sequence[Sheet]) -> None:
        self.sheets, self.names = sheets, sheets[0].table.column_names
        self.sizes = [sheet.table.num_rows for sheet in sheets]
        ours = set(map(folded, self.names))
        for sheet in sheets:
            for name in ours ^ set(map(folded, sheet.table.column_names)):
                has, lacks = (sheets[0], sheet) if name in ours else (sheet, sheets[0])
                raise DataError(
                    f"{lacks.path} has no column {name!r}, which {has.path} has. "
                    "Give all files the same columns, or choose those that they share with `columns=`."
                )
        if not sum(self.sizes):
            raise DataError(f"{sheets[0].path}: there are no rows of data.")
        self._columns = [_by_name(sheet.table) for sheet in sheets]

    def pieces(self, name: str) -> list[pa.ChunkedArray]:
        """Returns one column of each file."""
        return [columns[name if name in columns else folded(name)] for columns in self._columns]

    def error(self, row: int, name: str, problem: str) -> DataError:
        """Returns an error that says in which file and line a row stands."""
        file = int(np.searchsorted(np.cumsum(self.sizes), row, side="right"))
        sheet = self.sheets[file]
        return DataError(f"{sheet.path}, {sheet.place(row - sum(self.sizes[:file]))}, column {name!r}: {problem}")

    def missing(self, row: int, name: str, role: str) -> DataError:
        what = {"client": "client id", "sample_weight": "sample weight"}.get(role, role)
        return self.error(row, name, f"the {what} is missing. Fill it in, or delete the row.")

    def clients_by_file(self) -> tuple[np.ndarray, list[str]]:
        """Returns the number of each row's file, and each file's name without its endings."""
        ids = [composed(pathlib.Path(sheet.path.name.removesuffix(".gz")).stem) for sheet in self.sheets]
        first: dict[str, Sheet] = {}
        for name, sheet in zip(ids, self.sheets, strict=True):
            if first.setdefault(name, sheet) is not sheet:
                raise DataError(f"{first[name].path} and {sheet.path} would both be client {name!r}. Rename one.")
        return np.repeat(np.arange(len(ids)), self.sizes), ids


def _by_name(table: pa.Table) -> dict[str, pa.ChunkedArray]:
    """Returns each column under its name, and also under its folded name unless an earlier column has that."""
    columns = dict(zip(table.column_names, table.columns, strict=True))
    for name, column in list(columns.items()):
        columns.setdefault(folded(name), column)
    return columns


def find(path: Any, endings: tuple[str, ...], partitioned: bool = False) -> list[pathlib.Path]:
    """Returns the files that `path` means: one file, a glob's matches, or a folder's, also from its partitions."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"`path` must be a file, a glob or a folder. Received: {path!r}.")
    place = pathlib.Path(path).expanduser()
    if place.is_file():
        return [place]
    if place.is_dir():
        files = _visible(_ending_in(endings, place.iterdir()))
        if partitioned and not files:
            files = _visible(_ending_in(endings, partitions.files_in(place)))
    else:
        files = _visible(map(pathlib.Path, glob.glob(str(place), recursive=True)))
    if not files:
        problem = f"holds no file that ends in {', '.join(endings)}" if place.is_dir() else "matches no file"
        raise MissingFileError(f"{place} {problem}. Check the path; the working directory is {pathlib.Path.cwd()}.")
    return files


def _ending_in(endings: tuple[str, ...], files: Iterable[pathlib.Path]) -> list[pathlib.Path]:
    return [file for file in files if file.name.lower().removesuffix(".gz").endswith(endings)]


def _visible(files: Iterable[pathlib.Path]) -> list[pathlib.Path]:
    """Returns the files in sorted order, without hidden files and Excel's lock files."""
    return sorted(file for file in files if file.is_file() and not file.name.startswith((".", "~$")))
