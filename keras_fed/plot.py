"""Plots of clients and of results. Each function draws on `ax`, or on a new figure, and returns the axes."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_fed.core import seeds
from keras_fed.core.task import Batching, Sampler
from keras_fed.data.batches.batching import Batcher
from keras_fed.data.clients import as_clients
from keras_fed.data.statistics import totals
from keras_fed.errors import ArgumentError, DataError, require, suggestion
from keras_fed.fit.history import History
from keras_fed.plumbing import checks
from keras_fed.server import evaluation

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from keras_fed.model import FederatedModel

__all__ = ["client_metric", "client_sizes", "compare", "describe", "history", "labels", "padding", "row_readers"]

_MAX_CLASSES, _MAX_PANELS, _MAX_ROWS = 20, 36, 40
_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # Matplotlib takes what is between $ for a formula


def history(history: Any, metrics: str | Sequence[str] = "loss", *, ax: Axes | None = None) -> Axes:
    """Plots metrics by round, from what `fit` returned, together with their validation values if there are any."""
    from_rounds = getattr(history, "_rounds", {})
    values = getattr(history, "history", history)
    names = [metrics] if isinstance(metrics, str) else list(metrics)
    for name in names:
        _require(name, values, "The history has")
    ax, lines = _axes(ax), []
    for name in dict.fromkeys(shown for plain in names for shown in (plain, f"val_{plain}") if shown in values):
        rounds = np.add(from_rounds.get(name, range(len(values[name]))), 1)
        lines += ax.plot(rounds, values[name], marker="o" if len(rounds) <= 30 else None, markersize=4, label=name)
    ax.set_xlabel("rounds completed")
    ax.set_ylabel(names[0] if len(names) == 1 else "", **_AS_TEXT)
    ax.locator_params(axis="x", integer=True)
    _legend(ax, lines)
    return ax


def compare(runs: Mapping[str, Any], metric: str = "loss", *, x: str = "rounds", ax: Axes | None = None) -> Axes:
    """Plots one metric for several methods, each as the mean of its seeds with a band of one standard deviation.

    Args:
        runs: By the name of a method: what `fit` returned, or a list of those with one for each seed. A DataFrame like
            that of `history.to_frame()` will do too. A method is drawn for the rounds that all its seeds have.
        x: `"rounds"`, or `"bytes"` for all that was sent up and down in training since the history began.
    """
    if x not in ("rounds", "bytes"):
        raise ArgumentError(f'`x` must be "rounds" or "bytes". Received: {x!r}.')
    if not isinstance(runs, Mapping) or not runs:
        raise ArgumentError(f"`runs` must be a dict from names to histories, or lists of them. Received: {runs!r:.80}.")
    curves = {name: _curves(name, each, metric, x) for name, each in runs.items()}
    ax, lines = _axes(ax), []
    for name, (at, values) in curves.items():
        mean, spread = values.mean(axis=1), values.std(axis=1)
        lines += ax.plot(at, mean, marker="o" if len(at) <= 12 else None, markersize=4, label=_name(name))
        if values.shape[1] > 1:
            ax.fill_between(at, mean - spread, mean + spread, color=lines[-1].get_color(), alpha=0.2, linewidth=0)
    ax.set_xlabel("rounds completed" if x == "rounds" else "bytes sent, up and down")
    ax.set_ylabel(metric, **_AS_TEXT)
    if x == "rounds":
        ax.locator_params(axis="x", integer=True)
    else:
        ax.xaxis.set_major_formatter(require("matplotlib.ticker", "plot", "Plotting").EngFormatter("B"))
    _legend(ax, lines)
    return ax


def _curves(name: Any, histories: Any, metric: str, x: str) -> tuple[np.ndarray, Any]:
    """Returns one method's places on the horizontal axis, and a DataFrame with a column of values for each seed."""
    import pandas as pd

    given = histories if isinstance(histories, list | tuple) else [histories]
    frames = [each.to_frame() if isinstance(each, History) else each for each in given]
    if not frames or not all(isinstance(frame, pd.DataFrame) for frame in frames):
        raise ArgumentError(
            f"The runs of {name!r} must be histories that `fit` returned, or DataFrames with a row for each round. "
            f"Received: {histories!r:.80}."
        )
    for frame in frames:
        for column in [metric, *["download_bytes", "upload_bytes"] * (x == "bytes")]:
            _require(column, frame, f"A history of {name!r} has")
        if frame[metric].dtype == object:
            raise ArgumentError(f"{metric!r} has several numbers in each round. Make one of them a metric of its own.")
    values = pd.concat([frame[metric] for frame in frames], axis=1).dropna().sort_index()
    if values.empty:
        raise DataError(f"There is no round in which all runs of {name!r} have a value of {metric!r}.")
    if x == "rounds":
        return values.index.to_numpy() + 1, values
    sent = [(frame["download_bytes"] + frame["upload_bytes"]).cumsum().loc[values.index] for frame in frames]
    return np.mean(sent, axis=0), values


