"""The functions that look across clients and runs."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from keras_fed.client.results import Failure
from keras_fed.data.clients import Clients
from keras_fed.data.statistics import flat_columns, summable, totals
from keras_fed.data.statistics.totals import ClientSummary, ColumnTotal
from keras_fed.engines.http.store.describing import SiteDescriber
from keras_fed.engines.secure.checks import single_clients
from keras_fed.engines.secure.groups import Groups
from keras_fed.errors import ArgumentError, ArgumentTypeError, DataError, Error
from keras_fed.model import ClientsLike, FederatedModel, as_population
from keras_fed.plumbing import checks
from keras_fed.privacy import SecureAggregation
from keras_fed.server import reports

if TYPE_CHECKING:
    import pandas as pd


def describe(
    clients: ClientsLike, by_client: bool = False, min_count: int = 10, *, secure: SecureAggregation | None = None
) -> pd.DataFrame:
    """Returns statistics of each column of the clients' data, and of the label. It needs no model.

    The figures are `count`, `missing`, `mean`, `std`, the quartiles, `categories` with the count of each, and the
    number of examples whose category is `suppressed`. A figure that cannot be given is NaN, and `note` says why.

    Args:
        clients: As for `fit`: simulated clients, or those of a store.
        by_client: Whether to give each client's own figures, indexed by (client, column).
        min_count: Each client withholds whatever rests on fewer examples. A real site may have a higher floor.
        secure: Pools the figures in a secure sum. That is the default if any site requires it.
    """
    population, min_count = as_population("clients", clients), checks.whole_number("min_count", min_count)
    if not isinstance(secure, SecureAggregation | None):
        raise ArgumentTypeError(f"`secure` must be a kf.privacy.SecureAggregation(...). Received: {secure!r}.")
    ids, failures, sites = population._sorted_ids, list[Failure](), None
    if population._is_elsewhere:
        marker = population[ids[0]]
        sites = SiteDescriber(
            marker.store, "validation_data" if marker.validation else "data", ids, min_count, failures
        )
        secure = secure or (SecureAggregation() if sites.needs_secure else None)
    if secure is not None and by_client:
        raise single_clients("`by_client=True`")
    if sites is not None and secure is not None:
        pooled, counted = sites.secure_totals(secure)
    else:
        each = _summaries(population, min_count) if sites is None else sites.summaries()
        counted = [client for client in ids if client in each]
        columns = totals.all_columns(each[client].columns for client in counted)
        own = {client: each[client].totals(columns) for client in counted}
        pooled = {} if by_client or not own else dict(zip(columns, _pooled(own, secure), strict=True))
    _report_left_out(ids, counted, failures, min_count)
    if not by_client:
        return totals.frame({name: total.row(len(ids) - len(counted)) for name, total in pooled.items()}, False)
    rows = {
        (client, name): own[client][number].row() if client in own else {"note": "left out"}
        for client in ids
        for number, name in enumerate(columns)
    }
    return totals.frame(rows, True)


def _summaries(clients: Clients, min_count: int) -> dict[Any, ClientSummary]:
    """Returns the summary of each simulated client that has enough examples."""
    each = ((c, ClientSummary.of(flat_columns.of(c, clients[c], clients._collation), min_count, 1)) for c in clients)
    return {client: found for client, found in each if found is not None}


def _pooled(own: Mapping[Any, Sequence[ColumnTotal]], secure: SecureAggregation | None) -> list[ColumnTotal]:
    """Pools clients' totals. With `secure`, it does so from sums alone, as a store would."""
    if secure is None:
        return [ColumnTotal.pooled(parts) for parts in zip(*own.values(), strict=True)]
    Groups(secure, 0).check(list(own))

    def add_up(grids: Any) -> summable.Arrays:
        each = (summable.arrays(columns, grids) for columns in own.values())
        return functools.reduce(lambda total, more: {name: total[name] + more[name] for name in total}, each)

    return summable.pooled(add_up)


def _report_left_out(ids: Sequence[Any], counted: Sequence[Any], failures: list[Failure], min_count: int) -> None:
    """Warns of the clients that are in no figure, or raises if that is all of them."""
    absent, why = set(ids).difference(counted), {failure.client: failure for failure in reversed(failures)}
    few = DataError(f"it has fewer examples than `min_count`, {min_count}, or than its own floor")
    left_out = [why.get(client) or Failure(client, few) for client in ids if client in absent]
    if not counted:
        raise DataError(f"There is nothing to describe: {reports.describe(left_out)}.")
    reports.warn("describe", left_out)


def cross_evaluate(
    runs: Mapping[Any, FederatedModel], clients: ClientsLike, *, batch_size: int | str = 32
) -> pd.DataFrame:
    """Returns each run's metrics and `num_examples` at each client, indexed by (name, client).

    A metric is NaN where a run does not have it, and where a client has no examples or has not answered.

    Args:
        runs: By name, the runs to compare. They may have different models.
    """
    import pandas as pd

    if not isinstance(runs, Mapping) or not all(isinstance(fed, FederatedModel) for fed in runs.values()):
        raise ArgumentTypeError(
            f'`runs` must be a dict from names to FederatedModels, such as {{"all": fed}}. Received: {runs!r:.80}.'
        )
    if not runs:
        raise ArgumentError("`runs` is empty. Name at least one run.")
    for name in (name for name, fed in runs.items() if fed._server.config.secure is not None):
        raise single_clients(f"`cross_evaluate` of the run {name!r}")
    frames = {}
    for name, fed in runs.items():
        try:
            frames[name] = fed.evaluate_clients(clients, batch_size=batch_size)
        except Error as error:
            error.add_note(f"The run is {name!r}.")
            raise
    table = pd.concat(frames.values(), ignore_index=True)
    pairs = [(name, client) for name, frame in frames.items() for client in frame.index]
    table.index = pd.MultiIndex.from_tuples(pairs, names=["name", "client"])
    return table[[*table.columns.drop("num_examples"), "num_examples"]]
