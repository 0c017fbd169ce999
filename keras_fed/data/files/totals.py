"""Finds the rows of a spreadsheet that are totals of other rows, and so are not examples."""

import functools
import re
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_fed.data.files import values
from keras_fed.errors import DataError

_WORDS = (
    *("total", "totals", "grand total", "subtotal", "sub-total", "sum", "totale", "totaal", "totalt"),
    *("summe", "gesamt", "gesamtergebnis", "summa", "suma", "somme", "итого", "合计", "合計"),
)
_TOTAL = rf"(?i)^({'|'.join(_WORDS)}):?$"
_SPELLINGS = [case(word) for word in _WORDS for case in (str.lower, str.upper, str.title, str.capitalize)]
# These may also be a title or a category.
_SUMMARY = rf"{_TOTAL}|\b(sub-?)?totals?\b|^(average|mean|ergebnis|all|overall):?$"
_SPREADSHEET_ROWS = 2**20
_FOOTER_ROWS = 4  # a total may have notes or other statistics below it
_UNLIKELY = 4  # with this much evidence, a row is unlikely to be a sum by chance


def rows_in(columns: Sequence[pa.ChunkedArray], error: Callable[[int, int, str], DataError]) -> list[int]:
    """Returns the rows that are called totals, and whose numbers are the sums of other rows.

    Where only one of the two holds, it raises `error(row, column, problem)`.
    """
    if not 2 <= (count := len(columns[0])) <= _SPREADSHEET_ROWS:
        return []
    fix = "Delete the row, or if it is an example, move it between the others."
    numbers_of = functools.cache(lambda at: _numbers(columns[at]))
    for at, column in enumerate(columns):
        if at and not _may_name_totals(column):
            continue
        rows = np.flatnonzero(pc.match_substring_regex(column, _SUMMARY).to_numpy(zero_copy_only=False))
        if not 0 < len(rows) < count:
            continue
        row = 0 if rows[0] == 0 and rows[-1] < count - 1 else int(rows[-1])
        text = column[row].as_py()
        is_total = bool(re.search(_TOTAL, text))
        if not is_total and 0 < row < count - 1:
            continue
        every = [*map(numbers_of, range(len(columns)))]
        checks = [_sums_up(each, rows) for each in every if np.isfinite(each[rows]).any() and not _is_key(each)]
        is_striking = any(is_striking for _, is_striking in checks)
        if is_total and is_striking and all(is_sum for is_sum, _ in checks):
            if rows[0] and rows[-1] < count - 1 and not _covers_rest(every, rows):
                below = int(rows[-1]) + 1
                raise error(below, at, f"the row follows the last total, so it may be a note or a statistic. {fix}")
            return rows.tolist()
        is_first_text = not any(any(map(str.isalpha, other[row].as_py())) for other in columns[:at])
        is_footer = is_total and is_first_text and pc.index(column, text).as_py() == count - 1
        if is_footer or (is_striking and row in (0, count - 1)):
            raise error(row, at, f"the row looks like a total ({text!r:.80}), but may be an example. {fix}")
    for row in *range(count - 1, max(count - 1 - _FOOTER_ROWS, 0), -1), 0:
        if (summed := _unnamed_total(columns, numbers_of, row)) is not None:
            why = f"{columns[summed][row].as_py():.80} is the sum of those {'above' if row else 'below'}"
            raise error(row, summed, f"the row looks like a total, since {why}. {fix}")
    return []


def _may_name_totals(column: pa.ChunkedArray) -> bool:
    """Returns whether a column may hold a word such as "Total". This avoids a slow search of every cell."""
    ends = [column[row].as_py() for row in (0, -1)]
    if any(re.search(_SUMMARY, text) for text in ends):
        return True
    return not all(map(values.is_number, ends)) and pc.any(pc.is_in(column, pa.array(_SPELLINGS, column.type))).as_py()


def _is_key(numbers: np.ndarray) -> bool:
    """Returns whether nobody would sum this column: it numbers the rows from 0, or has one value, such as a year."""
    return bool((numbers == numbers[0]).all() or (numbers == np.arange(len(numbers))).all())


def _sums_up(numbers: np.ndarray, rows: np.ndarray) -> tuple[bool, bool]:
    """Returns whether these rows hold sums, and whether they hold sums or means that are unlikely to be chance.

    Each may be of all the other rows, or of those between it and the total before it or after it.
    """
    others = numbers.copy()
    others[rows] = np.nan
    whole, are_sums, are_summaries, addends = _finite(others), True, True, 0
    for start, row, end in zip([0, *rows[:-1]], rows, [*rows[1:], len(numbers)], strict=True):
        if np.isnan(value := numbers[row]):
            continue
        parts = whole, _finite(others[start:row]), _finite(others[row:end] if rows[0] == 0 else others[:0])
        sums = [part for part in parts if len(part) and _is_close(value, part.sum())]
        means = [part for part in parts if len(part) and value not in part and _is_close(value, part.mean())]
        are_sums, are_summaries = are_sums and bool(sums or not value), are_summaries and bool(sums or means)
        addends = max([addends, *(int(np.count_nonzero(part)) for part in sums + means)])
        if not (are_sums or are_summaries):
            break
    return are_sums, are_summaries and addends > 1


def _covers_rest(columns: Sequence[np.ndarray], rows: np.ndarray) -> bool:
    """Returns whether the last total includes the rows below it."""
    for numbers in columns:
        total, below = numbers[rows[-1]], _finite(numbers[rows[-1] + 1 :])
        if np.isfinite(total) and below.any() and _is_close(total, _finite(np.delete(numbers, rows)).sum()):
            return True
    return False


def _unnamed_total(columns: Sequence[pa.ChunkedArray], numbers_of: Callable[[int], np.ndarray], row: int) -> int | None:
    """Returns a column whose number shows that a row is a total, or None unless all the row's numbers are sums.

    The first row is compared with all rows below it, and any other with all rows above it.
    """
    summed, addends = [], []
    for at, column in enumerate(columns):
        if not values.is_number(column[row].as_py()) or _is_key(numbers := numbers_of(at)):
            continue
        others = _finite(numbers[:row] if row else numbers[1:])
        if not _is_close(numbers[row], others.sum()):
            return None
        if numbers[row] and numbers[row] not in others:
            summed.append(at)
            addends.append(int(np.count_nonzero(others)))
    lacks_title = any(not column[row].as_py() and column[abs(row - 1)].as_py() for column in columns)
    evidence = sum(count - 1 for count in addends if count > 2 or lacks_title)  # 1, 2, 3 is no total by itself
    return summed[0] if summed and evidence + 2 * lacks_title >= _UNLIKELY else None


def _finite(numbers: np.ndarray) -> np.ndarray:
    return numbers[np.isfinite(numbers)]


def _is_close(written: float, exact: float) -> bool:
    """Returns whether `written` is `exact`, rounded to the decimals that it has or to a float's precision."""
    decimals = len(np.format_float_positional(written).partition(".")[2])
    return bool(abs(written - exact) <= max(0.51 * 10.0**-decimals if decimals else 0, 1e-9 * abs(exact)))


def _numbers(column: pa.ChunkedArray) -> np.ndarray:
    """Parses a column of text as floats, with NaN for whatever is not a number."""
    plain = pc.replace_substring(pc.utf8_ltrim(column, "+"), ",", ".")
    is_number = pc.match_substring_regex(column, values.number_pattern(".,"))
    return pc.if_else(is_number, plain, "nan").cast(pa.float64()).to_numpy()
