"""Finds a text file's delimiter, the names of its columns, and the line at which its rows begin."""

from __future__ import annotations

import csv
import dataclasses
import itertools
import pathlib
import re
from collections.abc import Iterable, Sequence

from keras_fed.data.files import values
from keras_fed.data.files.options import Format
from keras_fed.data.files.sheets import MAX_COLUMNS, ColumnRequest
from keras_fed.data.names import folded
from keras_fed.errors import DataError

UNIT_SEPARATOR = "\x1f"  # stands in for a delimiter that is too long for the parsers
_DELIMITERS = (",", ";", "\t", "|")
_LINES_ABOVE_HEADER = 100


@dataclasses.dataclass(frozen=True)
class FileLayout:
    """The delimiter and column names of one file, and the lines that come before its rows."""

    delimiter: str
    names: list[str]
    lines_above: list[str]  # all that comes before the rows, with the header as the last line if there is one


def find(path: pathlib.Path, all_lines: Iterable[str], request: ColumnRequest, format: Format) -> FileLayout:
    lines = list(itertools.islice(all_lines, _LINES_ABOVE_HEADER))
    filled = [number for number, line in enumerate(lines) if line.strip("".join(_DELIMITERS) + ' "\r\n')]
    if not filled and format.names is None:
        raise DataError(f"{path} is empty. It needs a header with the names of its columns, and then rows.")
    delimiters = _delimiters(path, [lines[number] for number in filled], format.delimiter)
    if format.names is not None:
        layout = _with_given_names(path, lines, filled, delimiters, list(format.names))
    else:
        layout = _with_header(path, lines, filled, delimiters, request)
    rows = [_fields(lines[number], layout.delimiter) for number in filled if number >= len(layout.lines_above)]
    if format.names is None:
        _check_header(path, layout, rows, request, format)
    if rows and all(len(row) == len(layout.names) + 1 and not row[-1].strip() for row in rows):
        return dataclasses.replace(layout, names=[*layout.names, ""])  # every row ends in a delimiter
    return layout


def _delimiters(path: pathlib.Path, lines: list[str], given: str | None) -> Sequence[str]:
    """Returns the delimiters to try."""
    if given is None:
        return (*_DELIMITERS, "::") if lines and all("::" in line for line in lines) else _DELIMITERS
    if len(given) > 1 and lines and not any(given in line for line in lines):
        raise DataError(
            f"{path} does not hold the delimiter {given!r}. Pass the very characters that stand between the values, "
            "not a pattern, or leave `delimiter` out."
        )
    return [given]


def _with_header(
    path: pathlib.Path, lines: list[str], filled: list[int], delimiters: Sequence[str], request: ColumnRequest
) -> FileLayout:
    """Finds the layout of a file with a header. That is the line with most wanted names, so titles are skipped."""
    wanted = set(map(folded, request.names()))
    candidates: dict[tuple[int, ...], FileLayout] = {}
    for number, following in itertools.zip_longest(filled, filled[1:]):
        for delimiter in delimiters:
            if lines[number].count(delimiter) >= MAX_COLUMNS:
                request.positions(lines[number].split(delimiter), f"{path}, line {number + 1}")
            fields = _fields(lines[number], delimiter)
            found = len(wanted.intersection(map(folded, fields)))
            has_several = sum(map(bool, fields)) > 1
            fits = following is None or len(fields) in _widths(lines[following:], delimiter)
            rank = found, has_several, fits, -number, len(fields)
            candidates.setdefault(rank, FileLayout(delimiter, fields, lines[: number + 1]))
        if max(candidates)[:3] == (len(wanted), True, True):
            break
    best = candidates[max(candidates)]
    # The true header ranks low if the row below it is short or long.
    if not wanted and any(map(values.is_number, best.names)):
        return _rival_above(best) or best
    return best


def _widths(lines: list[str], delimiter: str) -> set[int]:
    """Returns the numbers of values in the first line and in the first row, which differ at a quoted line break."""
    return {len(_fields(lines[0], delimiter)), len(_fields(lines[0], delimiter, lines[1:]))}


def _rival_above(layout: FileLayout) -> FileLayout | None:
    """Returns the layout whose header is an earlier line with as many names, or None if there is no such line."""
    for number, line in enumerate(layout.lines_above[:-1]):
        fields = _fields(line, layout.delimiter)
        if sum(map(bool, fields)) == sum(map(bool, layout.names)) > 1:
            return FileLayout(layout.delimiter, fields, layout.lines_above[: number + 1])
    return None


