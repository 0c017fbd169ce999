"""One delimited text file, as people save it, to columns of strings. pyarrow parses; this finds out how."""

from __future__ import annotations

import codecs
import csv
import functools
import gzip
import io
import itertools
import pathlib
import zlib
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from keras_fed.data.examples import folded
from keras_fed.data.files.sheets import MAX_COLUMNS, Request, Sheet
from keras_fed.errors import DataError

MAX_LINE_BYTES = 2**24
_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 100
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def read(path: pathlib.Path, request: Request, delimiter: str | None, encoding: str | None) -> tuple[Sheet, str]:
    """The sheet, and the file's delimiter."""
    data = _as_utf8(path, _bytes(path), encoding)
    file = _File(path, data, request, delimiter)
    return file.sheet(), file.delimiter


def _bytes(path: pathlib.Path) -> bytes:
    """Refuses an endless line before the rest is read or unpacked."""
    chunks, pending, lines = [], 0, 1
    with path.open("rb") as raw:
        stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        try:
            while chunk := stream.read(2**20):
                ends = [at for at in (chunk.find(b"\n"), chunk.find(b"\r")) if at >= 0]
                if pending + min(ends, default=len(chunk)) > MAX_LINE_BYTES:
                    raise DataError(
                        f"{path}, line {lines}: it is longer than the limit of {MAX_LINE_BYTES >> 20} MB. "
                        "Check that this is a CSV file, with one row per line."
                    )
                pending = len(chunk) - max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) - 1 if ends else pending + len(chunk)
                lines += chunk.count(b"\n") or chunk.count(b"\r")
                chunks.append(chunk)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise DataError(f"{path}: the gzip file is damaged or cut short ({error}). Get it again.") from None
    return b"".join(chunks)


def _as_utf8(path: pathlib.Path, data: bytes, encoding: str | None) -> bytes:
    candidates = [encoding] if encoding else [name for mark, name in _MARKS.items() if data.startswith(mark)][:1]
    head = data[:200]
    if not candidates and 4 * head.count(0) > len(
        head
    ):  # UTF-16 without its mark has a zero byte in every Latin letter
        candidates = ["utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"]
    if data.startswith((b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0")):
        raise DataError(
            f"{path} is a spreadsheet, archive or Parquet file, not text. Save it as CSV, or use from_parquet."
        )
    for name in candidates or ["utf-8", "cp1252"]:
        try:
            return data if name == "utf-8" and data.isascii() else data.decode(name).removeprefix("\ufeff").encode()
        except UnicodeError as error:
            line = 1 + data.count(b"\n", 0, getattr(error, "start", 0))
        except LookupError:
            raise DataError(f'There is no encoding {name!r}. Pass one such as "utf-8", or leave it out.') from None
    raise DataError(f"{path}, line {line}: this is not text in {name}. Save the file as UTF-8, or pass `encoding=`.")


class _File:
    def __init__(self, path: pathlib.Path, data: bytes, request: Request, delimiter: str | None) -> None:
        self._path, self._data, self._request = path, data, request
        self._header_line, self._start, self.delimiter, self._header = self._find_header(delimiter)

    def _lines(self, start: int = 0) -> io.TextIOWrapper:
        stream = io.BytesIO(self._data)
        stream.seek(start)
        return io.TextIOWrapper(stream, "utf-8", newline="")

    def _find_header(self, given: str | None) -> tuple[int, int, str, list[str]]:
        """The line with the most of the wanted names, so that titles and comments above it are passed over."""
        wanted = set(map(folded, self._request.names()))
        lines = list(itertools.islice(self._lines(), _LINES_ABOVE_HEADER))
        filled = [number for number, line in enumerate(lines) if line.strip(_DELIMITERS + ' "\r\n')]
        best = None
        for number, following in itertools.zip_longest(filled, filled[1:]):
            for delimiter in given or _DELIMITERS:
                if lines[number].count(delimiter) >= MAX_COLUMNS:
                    self._request.positions(lines[number].split(delimiter), f"{self._path}, line {number + 1}")
                fields = _fields(lines[number], delimiter)
                fits = following is None or len(_fields(lines[following], delimiter)) == len(fields)
                rank = (
                    len(wanted.intersection(map(folded, fields))),
                    sum(map(bool, fields)) > 1,
                    fits,
                    -number,
                    len(fields),
                )
                if best is None or rank > best[0]:
                    best = rank, number, delimiter, fields
            if best is not None and best[0][:3] == (len(wanted), True, True):
                break
        if best is None:
            raise DataError(f"{self._path} is empty. It needs a header with the names of its columns, and then rows.")
        _, number, delimiter, fields = best
        return number + 1, sum(len(line.encode()) for line in lines[: number + 1]), delimiter, fields

    def sheet(self) -> Sheet:
        positions = self._request.positions(self._header, f"{self._path}, line {self._header_line}")
        table = self._parse()
        columns = [pc.utf8_trim_whitespace(column) for column in table.columns]
        if any(pc.any(pc.match_substring(column, end)).as_py() for column in table.columns for end in "\r\n"):
            self._check_rows()  # pyarrow would take all that follows a stray quote for one value
        filled = functools.reduce(pc.or_, (pc.not_equal(column, "") for column in columns))
        for at, name in enumerate(self._header):
            # An unnamed first column holds row numbers, as pandas and R write them.
            if (
                at
                and not name.strip()
                and self._request.columns is None
                and pc.any(pc.not_equal(columns[at], "")).as_py()
            ):
                raise DataError(
                    f"{self._path}, line {self._header_line}: column {at + 1} has values but no name. "
                    "Name it, or choose the others with `columns=`."
                )
        chosen = pa.table({name: columns[at] for name, at in positions.items()})
        return Sheet(self._path, chosen if pc.all(filled).as_py() else chosen.filter(filled), self._place)

    def _parse(self) -> pa.Table:
        names = [str(at) for at in range(len(self._header))]
        body = pa.py_buffer(self._data).slice(self._start)
        if not body.size:
            return pa.table({name: pa.array([], pa.large_string()) for name in names})

        def odd_row(row: Any) -> str:
            return "error" if row.text.replace(self.delimiter, "").strip(' \t"\x1a') else "skip"

        try:
            return pyarrow.csv.read_csv(
                pa.BufferReader(body),
                pyarrow.csv.ReadOptions(column_names=names, block_size=2 * MAX_LINE_BYTES, use_threads=False),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter, newlines_in_values=True, invalid_row_handler=odd_row
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), null_values=[]),
            )
        except pa.ArrowInvalid as error:
            self._check_rows()
            if not self._data[self._start :].strip():
                return pa.table({name: pa.array([], pa.large_string()) for name in names})
            raise DataError(f"{self._path} cannot be read ({str(error)[:200]}). Check its quotes.") from None

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """The rows that are not empty, each with its line. This is slow, and used only to say where something is."""
        limit = csv.field_size_limit(MAX_LINE_BYTES)
        reader, line = csv.reader(self._lines(self._start), delimiter=self.delimiter, strict=True), 0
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
                raise DataError(
                    f"{self._path}, line {line}{column}: the row has {len(fields)} values, but the header has "
                    f"{expected}. {fix}."
                )

    def _place(self, row: int) -> str:
        return f"line {next(itertools.islice(self._rows(), row, None))[0]}"


def _fields(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:  # a field of more than 128 kB, which is no name
        return line.split(delimiter)
