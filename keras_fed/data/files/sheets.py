"""What the file readers share: finding files, matching column names, and saying where a value stands."""

from __future__ import annotations

import dataclasses
import glob
import os
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from keras_fed.data.examples import folded
from keras_fed.data.grouping import Roles
from keras_fed.errors import ArgumentError, ArgumentTypeError, DataError, MissingFileError, suggestion

MAX_COLUMNS = 50_000


@dataclasses.dataclass(frozen=True)
class Request:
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
        """`object` stands for text."""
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

    def positions(self, header: Sequence[str], where: str) -> dict[str, int]:
        """The columns to read, under the names that they get. Case and spaces around a name do not matter."""
        if len(header) > MAX_COLUMNS:
            raise DataError(
                f"{where}: there are {len(header):,} columns, and the limit is {MAX_COLUMNS:,}. Use sparse data."
            )
        header = [name.strip() for name in header]
        found = {name: _position(name, header, where) for name in self.names()}
        if self.columns is not None:
            return {name: at for name, at in found.items() if name in (*self.columns, *self.roles.required())}
        # A header that has the user's lower-case names in another case has all its names so.
        recased = any(name != header[at] for name, at in found.items()) and all(n == n.lower() for n in found)
        names = {at: name.lower() if recased else name for at, name in enumerate(header) if name}
        names |= {at: name for name, at in found.items()}
        positions = {name: at for at, name in names.items()}
        for at, name in names.items():
            if positions[name] != at:
                raise DataError(f"{where}: two columns are named {name!r}. Rename one, or choose with `columns=`.")
        return positions


def _position(name: str, header: list[str], where: str) -> int:
    matches = [at for at, own in enumerate(header) if own == name]
    matches = matches or [at for at, own in enumerate(header) if folded(own) == folded(name)]
    if not matches:
        raise DataError(
            f"{where}: there is no column {name!r}; the header has {header[:30]}.{suggestion(name, header)} "
            "Name one of these, or add the column."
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


class Pile:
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

    def pieces(self, name: str) -> list[pa.ChunkedArray]:
        """The column in each file."""
        tables = (sheet.table for sheet in self.sheets)
        return [
            t[name if name in t.column_names else list(map(folded, t.column_names)).index(folded(name))] for t in tables
        ]

    def error(self, row: int, name: str, problem: str) -> DataError:
        file = int(np.searchsorted(np.cumsum(self.sizes), row, side="right"))
        sheet = self.sheets[file]
        return DataError(f"{sheet.path}, {sheet.place(row - sum(self.sizes[:file]))}, column {name!r}: {problem}")

    def missing(self, row: int, name: str, role: str) -> DataError:
        what = {"client": "client id", "sample_weight": "sample weight"}.get(role, role)
        return self.error(row, name, f"the {what} is missing. Fill it in, or delete the row.")

    def clients_by_file(self) -> tuple[np.ndarray, list[str]]:
        """For each row the number of its file, and each file's name without its endings."""
        ids = [pathlib.Path(sheet.path.name.removesuffix(".gz")).stem for sheet in self.sheets]
        first: dict[str, Sheet] = {}
        for name, sheet in zip(ids, self.sheets, strict=True):
            if first.setdefault(name, sheet) is not sheet:
                raise DataError(f"{first[name].path} and {sheet.path} would both be client {name!r}. Rename one.")
        return np.repeat(np.arange(len(ids)), self.sizes), ids


def find(path: Any, endings: tuple[str, ...], roles: Roles) -> list[pathlib.Path]:
    """A file, those that match a glob, or those in a folder."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"`path` must be a file, a glob or a folder. Received: {path!r}.")
    place = pathlib.Path(path).expanduser()
    if place.is_file():
        if roles.client is None:
            raise ArgumentError(
                "Name the column of client ids with `client=`. Only a folder or glob can go by file names."
            )
        return [place]
    if place.is_dir():
        files = [file for file in place.iterdir() if file.name.lower().removesuffix(".gz").endswith(endings)]
    else:
        files = [pathlib.Path(name) for name in glob.glob(str(place), recursive=True)]
    files = sorted(file for file in files if file.is_file() and not file.name.startswith((".", "~$")))
    if not files:
        problem = f"holds no file that ends in {', '.join(endings)}" if place.is_dir() else "matches no file"
        raise MissingFileError(f"{place} {problem}. Check the path; the working directory is {pathlib.Path.cwd()}.")
    return files
