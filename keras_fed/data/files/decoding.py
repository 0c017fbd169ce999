"""A text file's contents as UTF-8, whatever it was packed and encoded in."""

import gzip
import math
import pathlib
import zlib
from typing import Any

import charset_normalizer

from keras_fed.errors import DataError

MAX_LINE_BYTES = 2**24
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_32", "cp1252", "utf_16_le", "utf_16_be"]  # the likelier first
_NOT_TEXT = (b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0")


def read_as_utf8(path: pathlib.Path, encoding: str | None) -> bytes:
    data = _unpacked(path)
    if data.startswith(_NOT_TEXT):
        raise DataError(
            f"{path} is a spreadsheet, archive or Parquet file, not text. Save it as CSV, or use from_parquet."
        )
    name = encoding or _encoding_of(data)
    try:
        return data.decode(name).removeprefix("\ufeff").encode()
    except UnicodeError as error:
        line = 1 + data.count(b"\n", 0, getattr(error, "start", 0))
        raise DataError(
            f"{path}, line {line}: this is not text in {name}. Save the file as UTF-8, or pass `encoding=`."
        ) from None
    except LookupError:
        raise DataError(f'There is no encoding {name!r}. Pass one such as "utf-8", or leave it out.') from None


def _encoding_of(data: bytes) -> str:
    """Where none fits, UTF-8, whose error then gives the line.

    The library's threshold and ranking are made for prose. They reject a table that is rich in symbols, and take some
    short ones for Chinese in UTF-16. So it only lists the encodings that fit, and the likeliest is taken.
    """
    matches = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    tables = [match.encoding for match in matches if _is_table(str(match), match.encoding)]
    return min(tables, key=_ENCODINGS.index, default="utf_8")


def _is_table(text: str, encoding: str) -> bool:
    """Most bytes also decode wrongly: UTF-16 to letters between NULs, and anything else, as UTF-16, to one line."""
    if encoding in ("utf_16_le", "utf_16_be"):
        return "\n" in text or "\r" in text
    start = text[:200]
    return 4 * start.count("\0") <= len(start)


def _unpacked(path: pathlib.Path) -> bytes:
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
