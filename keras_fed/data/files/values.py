"""Converts columns of strings to typed arrays. What could be read in two ways is refused, not guessed."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_fed.data import names
from keras_fed.errors import DataError

_MISSING = r"(?i)^(|na|n/a|#n/a|nan|null|none|<na>)$"
_TRUE, _FALSE = "(?i)^true$", "(?i)^false$"
_WHOLE = r"^[+-]?\d+$"
_GROUPED = r"^[+-]?[$€£]?\d{1,3}([,.' \x{a0}\x{202f}]\d{3})+([.,]\d+)?$|^[-+−]?[$€£]?\d+([.,]\d+)? ?[%€]?$"  # noqa: RUF001


def number_pattern(mark: str) -> str:
    return rf"(?i)^[+-]?((\d+[{mark}]?\d*|[{mark}]\d+)(e[+-]?\d+)?|inf|infinity)$"


def is_number(text: str) -> bool:
    return bool(re.match(number_pattern(".,"), text))


def is_gap(text: str) -> bool:
    return bool(re.match(_MISSING, text))


def is_value(text: str) -> bool:
    """Returns whether this is a number, date, boolean or missing value, and so an odd name for a column."""
    has_only_digits = any(map(str.isdigit, text)) and not any(map(str.isalpha, text))
    return has_only_digits or is_number(text) or bool(text and re.match(f"{_MISSING}|^(true|false)$", text))


class Strings:
    """A column of text, held as its distinct values so that each is matched against a pattern only once.

    Attributes:
        values: The distinct values without surrounding spaces, which only a text column keeps.
        codes: For each row, the position of its value in `values`.
    """

    def __init__(
        self, column: pa.ChunkedArray, error: Callable[[int, str], DataError], na_values: Collection[str] = ()
    ) -> None:
        encoded = column.combine_chunks().dictionary_encode()
        self._texts, self.codes = encoded.dictionary, encoded.indices.to_numpy()
        if not pc.all(pc.string_is_ascii(self._texts)).as_py():
            self._texts = pa.array(map(names.composed, self._texts.to_pylist()), self._texts.type)
        self.values, self._error = pc.utf8_trim_whitespace(self._texts), error
        if na_values:
            self._blank(na_values)
        self.matches = functools.cache(self._matches)

    def _blank(self, na_values: Collection[str]) -> None:
        """Makes these values missing. A number also matches itself with trailing zeros, as -9 does -9.0."""
        marked = pc.is_in(self.values, pa.array(list(na_values), self.values.type)).to_numpy(zero_copy_only=False)
        for text in na_values:
            if number := re.fullmatch(r"(-?\d+)(?:[.,](\d*?)0*)?", text):
                whole, decimals = number.groups()
                marked = marked | self._matches(f"^{whole}[.,]{decimals}0*$" if decimals else f"^{whole}([.,]0*)?$")
        self.values, self._texts = pc.if_else(marked, "", self.values), pc.if_else(marked, "", self._texts)

    def _matches(self, pattern: str) -> np.ndarray:
        return pc.match_substring_regex(self.values, pattern).to_numpy(zero_copy_only=False)

    def first_row(self, distinct: np.ndarray) -> int | None:
        """Returns the first row whose value is marked in a mask over the distinct values, or None."""
        return int(distinct[self.codes].argmax()) if distinct.any() else None

    def refuse(self, distinct: np.ndarray, problem: str) -> None:
        """Raises if any value is marked. `problem` follows that value in the message."""
        if (row := self.first_row(distinct)) is not None:
            raise self._error(row, f"{self.values[self.codes[row]].as_py()!r:.80} {problem}")

    def is_numeric(self) -> bool:
        """Returns whether at least half of the values that are not missing look like numbers."""
        counts = np.bincount(self.codes, minlength=len(self.values))
        numeric = counts[self.matches(number_pattern(".,")) | self.matches(_GROUPED)].sum()
        return bool(numeric) and 2 * numeric >= counts[~self.matches(_MISSING)].sum()

    def _is_boolean(self) -> bool:
        """Returns whether all values that are not missing say true or false."""
        spelled = self.matches(_TRUE) | self.matches(_FALSE)
        return bool(spelled.any() and (spelled | self.matches(_MISSING)).all())

    def _is_text(self, dtype: np.dtype | None) -> bool:
        if dtype is not None:
            return dtype.kind == "O"
        return not (self.is_numeric() or self.matches(_MISSING).all() or self._is_boolean())

    def missing(self, dtype: np.dtype | None) -> np.ndarray:
        """Returns a mask of the distinct values that are missing. In a text column, "NA" is an ordinary value."""
        if self._is_text(dtype):
            return pc.equal(self._texts, "").to_numpy(zero_copy_only=False)
        return self.matches(_MISSING)

    def text(self) -> np.ndarray:
        return self._texts.to_numpy(zero_copy_only=False)[self.codes]

    def spellings(self) -> dict[int | None, str] | None:
        """Returns the column's entry for `NamedColumns.spellings`, or None unless it has only whole numbers."""
        whole, gaps = self.matches(_WHOLE), self.matches(_MISSING)
        if not (whole | gaps).all():
            return None
        plain = self.matches(r"^(0|-?[1-9]\d*)$") & pc.equal(self.values, self._texts).to_numpy(zero_copy_only=False)
        if plain.all():
            return {}
        texts = self._texts.to_pylist()
        numbers = [None if is_gap else int(text) for text, is_gap in zip(texts, gaps, strict=True)]
        spelt = dict(zip(numbers, texts, strict=True))
        clashes = {number for number, text in zip(numbers, texts, strict=True) if spelt[number] != text}
        self.refuse(
            self.matches(r"^0\d") & np.array([number in clashes for number in numbers]),
            "is also in this column with other leading zeros. Give the column a type in `dtypes`: str if these are "
            "different codes, or int if they are one number.",
        )
        return None if clashes else {number: text for number, text in spelt.items() if text != str(number)}

    def convert(self, dtype: np.dtype | None, mark: str) -> np.ndarray:
        """Returns the column as an array of `dtype`, or of the type that its values have, with the decimal `mark`."""
        if self._is_text(dtype):
            return self.text()
        missing = self.matches(_MISSING)
        is_number = missing | self.matches(number_pattern(mark))
        if not is_number.all() and self._is_boolean():
            numbers = np.where(missing, np.nan, self.matches(_TRUE)) if missing.any() else self.matches(_TRUE)
        else:
            self.refuse(
                ~is_number,
                f"is no number{' with a decimal comma' * (mark == ',')}, in a column of numbers. Correct it, list it "
                "in `na_values` if it marks a gap, or to read the column as text, give it the type str in `dtypes`.",
            )
            numbers = self._numbers(missing, mark, dtype)
        if dtype is not None:
            with np.errstate(invalid="ignore", over="ignore"):
                typed = numbers.astype(dtype)
            if dtype.kind != "f":
                self.refuse(
                    typed != numbers, f"does not fit the type {dtype.name}. Correct it, or choose another type."
                )
            numbers = typed
        return numbers[self.codes]

    def _numbers(self, missing: np.ndarray, mark: str, dtype: np.dtype | None) -> np.ndarray:
        plain = pc.replace_substring(pc.utf8_ltrim(self.values, "+"), mark, ".")
        numbers = pc.if_else(missing, "nan", plain).cast(pa.float64()).to_numpy()
        # Whole numbers that a spreadsheet has given decimals keep their digits too.
        whole = self.matches(rf"^[+-]?\d+([{mark}]0*)?$")
        if whole.all() and (dtype is not None or self.matches(_WHOLE).all() or np.abs(numbers).max() >= 2**53):
            for kind in pa.int64(), pa.uint64():
                try:
                    return pc.replace_substring_regex(plain, r"\.0*$", "").cast(kind).to_numpy()
                except pa.ArrowInvalid:
                    continue
        if dtype is None or dtype.kind != "f":
            self.refuse(
                whole & (np.abs(numbers) >= 2**53),
                "would lose digits, since it is beyond 64 bits or its column also has gaps or fractions. "
                "Fill those in, or give the column the type str in `dtypes`.",
            )
        return numbers


def decimal_mark(columns: Iterable[Strings], delimiter: str) -> str:
    """Returns the file's decimal mark. "1,234" and "1.234" prove nothing, as their mark may separate thousands."""
    numeric = [column for column in columns if column.is_numeric()]

    def having(mark: str, column: Strings, doubtful: bool) -> Any:
        has = column.matches(number_pattern(mark)) & column.matches(f"[{mark}]")
        return has & (column.matches(rf"^[+-]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$") == doubtful)

    proofs = {mark: sum(having(mark, column, False).sum() for column in numeric) for mark in ".,"}
    if any(proofs.values()):
        return max(proofs, key=proofs.__getitem__)
    usual, other = (",", ".") if delimiter == ";" else (".", ",")
    for column in numeric:
        column.refuse(
            having(other, column, True),
            f"may have {other!r} as its decimal mark or between its thousands. If it is the decimal mark, "
            f"pass decimal={other!r}; if not, save the numbers without it.",
        )
    return usual
