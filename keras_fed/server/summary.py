"""The plan as users see it: `fed.plan` and `fed.summary()`."""

import dataclasses
import shutil
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from keras_fed.compiler.analysis import Plan, Weight
from keras_fed.server.server import Server


@dataclasses.dataclass(frozen=True)
class PlanEntry:
    """How one weight is trained.

    Attributes:
        path: The weight's path in the model. Paths need not be unique; entries are in the order of `model.weights`.
        shape: The weight's shape.
        sparse: Whether a client gets only the rows that it reads.
        rule: The name of its aggregation rule, `"local"`, or `"frozen"` if training does not change it.
        reason: Why it is sparse or dense, and for a dense table what would make it sparse.
    """

    path: str
    shape: tuple[int, ...]
    sparse: bool
    rule: str
    reason: str


def entries(server: Server, plan: Plan) -> list[PlanEntry]:
    rules = server.rules(plan).of
    return [
        PlanEntry(
            w.path,
            w.shape,
            w.sparse,
            rules[i].name if i in rules else "local" if w.local else "frozen",
            _reason(plan, w),
        )
        for i, w in enumerate(plan.weights)
    ]


def _reason(plan: Plan, weight: Weight) -> str:
    if weight.why_dense is not None:
        statistic = weight.changes and not weight.variable.trainable and plan.step is not None
        return (
            "it is state that bypasses the server's optimizer" if statistic and not weight.table else weight.why_dense
        )
    assert weight.table is not None
    sources = plan.id_columns(weight.table)
    shrinks = "; its unread rows shrink by a common factor" * weight.shrinks
    return f"it is looked up by {' and '.join(sources) or 'fixed ids'}{shrinks}"


def text(server: Server) -> str:
    plan = server.plan()
    rows = [("Weight", "Shape", "Kind", "Rule", "What travels", "Why")]
    for entry, weight in zip(entries(server, plan), plan.weights, strict=True):
        if weight.local:
            travels = "nothing"
        elif weight.sparse:
            travels = f"{size(weight.bytes / weight.shape[0])} per row read" + ", down only" * (not weight.changes)
        else:
            travels = size(weight.bytes) + ", down once" * (not weight.changes)
        rows.append(
            (entry.path, str(entry.shape), "sparse" if entry.sparse else "dense", entry.rule, travels, entry.reason)
        )
    return "\n".join(
        [
            f"Federated plan for {server.model.name!r}",
            *_table(rows),
            *(textwrap.fill(note, _width()) for note in _notes(server, plan)),
        ]
    )


def _width() -> int:
    return shutil.get_terminal_size((120, 24)).columns - 1


def _table(rows: list[tuple[str, str, str, str, str, str]]) -> Iterator[str]:
    widths = [max(len(row[i]) for row in rows) + 2 for i in range(5)]
    terminal = _width()
    room = terminal - sum(widths)
    rule = "-" * min(terminal, sum(widths) + max(len(row[5]) for row in rows))
    for number, row in enumerate(rows):
        cells = "".join(cell.ljust(width) for cell, width in zip(row, widths, strict=False))
        if room >= 28:
            yield textwrap.fill(row[5], terminal, initial_indent=cells, subsequent_indent=" " * len(cells))
        else:  # reasons go below
            yield cells.rstrip()
            yield from textwrap.wrap(row[5] * bool(number), terminal, initial_indent="    ", subsequent_indent="    ")
        if number in (0, len(rows) - 1):
            yield rule


def _notes(server: Server, plan: Plan) -> Iterator[str]:
    sparse = [name for name, spec in plan.signature.specs.items() if spec.kind == "sparse"]
    if sparse:
        yield f"Sparse data: {', '.join(sparse)}."
    if (worker := server.site.worker_of(plan)) is not None:
        yield server.runner.describe(worker)
    if not server.optimizer.moves_only_changed_rows() and any(w.sparse and w.returns for w in plan.weights):
        yield (
            f"The server's {type(server.optimizer.given).__name__} goes over all rows, so a round's cost follows the "
            "size "
            "of the tables. kf.optimizers.LazyAdam, without weight decay or averaging, updates only the rows that "
            "moved."
        )
    for positions, norm in server.rules(plan).demands.clips:
        yield f"Each client's update of {len(positions)} weights is clipped to the norm {norm:g}."
    if server.noise is not None:
        yield "Noise reaches every row, so a round's cost follows the size of the tables."
        yield f"Epsilon is {server.noise.epsilon():.3g}."
    if server.last_round is not None and server.last_round[0] is plan:
        yield from _usage(plan, *server.last_round[1:])
    traffic = server.traffic
    if traffic.dense_bytes:
        total = traffic.download_bytes + traffic.upload_bytes
        saved = f", {traffic.dense_bytes / total:,.1f} times as much" * (traffic.dense_bytes > total > 0)
        yield (
            f"Traffic in {server.round} round{'s' * (server.round != 1)}: {size(traffic.download_bytes)} down, "
            f"{size(traffic.upload_bytes)} up. All dense, it would be {size(traffic.dense_bytes)}{saved}."
        )


def _usage(plan: Plan, clients: int, usage: Mapping[int, Any]) -> Iterator[str]:
    for i, (rows, buffered, whole) in usage.items():
        weight = plan.weights[i]
        sent = "whole" if whole == clients or not weight.sparse else f"whole to {whole} clients" if whole else "by rows"
        merged = "in a dense buffer" if 2 * buffered > clients else "by sorted ids"
        share = f"{100 * rows / clients / weight.shape[0]:.2g}%".replace("1e+02", "100")
        yield f"Last round, a client read {share} of {weight.path}: sent {sent}, merged {merged}."


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"
