"""Describes the plan to users, for `fed.plan` and `fed.summary()`."""

import dataclasses
import shutil
import textwrap
from collections.abc import Iterator

from keras_fed.backends.common.plan import ModelPlan, ModelWeight
from keras_fed.core import settings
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


def entries(server: Server, plan: ModelPlan) -> list[PlanEntry]:
    aggregator = server.aggregator(plan)
    return [
        PlanEntry(
            w.path,
            w.shape,
            w.sparse,
            aggregator.name_for(i) if w.returns else "local" if w.local else "frozen",
            _reason(plan, w),
        )
        for i, w in enumerate(plan.weights)
    ]


def _reason(plan: ModelPlan, weight: ModelWeight) -> str:
    if weight.why_dense is not None:
        statistic = weight.changes and not weight.variable.trainable and plan.analysis is not None
        return (
            "it is state that bypasses the server's optimizer" if statistic and not weight.table else weight.why_dense
        )
    assert weight.table is not None
    sources = weight.table.id_columns
    shrinks = "; its unread rows shrink by a common factor" * weight.shrinks
    return f"it is looked up by {' and '.join(sources) or 'fixed ids'}{shrinks}"


def text(server: Server) -> str:
    """Returns the text of `fed.summary()`."""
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


def _notes(server: Server, plan: ModelPlan) -> Iterator[str]:
    sparse = [name for name, spec in plan.signature.specs.items() if spec.kind == "sparse"]
    if sparse:
        yield f"Sparse data: {', '.join(sparse)}."
    if (program := server.cache.program_of(plan)) is not None:
        yield server.front.describe(program)
    if not server.optimizer.moves_only_changed_rows() and any(w.sparse and w.returns for w in plan.weights):
        yield (
            f"The server's {type(server.optimizer.given).__name__} goes over all rows, so a round's cost follows the "
            "size of the tables. kf.optimizers.LazyAdam, without weight decay or averaging, updates only the rows "
            "that moved."
        )
    if transforms := server.config.update_transforms:
        names = [
            repr(t) if settings.is_stock(t) else settings.name_of(t).removeprefix(settings.CUSTOM) for t in transforms
        ]
        yield f"Each client's update goes through {', then '.join(names)}."
    yield from _payloads(plan)
    yield from server.selected.notes(plan)
    yield from server.aggregator(plan).notes()
    traffic = server.state.traffic
    for path, share in traffic.shares_read.items():
        yield f"Last round, a client read {f'{100 * share:.2g}' if share < 0.995 else 100}% of {path}."
    yield from _secure(server)
    if traffic.dense_bytes:
        total = traffic.download_bytes + traffic.upload_bytes
        saved = f", {traffic.dense_bytes / total:,.1f} times as much" * (traffic.dense_bytes > total > 0)
        plain = f" Sparse but not secure, it would be {size(traffic.plain_bytes)}." * bool(traffic.plain_bytes)
        rounds = server.round - traffic.since
        yield (
            f"Traffic in {rounds} round{'s' * (rounds != 1)}: {size(traffic.download_bytes)} down, "
            f"{size(traffic.upload_bytes)} up.{plain} All dense, it would be {size(traffic.dense_bytes)}{saved}."
        )


def _secure(server: Server) -> Iterator[str]:
    if server.groups is None:
        return
    settings, sizes = server.groups.settings, sorted({len(dealt) for dealt in server.groups.standing})
    if sizes:
        count, members = len(server.groups.standing), " to ".join(map(str, sorted({sizes[0], sizes[-1]})))
        yield (
            f"The server sees sums over {count:,} fixed group{'s' * (count > 1)} of {members} clients. Of {sizes[-1]}, "
            f"at least {settings._threshold(sizes[-1])} must finish."
        )
    unions = server.state.traffic.unions
    for path in dict.fromkeys(union.path for union in unions):
        rows, lone = ([getattr(union, name) for union in unions if union.path == path] for name in ("rows", "lone"))
        yield (
            f"Last round, a group's union had {sum(rows) / len(rows):,.0f} rows of {path}, and "
            f"{sum(lone) / max(sum(rows), 1):.0%} of them had one reader."
        )
    if unions and (readers := settings._readers(server.config.privacy)) > 1:
        yield f"A group trains only the rows that at least {readers} of its members read (`min_readers`)."
    elif settings.min_readers and any(union.lone for union in unions):
        yield "The change of a row with one reader is that client's own, without its name. See `min_readers`."


def _payloads(plan: ModelPlan) -> Iterator[str]:
    name = type(plan.config.algorithm).__name__
    if plan.payloads_by("down"):
        yield f"{name} also sends {size(plan.payload_bytes('down'))} down to each client."
    if plan.payloads_by("up"):
        up = size(plan.payload_bytes("up"))
        yield f"{name} also takes {up} from each client, which is averaged outside the rule and any transforms."
    if plan.payloads_by("client"):
        yield f"{name} keeps {size(plan.payload_bytes('client'))} with each client that has taken part."


def size(count: float) -> str:
    """Returns a number of bytes as text, such as "1.5 MB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"
