"""The messages of `kf.describe`: its task, and a site's summary, which the store checks before it uses it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_fed.data.statistics import flat_columns, summary
from keras_fed.data.statistics.summary import ColumnSummary
from keras_fed.data.statistics.totals import ClientSummary
from keras_fed.engines.http.protocol import results
from keras_fed.engines.http.protocol.wire import Limits, Message, malformed

KIND = "describe"


def task(data: str, min_count: int, columns: Sequence[str] | None, grids: np.ndarray | None = None) -> Message:
    """Returns a task, which belongs to no run.

    Args:
        columns: None asks for all figures, and an empty list for the columns' names. A secure sum lists its own.
    """
    fields = {"kind": KIND, "data": data, "min_count": min_count, "columns": columns}
    of_no_run: dict[str, Any] = {"run": None, "run_name": None, "round": 0, "batch_size": None, "names": {}}
    return Message(fields | of_no_run, {} if grids is None else {"grids": grids})


def write(found: ClientSummary) -> Message:
    columns = {name: dataclasses.asdict(column) for name, column in found.columns.items()}
    return Message({"examples": found.examples, "columns": columns})


def read(message: Message, limits: Limits) -> ClientSummary | None:
    """Returns what `write` sent, or None for a site with too few examples."""
    if not (count := results.examples(message, limits)):
        return None
    columns = message.field("columns", dict)
    return ClientSummary(count, {name: _column(columns[name], count) for name in read_names(message)})


def read_names(message: Message) -> list[str]:
    names = list(message.field("columns", dict, list, None) or ())
    if len(names) > flat_columns.MAX_COLUMNS or not all(_is_text(name, 1000) for name in names):
        raise malformed(f"'columns' must have at most {flat_columns.MAX_COLUMNS} names, of at most 1000 characters")
    return names


def _column(fields: Any, examples: int) -> ColumnSummary:
    def is_count(value: Any) -> bool:
        return type(value) is int and 0 <= value <= examples

    try:
        own = ColumnSummary(**fields)
        categories, is_value = own.categories or [], _is_text if own.kind == "text" else _is_number
        is_valid = (
            own.kind in summary.KINDS
            and is_count(own.size)
            and (own.missing is None or (is_count(own.missing) and own.missing + own.size == examples))
            and ((own.mean, own.squares) == (None, None) or (_is_number(own.mean) and _is_number(own.squares)))
            and (own.squares or 0) >= 0
            and len(own.bins) <= summary.MAX_BINS
            and all(is_count(count) and _are_edges(low, high) for low, high, count in own.bins)
            and sum(count for *_, count in own.bins) == own.size * (own.kind == "number")
            and len(categories) <= summary.MAX_CATEGORIES
            and all(is_value(value) and is_count(count) for value, count in categories)
            and sum(count for _, count in categories) <= own.size
        )
    except (TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise malformed("the figures of a column are not valid")
    return own


def _is_text(value: Any, longest: int = summary.MAX_TEXT) -> bool:
    return isinstance(value, str) and len(value) <= longest


def _is_number(value: Any) -> bool:
    return type(value) is float and math.isfinite(value)


def _are_edges(low: Any, high: Any) -> bool:
    edges = [edge for edge in (low, high) if edge is not None]
    return all(map(_is_number, edges)) and edges == sorted(edges)
