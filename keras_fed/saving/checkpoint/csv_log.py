"""Keeps the file of Keras's CSVLogger correct, with one row per round and each value in its own column.

Left alone, the callback fixes its columns at the first row that it writes, whatever the file's header says.
"""

import contextlib
import csv
import io
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from keras.callbacks import CSVLogger

from keras_fed.errors import ArgumentError
from keras_fed.plumbing import atomic


@contextlib.contextmanager
def continued(callbacks: Sequence[Any], round_index: int) -> Iterator[None]:
    """Makes each CSVLogger append during a resumed fit, after dropping the rows of rounds that will be run again."""
    with contextlib.ExitStack() as stack:
        for logger in callbacks:
            if isinstance(logger, CSVLogger) and (path := pathlib.Path(logger.filename)).is_file():
                records = _records(path)
                # From the end, since the rows of earlier runs may stand before those of this one.
                while records and _round_of(records[-1], logger) >= round_index:
                    records.pop()
                with atomic.file(path) as stream:
                    stream.writelines(records)
                stack.callback(setattr, logger, "append", logger.append)
                logger.append = True
        yield


def match_columns(logger: CSVLogger, logs: Mapping[str, Any]) -> None:
    """Gives the logger the file's columns, and the file a column for each new metric. Call it before each row."""
    path = pathlib.Path(logger.filename)
    if logger.writer is None and path.is_file():
        _adopt_header(logger, path)
    new = [] if logger.keys is None else sorted(logs.keys() - {"epoch", *logger.keys})
    # A subclass may leave out metrics on purpose.
    if new and type(logger).on_epoch_end is CSVLogger.on_epoch_end and path.is_file():
        _add_columns(logger, path, new)


def check(callbacks: Sequence[Any]) -> None:
    """Raises if a logger would append rows to a file whose columns it cannot know."""
    for logger in callbacks:
        if isinstance(logger, CSVLogger) and logger.append and (path := pathlib.Path(logger.filename)).is_file():
            _header(logger, path)


def _header(logger: CSVLogger, path: pathlib.Path) -> list[str] | None:
    """Returns the file's column names, or None if it is empty. Raises if the file is no such log."""
    with open(path, newline="", encoding="utf-8-sig", errors="replace") as stream:
        header = next(csv.reader(stream, delimiter=logger.sep), None)
    if header is not None and header[:1] != ["epoch"]:
        raise ArgumentError(
            f"CSVLogger would append to {str(path)!r}, which does not begin with the header of such a log, so its rows "
            "would not match the columns. Give it the `separator` that the file has, or another file."
        )
    return header


def _adopt_header(logger: CSVLogger, path: pathlib.Path) -> None:
    header = _header(logger, path)
    logger.append_header, logger.keys = header is None, header and header[1:]


def _add_columns(logger: CSVLogger, path: pathlib.Path, names: list[str]) -> None:
    header, *rows = _records(path)
    with atomic.file(path) as stream:
        stream.write(header.rstrip(b"\r\n") + _more_fields(names, logger))
        gaps = _more_fields(["NA"] * len(names), logger)
        stream.writelines(row.rstrip(b"\r\n") + gaps for row in rows)
    keys, append = [*logger.keys, *names], logger.append
    CSVLogger.on_train_end(logger)  # it still has the old file open
    logger.append = True
    CSVLogger.on_train_begin(logger)
    logger.keys, logger.append = keys, append


def _more_fields(fields: list[str], logger: CSVLogger) -> bytes:
    text = io.StringIO()
    csv.writer(text, delimiter=logger.sep).writerow(["", *fields])
    return text.getvalue().encode()


def _records(path: pathlib.Path) -> list[bytes]:
    """Returns the file's rows, without a last one that a kill has cut short. A row can span lines inside quotes."""
    records, pending = [], b""
    for line in path.read_bytes().splitlines(keepends=True):
        pending += line
        if pending.endswith(b"\n") and pending.count(b'"') % 2 == 0:
            records.append(pending)
            pending = b""
    return records


def _round_of(record: bytes, logger: CSVLogger) -> int:
    """Returns the round that a row belongs to, or -1 for the header."""
    first = record.partition(logger.sep.encode())[0].strip()
    return int(first) if first.isdigit() else -1
