"""Reads the folders named `column=value` in which Spark, pandas and Arrow keep a partitioned Parquet dataset."""

import pathlib
import re
import urllib.parse
from collections.abc import Sequence

import pyarrow as pa

_NULL = "__HIVE_DEFAULT_PARTITION__"
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")


def files_in(folder: pathlib.Path) -> list[pathlib.Path]:
    """Returns everything in a folder's partitions, at any depth."""
    return [file for part in folder.glob("*=*") if part.is_dir() for file in (*part.iterdir(), *files_in(part))]


def values_of(files: Sequence[pathlib.Path], below: pathlib.Path | None) -> list[dict[str, pa.Scalar]]:
    """Returns for each file the column values that its folders stand for, counting those under `below` if given.

    A column has whole numbers only if that keeps every spelling. Arrow's own inference makes one client of 007 and 7.
    """
    texts = [_texts(file.absolute().parent if below is None else file.parent.relative_to(below)) for file in files]
    textual = {name for found in texts for name, text in found.items() if text is not None and not _is_integer(text)}
    return [
        {
            name: pa.scalar(text, pa.string()).cast(pa.string() if name in textual else pa.int64())
            for name, text in found.items()
        }
        for found in texts
    ]


def _texts(folder: pathlib.Path) -> dict[str, str | None]:
    pairs = (map(urllib.parse.unquote, part.split("=", 1)) for part in folder.parts if "=" in part)
    return {name: None if text == _NULL else text for name, text in pairs}


def _is_integer(text: str) -> bool:
    return bool(_PLAIN_INTEGER.fullmatch(text)) and abs(int(text)) < 2**63
