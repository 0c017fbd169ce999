"""Parses a delimited text file into columns of strings with pyarrow. After a fault, a slower pass finds its line."""

from __future__ import annotations

import csv
import functools
import io
import itertools
import pathlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from keras_fed.data.files import decoding, layout, totals
from keras_fed.data.files.decoding import MAX_LINE_BYTES
from keras_fed.data.files.layout import UNIT_SEPARATOR
from keras_fed.data.files.options import Format
from keras_fed.data.files.sheets import ColumnRequest, Sheet
from keras_fed.errors import DataError

_GUARD = "\ufdd0"  # a character that Unicode keeps for use inside programs


class TextFile:
    """A text file in memory, whose layout is known."""

    def __init__(self, path: pathlib.Path, request: ColumnRequest, format: Format) -> None:
        self._path, self._request, self._has_names = path, request, format.names is not None
        self._data = decoding.read_as_utf8(path, format.encoding)
        found = layout.find(path, self._lines(), request, format)
        self.delimiter, self._header = found.delimiter, found.names
        self._header_line, self._start = len(found.lines_above), len("".join(found.lines_above).encode())
        self._separator = self.delimiter
        if len(self.delimiter.encode()) > 1:
            self._shorten_delimiter()

    def _shorten_delimiter(self) -> None:
        """Replaces a long delimiter by a control character, since the parsers split at a single byte."""
        rows = self._data[self._start :]
        if UNIT_SEPARATOR.encode() in rows:
            raise DataError(
                f"{self._path} holds the control character {UNIT_SEPARATOR!r}, so it cannot be split at "
                f"{self.delimiter!r}. Remove that character, or save the file with commas."
            )
        self._separator = UNIT_SEPARATOR
        self._data, self._start = rows.replace(self.delimiter.encode(), UNIT_SEPARATOR.encode()), 0

    def _lines(self, start: int = 0) -> io.TextIOWrapper:
        stream = io.BytesIO(self._data)
        stream.seek(start)
        return io.TextIOWrapper(stream, "utf-8", newline="")

    def sheet(self) -> Sheet:
        if self._has_names:
            where, hint = f"{self._path}, with these `names`", ""
        else:
            where, hint = f"{self._path}, line {self._header_line}", " For a file without a header, pass `names=`."
        positions = self._request.positions(self._header, where, hint)
        columns = self._columns()
        filled = functools.reduce(pc.or_, (pc.not_equal(column, "") for column in columns))
        columns = columns if pc.all(filled).as_py() else [column.filter(filled) for column in columns]
        for at, name in enumerate(self._header):
            # An unnamed first column holds row numbers, as pandas and R write them.
            if (
                at
                and not name.strip()
                and self._request.columns is None
                and pc.any(pc.not_equal(columns[at], "")).as_py()
            ):
                raise DataError(
                    f"{where}: column {at + 1} has values but no name. Name it, or choose the others with `columns=`."
                )
        kept = self._examples_among(columns)
        chosen = pa.table({name: columns[at] for name, at in positions.items()})
        if kept is None:
            return Sheet(self._path, chosen, self._place)
        return Sheet(self._path, chosen.take(kept), lambda row: self._place(int(kept[row])))

    def _examples_among(self, columns: list[pa.ChunkedArray]) -> np.ndarray | None:
        """Returns the rows that are neither totals nor repeats of the header, or None if that is all of them."""
        is_header = pc.equal(columns[0], self._header[0].strip())
        for name, column in zip(self._header[1:], columns[1:], strict=True):
            if not pc.any(is_header).as_py():
                break
            is_header = pc.and_(is_header, pc.equal(column, name.strip()))
        rows = np.arange(len(is_header))
        if len(columns) > 1 and pc.any(is_header).as_py():
            rows = rows[~is_header.to_numpy(zero_copy_only=False)]
            columns = [column.take(rows) for column in columns]

        def error(row: int, at: int, problem: str) -> DataError:
            place = self._place(int(rows[row]))
            return DataError(f"{self._path}, {place}, column {self._header[at].strip()!r}: {problem}")

        kept = np.delete(rows, totals.rows_in(columns, error))
        return kept if len(kept) < len(is_header) else None

    def _columns(self) -> list[pa.ChunkedArray]:
        """Returns all values by column, without the spaces around them unless those are inside quotes."""
        has_quotes = b'"' in self._data
        columns = [] if b' "' in self._data else self._parse().columns
        guards = has_quotes and not (columns and all(c.equals(pc.utf8_trim_whitespace(c)) for c in columns))
        if guards:
            self._guard_quoted_spaces()
            columns = self._parse().columns
        if any(pc.any(pc.match_substring(column, end)).as_py() for column in columns for end in "\r\n"):
            self._check_rows()  # pyarrow would take all that follows a stray quote for one value
        if self._separator != self.delimiter:  # a quoted value may hold the delimiter
            columns = [pc.replace_substring(column, self._separator, self.delimiter) for column in columns]
        columns = [pc.utf8_trim_whitespace(column) for column in columns]
        return [pc.utf8_trim(column, _GUARD) for column in columns] if guards else columns

    def _guard_quoted_spaces(self) -> None:
        """Removes spaces outside quotes, and puts `_GUARD` around quoted values whose spaces must survive trimming.

        pyarrow does not say which values were quoted, and takes a quote after a space for a part of the value.
        """
        ends, spaces = re.escape(self._separator) + r"\r\n", " \t".replace(self._separator, "")
        quoted = rf'(?<![^{ends}])[{spaces}]*"([^"]*(?:""[^"]*)*)"[{spaces}]*(?![^{ends}])'

        def guarded(match: re.Match[str]) -> str:
            return f'"{match[1]}"' if match[1] == match[1].strip() else f'"{_GUARD}{match[1]}{_GUARD}"'

        self._data, self._start = re.sub(quoted, guarded, self._data[self._start :].decode()).encode(), 0

    def _parse(self) -> pa.Table:
        names = [str(at) for at in range(len(self._header))]
        body = pa.py_buffer(self._data).slice(self._start)
        if not body.size:
            return pa.table({name: pa.array([], pa.large_string()) for name in names})

        def odd_row(row: Any) -> str:
            return "error" if row.text.replace(self._separator, "").strip(' \t"\x1a') else "skip"

        try:
            return pyarrow.csv.read_csv(
                pa.BufferReader(body),
                pyarrow.csv.ReadOptions(column_names=names, block_size=2 * MAX_LINE_BYTES, use_threads=False),
                pyarrow.csv.ParseOptions(
                    delimiter=self._separator, newlines_in_values=True, invalid_row_handler=odd_row
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), null_values=[]),
            )
        except pa.ArrowInvalid as error:
            self._check_rows()
            if not self._data[self._start :].strip():
                return pa.table({name: pa.array([], pa.large_string()) for name in names})
            raise DataError(f"{self._path} cannot be read ({str(error)[:200]}). Check its quotes.") from None

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yields the rows that are not empty, each with its line number. This is slow, and only serves messages."""
        limit = csv.field_size_limit(MAX_LINE_BYTES)
        reader, line = csv.reader(self._lines(self._start), delimiter=self._separator, strict=True), 0
        try:
            for fields in reader:
                if any(field.strip() for field in fields):
                    yield self._header_line + line + 1, fields
                line = reader.line_num
        except csv.Error as error:
            raise DataError(
                f"{self._path}, line {self._header_line + line + 1}: a quoted value does not end properly ({error}). "
                'Close the quote, and write a quote inside a value as "".'
            ) from None
        finally:
            csv.field_size_limit(limit)

    def _check_rows(self) -> None:
        expected = len(self._header)
        for line, fields in self._rows():
            if len(fields) != expected:
                short = len(fields) < expected
                column = f", column {self._header[len(fields)].strip()!r}" if short else ""
                fix = (
                    "Add the missing values, or delete the row"
                    if short
                    else f"Quote values that hold {self.delimiter!r}"
                )
                source, other_fix = ("`names`", ", or correct `names`") if self._has_names else ("the header", "")
                raise DataError(
                    f"{self._path}, line {line}{column}: the row has {len(fields)} values, but {source} has "
                    f"{expected}. {fix}{other_fix}."
                )

    def _place(self, row: int) -> str:
        return f"line {next(itertools.islice(self._rows(), row, None))[0]}"
