"""Reads a text file of any encoding, gzipped or not, as UTF-8."""

import gzip
import pathlib
import re
import zlib
from typing import Any

from keras_fed.errors import ArgumentError, DataError

MAX_LINE_BYTES = 2**24
_NOT_TEXT = (b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0")


def read_as_utf8(path: pathlib.Path, encoding: str | None) -> bytes:
    data = _unpacked(path)
    if data.startswith(_NOT_TEXT):
        raise DataError(
            f"{path} is a spreadsheet, archive or Parquet file, not text. Save it as CSV, or use from_parquet."
        )
    name = encoding or "utf-8"
    try:
        text = data.decode(name)
    except UnicodeDecodeError as error:
        lines = re.split("\r\n?|\n", error.object[: error.start].decode(name, "replace"))
        raise _not_text(path, len(lines), name, error.object[error.start : error.end]) from None
    except (LookupError, TypeError):
        raise ArgumentError(f'There is no encoding {name!r}. Pass one such as "cp1252", or leave it out.') from None
    if re.match("[^\r\n]*\0", text):  # UTF-16 without a mark passes for UTF-8, with a NUL beside each letter
        raise _not_text(path, 1, name, b"\0")
    return text.replace("\ufeff", "").encode()  # files that were joined have a mark each


def _not_text(path: pathlib.Path, line: int, encoding: str, found: bytes) -> DataError:
    return DataError(
        f"{path}, line {line}: {found!r} is not text in {encoding}. Save the file as UTF-8, or name its encoding: "
        'encoding="cp1252" for CSV from Excel or Windows in Western languages, or encoding="utf-16" for "Unicode text".'
    )


def _unpacked(path: pathlib.Path) -> bytes:
    """Returns a file's bytes, unpacked if gzipped. A line that is too long is refused before the rest is read."""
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
