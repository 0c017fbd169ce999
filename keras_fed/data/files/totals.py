"""Finds the rows of a spreadsheet that sum up other rows, and so are no examples."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_fed.data.files import values
from keras_fed.errors import DataError

_TOTAL = r"(?i)^((grand |sub-?)?total[se]?|sum|summe|gesamt|gesamtergebnis):?$"
_SUMMARY = rf"{_TOTAL}|\b(sub-?)?totals?\b|^(average|mean|ergebnis):?$"  # these may also be a title or a category
_SPREADSHEET_ROWS = 2**20


def rows_in(columns: Sequence[pa.ChunkedArray], error: Callable[[int, int, str], DataError]) -> list[int]:
    """The rows that are called totals, and whose numbers are the sums of others.

    Where only one of the two holds, it raises `error(row, column, problem)`.
    """
    if not 2 <= (count := len(columns[0])) <= _SPREADSHEET_ROWS:
        return []
    fix = "Delete the row, or if it is an example, move it between the others."
    for at, column in enumerate(columns):
        ends = (column[row].as_py() for row in (0, -1))
        if at and not any(re.search(_SUMMARY, text) for text in ends):  # a search of every cell would be slow
            continue
        rows = np.flatnonzero(pc.match_substring_regex(column, _SUMMARY).to_numpy(zero_copy_only=False))
        if not 0 < len(rows) < count:
            continue
        row = 0 if rows[0] == 0 and rows[-1] < count - 1 else int(rows[-1])
        text = column[row].as_py()
        is_total = bool(re.search(_TOTAL, text))
        if not is_total and 0 < row < count - 1:
            continue
        checks = [_sums_up(numbers, rows) for numbers in map(_numbers, columns) if np.isfinite(numbers[rows]).any()]
        is_striking = any(is_striking for _, is_striking in checks)
        if is_total and is_striking and all(is_sum for is_sum, _ in checks):
            return rows.tolist()
        is_first_text = not any(any(map(str.isalpha, other[row].as_py())) for other in columns[:at])
        is_footer = is_total and is_first_text and pc.index(column, text).as_py() == count - 1
        if is_footer or (is_striking and row in (0, count - 1)):
            raise error(row, at, f"the row looks like a total ({text!r:.80}), but may be an example. {fix}")
    if (summed := _unnamed_total(columns)) is not None:
        text = columns[summed][-1].as_py()
        raise error(count - 1, summed, f"the row looks like a total, since {text:.80} is the sum of those above. {fix}")
    return []


def _sums_up(numbers: np.ndarray, rows: np.ndarray) -> tuple[bool, bool]:
    """Whether these rows hold sums, and whether they hold sums or means that are hardly so by chance.

    Each may be of all the other rows, or of those since the one before it.
    """
    others = numbers.copy()
    others[rows] = np.nan
    whole, are_sums, are_summaries, addends = others[np.isfinite(others)], True, True, 0
    for start, row in zip([0, *rows[:-1]], rows, strict=True):
        if np.isnan(value := numbers[row]):
            continue
        parts = whole, others[start:row][np.isfinite(others[start:row])]
        sums = [part for part in parts if _is_close(value, part.sum())]
        means = [part for part in parts if len(part) and value not in part and _is_close(value, part.mean())]
        are_sums, are_summaries = are_sums and bool(sums), are_summaries and bool(sums or means)
        addends = max([addends, *(int(np.count_nonzero(part)) for part in sums + means)])
    return are_sums, are_summaries and addends > 1


def _unnamed_total(columns: Sequence[pa.ChunkedArray]) -> int | None:
    """A column that shows the last row to be a total by its numbers alone, if all of those are sums."""
    summed = []
    for at, column in enumerate(columns):
        if values.is_number(column[-1].as_py()):
            numbers = _numbers(column)
            above = numbers[:-1][np.isfinite(numbers[:-1])]
            if not _is_close(numbers[-1], above.sum()):
                return None
            summed += [at] * bool(np.count_nonzero(above) > 2 and numbers[-1] not in above)
    has_gaps = any(not column[-1].as_py() for column in columns)
    return summed[0] if len(summed) > 1 - has_gaps else None


def _is_close(written: float, exact: float) -> bool:
    """Whether a number is another one, rounded to as many decimals as it has, or to a float's precision."""
    decimals = len(np.format_float_positional(written).partition(".")[2])
    return bool(abs(written - exact) <= max(0.51 * 10.0**-decimals if decimals else 0, 1e-9 * abs(exact)))


def _numbers(column: pa.ChunkedArray) -> np.ndarray:
    """NaN stands for all that is no number."""
    plain = pc.replace_substring(pc.utf8_ltrim(column, "+"), ",", ".")
    is_number = pc.match_substring_regex(column, values.number_pattern(".,"))
    return pc.if_else(is_number, plain, "nan").cast(pa.float64()).to_numpy()
