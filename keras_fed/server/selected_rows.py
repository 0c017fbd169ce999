"""The rows that a private run with `select_rows` trains. Like the count of private rounds, they are never undone."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_fed import keras_internals
from keras_fed.backends.common import optimizers
from keras_fed.backends.common.plan import ModelPlan, ModelWeight
from keras_fed.client.trainer import Reading
from keras_fed.errors import ArgumentError, ModelError, SettingWarning
from keras_fed.privacy import GaussianDP, row_selection
from keras_fed.privacy.ledger import Ledger
from keras_fed.privacy.secret_random import Generators
from keras_fed.server.weights.optimizer import ServerOptimizer


class RowChoice(NamedTuple):
    """The `rows` selected from a weight's first `among` rows. If the weight has grown since, it has more."""

    variable: Any
    rows: np.ndarray
    among: int


class SelectedRows:
    """Selects rows and remembers them. Each row is judged once, and each selection counts in epsilon."""

    def __init__(self, privacy: GaussianDP | None, ledger: Ledger) -> None:
        self._selection, self._ledger = None if privacy is None else privacy.select_rows, ledger
        self._generators = Generators(None if privacy is None else privacy.key, ledger)
        self._choices: dict[int, RowChoice] = {}  # by the `id` of a variable, since positions can change

    @property
    def is_asked_for(self) -> bool:
        return self._selection is not None

    def by_position(self, plan: ModelPlan) -> dict[int, np.ndarray]:
        """Returns the selected rows of each weight that has a selection."""
        choices = ((i, self._choices.get(id(weight.variable))) for i, weight in enumerate(plan.weights))
        return {i: choice.rows for i, choice in choices if choice is not None}

    def candidates(self, plan: ModelPlan) -> dict[int, range]:
        """Returns the rows yet to be judged. Weights read by the same ids go by the first one's position."""
        found = {}
        for table in plan.tables:
            if waiting := self._waiting(plan, plan.positions(table)):
                found[waiting[0]] = range(min(self._choice(plan.weights[i]).among for i in waiting), table.rows)
        return found

    def check_population(self, clients: int) -> None:
        """Raises before the first selection if there are too few clients for any row, since each scores at most 1."""
        assert self._selection is not None
        if not self._choices and clients <= (needed := row_selection.THRESHOLD * self._selection.noise_multiplier):
            raise ArgumentError(
                f"With {self._selection}, a row needs more than {needed:.3g} readers to be trained, but there are only "
                f"{clients} clients. Pass more clients, lower that `noise_multiplier`, or leave `select_rows` out."
            )

    def choose(
        self, plan: ModelPlan, candidates: Mapping[int, range], scores: Mapping[int, np.ndarray], round_index: int
    ) -> None:
        """Selects among the `candidates`, given the sum of all clients' `scores`, and counts that in epsilon."""
        assert self._selection is not None
        multiplier = float(self._selection.noise_multiplier)
        purpose = f"selection among {candidates}"
        self._generators.claim(purpose, round_index, scores, multiplier, 1.0)
        random = self._generators.new(purpose, round_index)
        choices, hardly_read = [], []
        for first, among in candidates.items():
            places, is_noise = row_selection.select(scores[first], multiplier, random)
            passed, table = among.start + places, plan.weights[first].table
            assert table is not None
            for i in self._waiting(plan, plan.positions(table)):
                before = self._choice(plan.weights[i])
                rows = np.concatenate([before.rows, passed[passed >= before.among]])
                choices.append(RowChoice(before.variable, rows, among.stop))
            if is_noise:
                hardly_read.append(f"{len(passed):,} of {len(among):,} rows of {plan.weights[first].path!r}")
        self._ledger.record(1.0, multiplier)  # all clients take part, so sampling gains nothing
        self.restore(choices)
        if hardly_read:
            warnings.warn(
                f"`select_rows` kept {' and '.join(hardly_read)}, as noise alone could, and the others are frozen. "
                f"A row needs about {row_selection.THRESHOLD * multiplier:.3g} readers times the root of a client's "
                "number of rows. Start a run with more clients, or a lower `noise_multiplier` in RowSelection.",
                SettingWarning,
                stacklevel=2,
            )

    def _choice(self, weight: ModelWeight) -> RowChoice:
        return self._choices.get(id(weight.variable)) or RowChoice(weight.variable, np.zeros(0, np.int64), 0)

    def _waiting(self, plan: ModelPlan, positions: Iterable[int]) -> list[int]:
        """Returns those of the positions whose weights have rows yet to be judged."""
        weights = ((i, plan.weights[i]) for i in positions)
        return [i for i, w in weights if w.returns and _has_known_ids(w) and self._choice(w).among < w.shape[0]]

    def notes(self, plan: ModelPlan) -> Iterator[str]:
        for i, weight in enumerate(plan.weights if self.is_asked_for else ()):
            choice = self._choice(weight)
            if self._waiting(plan, [i]):
                yield f"The next round will select among {weight.shape[0] - choice.among:,} rows of {weight.path}."
            elif weight.returns and choice.among:
                yield f"{len(choice.rows):,} of the {choice.among:,} rows of {weight.path} are trained and get noise."
            elif weight.returns and weight.is_table:
                yield f"All rows of {weight.path} are trained and get noise, since its readers cannot be found."

    def state(self, weights: Sequence[Any]) -> list[dict[str, Any]]:
        """Returns the selections for a checkpoint, with each weight as its position in `weights`."""
        choices = ((i, self._choices.get(id(weight))) for i, weight in enumerate(weights))
        return [{"weight": i, "rows": c.rows, "among": c.among} for i, c in choices if c is not None]

    def restore(self, choices: Iterable[RowChoice]) -> None:
        self._choices |= {id(choice.variable): choice for choice in choices}


