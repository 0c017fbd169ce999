"""Formats text that others have chosen, so that a terminal shows it and does not act on it."""

from collections.abc import Iterable, Sequence
from typing import Any


def plain(value: Any) -> str:
    """Returns a value as one line, with an escape in place of each character that cannot be printed."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Returns rows in aligned columns."""
    cells = [list(map(plain, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
