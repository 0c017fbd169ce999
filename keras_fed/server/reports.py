"""Turns what an engine returned into metrics, warnings and errors."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_fed.aggregation.aggregator import AggregationContext
from keras_fed.backends.contract import Program
from keras_fed.client.results import Failure
from keras_fed.core.geometry import inner_products
from keras_fed.core.update import Change, Key, Update
from keras_fed.data.clients import in_order
from keras_fed.engines.round_result import RoundResult
from keras_fed.engines.secure.checks import single_clients
from keras_fed.errors import ArgumentError, ClientWarning, DataError, RoundError, gist
from keras_fed.server.state import Traffic


class NoExamplesError(RoundError, DataError):
    """Too few of a round's clients had examples."""


@dataclasses.dataclass(frozen=True)
class Report:
    """The outcome of a round or of an evaluation. Each part is computed when it is first asked for."""

    program: Program
    result: RoundResult
    counts: Mapping[str, Any]
    statistics: UpdateStatistics | NoUpdates | None = None

    @functools.cached_property
    def metrics(self) -> dict[str, Any]:
        """The model's metrics and the counts. The metrics are NaN if no client has finished."""
        state, result = self.program.metrics, self.result
        if result.examples:
            return {**state.finalize(result.metrics, result.num_examples), **self.counts}
        return {**{name: v * np.nan for name, v in state.finalize(np.zeros(state.size), 1).items()}, **self.counts}

    def per_client(self, ids: Sequence[Any] | None = None) -> Any:
        """Returns a DataFrame of metrics by client id. Each of the `ids` gets a row, even one without examples."""
        if self.result.pooled_examples:
            raise single_clients("`context.clients`")
        records, state = self.result.records, self.program.metrics
        ids = list(records) if ids is None else ids
        rows: list[dict[str, Any]] = [
            state.finalize(records[c].metrics, records[c].examples) if c in records else {} for c in ids
        ]
        frame = _frame(rows, ids) if ids else _frame([], []).reindex(columns=state.names)
        return frame.assign(num_examples=[records[c].examples if c in records else 0 for c in ids])

    def updates(self) -> Any:
        """Returns a DataFrame with each client's update norm, and its cosine to the aggregate."""
        if self.result.pooled_examples:
            raise single_clients("`context.updates`")
        if self.statistics is None:
            raise ArgumentError('There are updates only in training. Read `context.updates` if its phase is "train".')
        return self.statistics.frame


class UpdateStatistics:
    """Each client's update norm, and its cosine to the aggregate."""

    def __init__(self, result: RoundResult, aggregate: Mapping[Key, Change], context: AggregationContext) -> None:
        self._kept, self._aggregate, self._tables = result.kept, aggregate, context.tables
        if self._kept and not all(isinstance(key, int) for key in self._kept[0].updates.changes):
            _ = self.frame  # at once, since shrinkage is measured on the tables before the server's step

    @functools.cached_property
    def frame(self) -> Any:
        if self._kept is None:
            raise ArgumentError(
                "The round's updates were not kept for `context.updates`, since they are too large, or are read "
                "outside the callback's own methods. Set `needs_updates = True` on your callback."
            )
        aggregate, rows = Update(self._aggregate, self._tables), {}
        length = aggregate.norm()
        for batch in (results.updates for results in self._kept):
            products = inner_products(list(batch.split(self._tables).values()), [aggregate])[:, 0]
            for client, norm, product in zip(batch.clients, batch.norms(self._tables), products, strict=True):
                cosine = np.clip(product / (norm * length), -1, 1) if norm and length else np.nan
                rows[client] = {"norm": norm, "cosine": cosine}
        ids = in_order(list(rows))
        return _frame([rows[client] for client in ids], ids).reindex(columns=["norm", "cosine"])


class NoUpdates:
    """The `UpdateStatistics` of a round in which nobody has finished."""

    @property
    def frame(self) -> Any:
        return _frame([], []).reindex(columns=["norm", "cosine"])


def _frame(rows: list[dict[str, Any]], ids: Sequence[Any]) -> Any:
    import pandas as pd

    # Python spells a file name that is not UTF-8 with surrogates, which pandas's own text type cannot hold.
    odd = any(isinstance(client, str) and not client.isprintable() for client in ids)
    return pd.DataFrame(rows, index=pd.Index(ids, object if odd else None, name="client", tupleize_cols=False))


def counts(result: RoundResult, before: Traffic, after: Traffic) -> dict[str, int]:
    return {
        "num_clients": len(result.examples),
        "num_failed": len(result.failures),
        "num_examples": result.num_examples,
        "download_bytes": after.download_bytes - before.download_bytes,
        "upload_bytes": after.upload_bytes - before.upload_bytes,
    }


def require_enough(result: RoundResult, chosen: int, min_clients: int, round_index: int) -> None:
    """Raises if too few of a round's clients have finished, and otherwise warns of those that failed."""
    finished, failures = len(result.examples), result.failures
    if finished >= min_clients:
        warn(f"Round {round_index + 1}", failures)
        return
    message = (
        f"Round {round_index + 1} needs {min_clients} (`min_clients`) of its {chosen} clients, but {finished} finished."
    )
    if empty := chosen - finished - len(failures):
        message += f" {empty} had no examples: drop the empty clients, or choose more per round."
    if failures:
        message += f" Failed: {describe(failures)}."
    kind = RoundError if failures else NoExamplesError
    raise kind(f"{message} The weights are those of the last complete round.") from (
        failures[0].error if failures else None
    )


def describe(failures: Sequence[Failure]) -> str:
    """Names the clients, grouped by cause."""
    by_cause: dict[str, list[Any]] = {}
    for failure in failures:
        by_cause.setdefault(gist(failure.error), []).append(failure.client)
    lines = [f"{_names(clients)} ({cause})" for cause, clients in list(by_cause.items())[:5]]
    rest = [client for clients in list(by_cause.values())[5:] for client in clients]
    return "; ".join([*lines, f"and {_names(rest)}"] if rest else lines)


def _names(clients: Sequence[Any]) -> str:
    more = f" and {len(clients) - 20} more" if len(clients) > 20 else ""
    return f"client{'s' * (len(clients) > 1)} {', '.join(map(repr, clients[:20]))}{more}"


def warn(what: str, failures: Sequence[Failure]) -> None:
    if failures:
        warnings.warn(f"{what} left out {describe(failures)}.", ClientWarning, stacklevel=2)