def from_state(state: Iterable[Mapping[str, Any]], weights: Sequence[Any]) -> list[RowChoice]:
    """Returns the selections that `SelectedRows.state` stored. Raises ValueError if they do not fit the weights."""
    choices = [RowChoice(weights[s["weight"]], np.asarray(s["rows"], np.int64), int(s["among"])) for s in state]
    for variable, rows, among in choices:
        if rows.ndim != 1 or among > variable.shape[0] or (np.diff(rows, prepend=-1, append=among) <= 0).any():
            raise ValueError(f"the selected rows are not rows of {keras_internals.path(variable)!r}")
    return choices


def scores(population: Iterable[Reading], candidates: Mapping[int, range]) -> dict[int, np.ndarray] | None:
    """Returns the sum of all clients' scores, or None if there is no client."""
    total = None
    for examples, tables, _ in population:
        total = total or row_selection.no_scores(candidates)
        reads = {i: row_selection.RowReaders(t.rows, t.readers) for t in tables for i in t.positions if i in candidates}
        row_selection.add_scores(total, candidates, reads, len(examples))
    return total


def check(plan: ModelPlan, optimizer: ServerOptimizer) -> None:
    """Raises if there are no rows to select, or if the server's step would move the frozen ones."""
    tables = [weight for weight in plan.weights if _has_known_ids(weight)]
    if not tables:
        hidden = [f" For {w.path!r}, {w.table.hidden_ids}." for w in plan.weights if w.table]
        why = f" None can be found, since {plan.why_plain}." if plan.analysis is None else "".join(hidden[:1])
        raise ModelError(
            f"`select_rows` needs an embedding table whose ids are known before training, and the model has none.{why} "
            "Leave `select_rows` out, and every weight gets noise."
        )
    for weight in (weight for weight in tables if weight.returns):
        mover = optimizers.stepping(optimizer.given, weight.variable)
        if keras_internals.decays(mover, weight.variable):
            cause, fix = "weight decay", "Exempt the table with `exclude_from_weight_decay`, or decay it on the clients"
        elif optimizers.is_stock(mover, "Ftrl"):
            cause, fix = "Ftrl", "Use another `server_optimizer`"
        elif getattr(weight.variable, "constraint", None) is not None and not optimizer.is_average():
            cause, fix = "use of its constraint", "Leave out the constraint or `server_optimizer`"
        else:
            continue
        raise ArgumentError(
            f"With `select_rows`, most rows of {weight.path!r} are frozen, but the server optimizer's {cause} would "
            f"move them. {fix}."
        )


def _has_known_ids(weight: ModelWeight) -> bool:
    return weight.table is not None and not weight.table.hidden_ids
