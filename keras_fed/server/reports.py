"""Turns what an engine returned into metrics, warnings and errors."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_fed.engines.outcome import Failure, Outcome
from keras_fed.errors import ClientWarning, gist


@dataclasses.dataclass(frozen=True)
class Report:
    metrics: dict[str, Any]
    outcome: Outcome

    @classmethod
    def of(cls, outcome: Outcome, **counts: float) -> Report:
        """If no client has finished, as can happen in a private round, the metrics are NaN."""
        assert outcome.worker is not None
        totals, state = outcome.totals, outcome.worker.loop.metrics
        if totals is None:
            metrics = {name: value * np.nan for name, value in state.finalize(np.zeros(state.size), 1).items()}
        else:
            metrics = state.finalize(totals.metrics, totals.examples)
        return cls({**metrics, **counts}, outcome)

    def per_client(self, ids: Sequence[Any] | None = None) -> Any:
        """A DataFrame by client id. With `ids`, it has a row for each of those, whether it had examples or not."""
        import pandas as pd

        assert self.outcome.worker is not None
        records, state = self.outcome.records, self.outcome.worker.loop.metrics
        ids = list(records) if ids is None else ids
        rows = [state.finalize(records[c].metrics, records[c].examples) if c in records else {} for c in ids]
        frame = pd.DataFrame(rows, index=pd.Index(ids, name="client", tupleize_cols=False))
        return frame.assign(num_examples=[records[c].examples if c in records else 0 for c in ids])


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