def _check_header(
    path: pathlib.Path, layout: FileLayout, rows: list[list[str]], request: ColumnRequest, format: Format
) -> None:
    """Refuses a header that may be a row of data, or that has such rows above it, since those would be lost."""
    where, line = f"{path}, line {len(layout.lines_above)}", layout.lines_above[-1].strip()
    names = [name.strip() for name in layout.names if name.strip()]
    wanted = set(map(folded, request.names()))
    is_named = bool(wanted) and wanted <= set(map(folded, names))
    # A row of numbers may have been split at its decimal commas, or not at all, so try every delimiter at once.
    words = set(re.split(r'[\s,;|:"]+', line.replace(layout.delimiter, " "))) - {"?"} - format.all_na_values()
    words = {word for word in words if not values.is_gap(word)}
    if words and all(map(values.is_number, words)):
        if not _are_numbered_columns(names, is_named, rows):
            raise DataError(
                f"{where} holds only numbers ({line!r:.80}), so it is no header. Add a header, or name the columns "
                "with `names=[...]`. If these numbers are the names, pass them as `names`."
            )
    elif not wanted and (doubt := _doubt(layout, rows)):
        raise DataError(
            f"{where} may be the header or a row of data, since {doubt}. If the file has a header, name one of its "
            "columns, as with `label=` or `columns=`. If it has none, name them all with `names=[...]`."
        )
    if is_named and rows and len(layout.lines_above) > 1:
        above = _fields(layout.lines_above[-2], layout.delimiter)
        kinds = [[values.is_number(field.strip()) for field in fields] for fields in (above, rows[0])]
        if kinds[0] == kinds[1] and sum(kinds[0]) > 1:
            raise DataError(
                f"{where} is the header, but the line above it looks like a row of data "
                f"({layout.lines_above[-2].strip()!r:.80}). Move the header to the top, or delete that line."
            )


def _doubt(layout: FileLayout, rows: list[list[str]]) -> str | None:
    """Returns a reason why the header may be a row of data, or None. It is asked if the user has named no column."""
    for at, name in enumerate(map(str.strip, layout.names)):
        if values.is_value(name):
            return f"it has the value {name!r:.80}"
        if name and any(row != layout.names and row[at:][:1] == [layout.names[at]] for row in rows):
            return f"{name!r:.80} is also a value in its column"
    rival = _rival_above(layout)
    return f"line {len(rival.lines_above)} has as many values" if rival else None


def _are_numbered_columns(names: list[str], is_named: bool, rows: list[list[str]]) -> bool:
    """Returns whether a line of numbers is a header all the same.

    It is if the user asked for those names and they rise, as years do, or if they are pandas's 0, 1, 2 above a row
    without whole numbers.
    """
    if len(names) < 2 or not all(map(values.is_number, names)):
        return False
    if is_named:
        return all(a < b for a, b in itertools.pairwise(float(name.replace(",", ".")) for name in names))
    has_decimals = bool(rows) and not any(field.strip().isdigit() for field in rows[0][-len(names) :])
    return has_decimals and names == [str(at) for at in range(len(names))]


def _with_given_names(
    path: pathlib.Path, lines: list[str], filled: list[int], delimiters: Sequence[str], names: list[str]
) -> FileLayout:
    """Finds the layout for given `names`. The delimiter is the one that splits most lines into that many values."""
    if not filled:
        return FileLayout(delimiters[0], names, [])
    rows = [lines[number] for number in filled]
    widths = {each: [len(_fields(row, each)) for row in rows] for each in delimiters}
    delimiter = max(widths, key=lambda each: (len(names) > 1 and widths[each].count(len(names)), sum(widths[each])))
    rivals = [each for each in widths if set(widths[each]) == {len(names)}]
    if len(names) > 1 and len(rivals) > 1:
        raise DataError(
            f"{path}: both {rivals[0]!r} and {rivals[1]!r} split its lines into {len(names)} values. Say which is "
            "meant with `delimiter=`."
        )
    for number in filled:  # a header that repeats the names is skipped, with the titles above it
        fields = _fields(lines[number], delimiter)
        if list(map(folded, fields)) == list(map(folded, names)):
            return FileLayout(delimiter, names, lines[: number + 1])
        if len(fields) == len(names) and sum(map(bool, fields)) > (len(names) > 1):
            break
    return FileLayout(delimiter, names, lines[: filled[0]])


def _fields(line: str, delimiter: str, lines_below: Iterable[str] = ()) -> list[str]:
    separator = delimiter if len(delimiter) == 1 else UNIT_SEPARATOR
    lines = (each.replace(delimiter, separator) for each in itertools.chain([line], lines_below))
    try:
        fields = next(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    except csv.Error:  # a field of more than 128 kB, which is no name
        return line.split(delimiter)
    return [field.replace(separator, delimiter) for field in fields]