def client_sizes(clients: Any, *, ax: Axes | None = None) -> Axes:
    """Plots a histogram of the clients' numbers of examples."""
    sizes = np.array([len(survey) for survey in as_clients(clients)._surveys()])
    ax = _histogram(_axes(ax), sizes)
    ax.set(
        xlabel="examples",
        ylabel="clients",
        title=f"{len(sizes):,} clients, with a median of {np.median(sizes):g} examples",
    )
    return ax


def labels(clients: Any, *, max_clients: int = 40, ax: Axes | None = None) -> Axes:
    """Plots a bar for each of the first `max_clients` clients, stacked by class."""
    population = as_clients(clients)
    shown = population._only(list(population._ids[: checks.whole_number("max_clients", max_clients)]))
    counts = [survey.class_counts() for survey in shown._surveys()]
    classes = sorted(set().union(*counts))
    if not 0 < len(classes) <= _MAX_CLASSES:
        raise DataError(
            f"The labels have {len(classes)} classes, and this shows 1 to {_MAX_CLASSES}. Group them with clients.map."
        )
    ax, bottom, bars = _axes(ax), np.zeros(len(shown)), []
    colours = _pyplot().get_cmap("tab10" if len(classes) <= 10 else "tab20")
    for number, label in enumerate(classes):
        heights = [by_class.get(label, 0) for by_class in counts]
        bars.append(ax.bar(range(len(shown)), heights, bottom=bottom, color=colours(number), label=_name(label)))
        bottom += heights
    step = -(-len(shown) // 20)
    rotation = 90 * any(len(_name(client)) > 2 for client in shown)
    ax.set_xticks(range(0, len(shown), step), list(map(_name, shown))[::step], rotation=rotation, **_AS_TEXT)
    title = "Labels per client" + f" (the first {len(shown)} of {len(population):,})" * (len(shown) < len(population))
    ax.set(xlabel="client", ylabel="examples", title=title, ylim=(0, 1.05 * bottom.max()))
    _legend(
        ax,
        bars,
        title="label",
        loc="upper left",
        bbox_to_anchor=(1, 1),
        ncols=1 + (len(classes) > 10),
        fontsize="small",
    )
    return ax


def padding(clients: Any, *, batch_size: int = 32, sampler: Sampler | None = None, ax: Axes | None = None) -> Axes:
    """Plots each example's length, and the length that it is padded to in one epoch under `sampler`, or shuffled."""
    batcher = Batcher(Batching(checks.whole_number("batch_size", batch_size), shuffle=True, sampler=sampler))
    real, padded = [], []
    for survey in filter(len, as_clients(clients)._surveys()):
        order, sizes = next(batcher.orders(survey.client, survey, seeds.stable_hash(0, 0, survey.client)))
        real.append(survey.lengths if order is None else survey.lengths[order])
        padded += [np.full(len(batch), batch.max(initial=0)) for batch in np.split(real[-1], sizes.cumsum())]
    if not real:
        raise DataError("The clients have no examples.")
    ax = _axes(ax)
    for lengths, label, colour in (padded, "padded to", "tab:orange"), (real, "real length", "tab:blue"):
        ordered = np.sort(np.concatenate(lengths))
        at = np.unique(np.linspace(0, len(ordered) - 1, 2000).astype(int))
        ax.fill_between(100 * (at + 1) / len(ordered), ordered[at], step="pre", color=colour, label=label, linewidth=0)
    ratio = sum(map(np.sum, padded)) / max(sum(map(np.sum, real)), 1)
    ax.set(
        xlabel="% of examples, shortest first",
        ylabel="length",
        title=f"{ratio:.2f} cells per real one",
        xlim=(0, 100),
        ylim=0,
    )
    ax.legend(loc="upper left")
    return ax


def row_readers(fed: FederatedModel, clients: Any, layer: Any = None, *, ax: Axes | None = None) -> Axes:
    """Plots how many clients read each row, for all embedding tables or those of one layer or layer name."""
    tables = evaluation.readers(fed._server, as_clients(clients))
    name = getattr(layer, "name", layer)
    if not tables:
        raise ArgumentError("The model has no table whose readers can be found. See fed.summary() for why.")
    if layer is not None:
        _require(name, {owner: None for owner, _, _ in tables}, "The layers with tables are")
    ax, lines = _axes(ax), []
    for owner, rows, readers in tables:
        if layer is None or owner == name:
            label = f"{owner}: {len(readers):,} of {rows:,} rows are read"
            ranks = np.arange(1, len(readers) + 1)
            lines += ax.loglog(ranks, np.sort(readers)[::-1], drawstyle="steps-post", label=label)
    ax.set(xlabel="rows, the most read first", ylabel="clients that read the row", title="Readers per row")
    _legend(ax, lines, fontsize="small")
    return ax


def client_metric(per_client: Any, metric: str = "loss", *, ax: Axes | None = None) -> Axes:
    """Plots a histogram of one metric over clients, from `fed.evaluate_clients` or `context.clients`."""
    _require(metric, per_client, "The table has")
    if per_client[metric].dtype == object:
        raise ArgumentError(
            f"{metric!r} has several numbers for each client. Put one of them into a column of its own."
        )
    values = per_client[metric].to_numpy(float)
    values = values[np.isfinite(values)]
    if not len(values):
        raise DataError(f"No client has a finite value of {metric!r}.")
    ax = _axes(ax)
    ax.hist(values, bins=_bins(values))
    ax.axvline(np.median(values), color="black", linestyle="--", label=f"median {np.median(values):.3g}")
    ax.set_xlabel(metric, **_AS_TEXT)
    ax.set_ylabel("clients")
    ax.set_title(f"{metric} of {len(values):,} clients", **_AS_TEXT)
    ax.legend()
    return ax


def describe(table: Any, columns: str | Sequence[str] | None = None, *, ax: Axes | None = None) -> Any:
    """Plots what `kf.describe` returned: a panel for each column, with a row for each client or one for all.

    Categories are shown as shares, and other numbers by their quartiles, mean and standard deviation. Returns the axes
    of a single column, and otherwise a list of them.
    """
    if list(getattr(table, "columns", ())) != totals.FIGURES:
        raise ArgumentError(f"`table` must be what kf.describe returned. Received: {table!r:.80}.")
    by_column = dict(iter(table.groupby(level="column", sort=False)))
    names = [columns] if isinstance(columns, str) else list(by_column if columns is None else columns)
    for name in names:
        _require(name, by_column, "The table has")
    rows = max(map(len, by_column.values()), default=0)
    if not 0 < len(names) <= (_MAX_PANELS if ax is None else 1) or rows > _MAX_ROWS:
        raise ArgumentError(
            f"This draws 1 to {_MAX_PANELS} columns, or one on `ax`, for at most {_MAX_ROWS} clients. There are "
            f"{len(names)} columns of {rows}. Choose some with `columns`, or with table.loc[clients]."
        )
    across = min(len(names), 3)
    down = -(-len(names) // across)
    if ax is None:
        figure = _pyplot().figure(figsize=(4 * across, down * (1.3 + 0.3 * rows)), layout="constrained")
    panels = [ax] if ax else [figure.add_subplot(down, across, number + 1) for number in range(len(names))]
    for panel, name in zip(panels, names, strict=True):
        part = by_column[name]
        is_categorical = any(part["categories"]) and part["categories"][part["mean"].notna()].notna().all()
        (_shares if is_categorical else _spreads)(panel, part)
        clients = part.index.get_level_values(0) if part.index.nlevels > 1 else ["all"]
        panel.set_yticks(range(len(part)), list(map(_name, clients)), **_AS_TEXT)
        panel.set_ylim(len(part) - 0.5, -0.5)
        gaps = part["missing"].sum()
        panel.set_title(f"{name}{f' ({gaps:,.0f} missing)' * bool(gaps)}", fontsize="medium", **_AS_TEXT)
    return panels[0] if isinstance(columns, str) else panels


def _shares(ax: Axes, part: Any) -> None:
    """Draws a bar for each row of a column's figures, divided among its commonest categories."""
    each = [collections.Counter(found or {}) for found in part["categories"]]
    shown = sorted(value for value, _ in sum(each, collections.Counter()).most_common(9))
    sizes = np.array([counts.total() for counts in each]) + part["suppressed"].fillna(0).to_numpy()
    left, bars = np.zeros(len(part)), []
    for value in shown:
        shares = 100 * np.array([counts[value] for counts in each]) / np.maximum(sizes, 1)
        bars.append(ax.barh(range(len(part)), shares, left=left, label=_name(value)[:16]))
        left += shares
    if (rest := 100 * (sizes > 0) - left).max() > 1e-6:
        bars.append(ax.barh(range(len(part)), rest, left=left, color="lightgrey", label="other"))
    ax.set(xlim=(0, 100), xlabel="% of examples")
    _legend(ax, bars, loc="upper left", bbox_to_anchor=(1, 1.05), fontsize="x-small", ncols=1 + (len(bars) > 5))


def _spreads(ax: Axes, part: Any) -> None:
    """Draws a box of the quartiles for each row of a column's figures, with the mean and one standard deviation."""
    rows = np.arange(len(part))
    ax.use_sticky_edges = False
    ax.barh(rows, part["75%"] - part["25%"], 0.6, part["25%"], color="lightsteelblue")
    ax.vlines(part["50%"], rows - 0.3, rows + 0.3, color="tab:blue")
    ax.errorbar(part["mean"], rows, xerr=part["std"], fmt="o", color="black", markersize=3, linewidth=0.8)
    ax.set_xlabel("quartiles, and mean ± std")
    for row in np.flatnonzero(part[["mean", "50%"]].isna().all(axis=1)).tolist():
        ax.text(0.5, row, "nothing to show", ha="center", va="center", color="grey", transform=ax.get_yaxis_transform())


def _legend(ax: Axes, drawn: Sequence[Any], **options: Any) -> None:
    """Draws a legend for `drawn` and for what the axes already had.

    The labels are set afterwards, since Matplotlib leaves out one that starts with `_`.
    """
    for artist in drawn:
        artist.keras_fed_text = True  # a mark by which a later legend on these axes finds it
    ours = [each for each in (*ax.lines, *ax.containers) if hasattr(each, "keras_fed_text")]
    handles: list[Any] = [
        *(each for each in ax.get_legend_handles_labels()[0] if not hasattr(each, "keras_fed_text")),
        *ours,
    ]
    texts = ax.legend(handles, [" "] * len(handles), **options).get_texts()
    for text, handle in zip(texts, handles, strict=True):
        text.set(text=handle.get_label(), **(_AS_TEXT if hasattr(handle, "keras_fed_text") else {}))


def _histogram(ax: Axes, sizes: np.ndarray) -> Axes:
    if len(sizes) and sizes.min() > 0 and sizes.max() > 30 * sizes.min():
        ax.hist(sizes, bins=np.geomspace(sizes.min(), sizes.max() + 1, _bins(sizes) + 1).tolist())
        ax.set_xscale("log")
    else:
        ax.hist(sizes, bins=_bins(sizes))
    return ax


def _bins(values: np.ndarray) -> int:
    return int(np.clip(np.sqrt(len(values)), 5, 40))


def _name(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def _require(name: Any, available: Mapping[Any, Any], having: str) -> None:
    if name not in available:
        raise ArgumentError(f"There is no {name!r}. {having} {list(available)}.{suggestion(name, available)}")


def _pyplot() -> Any:
    return require("matplotlib.pyplot", "plot", "Plotting")


def _axes(ax: Axes | None) -> Axes:
    return _pyplot().subplots(figsize=(6, 3.6), layout="constrained")[1] if ax is None else ax
