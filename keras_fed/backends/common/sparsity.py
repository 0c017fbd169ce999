"""The rules that decide whether a client can work on just the rows of a weight that it reads, and if not, why.

A backend reports what the ops of a step do with each weight, as a `StepAnalysis`. The verdict and the wording of its
reason come from here alone, so they are the same on every backend.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import keras

from keras_fed import keras_internals
from keras_fed.algorithms import payloads
from keras_fed.algorithms.algorithm import Algorithm, overrides
from keras_fed.backends.common import optimizers

_USED_WHOLE = "it is used whole"
_REGULARIZER = "a penalty other than L2 involves every row; L2, or an activity_regularizer, would keep it sparse"


class OpName(NamedTuple):
    """An op of the step, as a reason names it."""

    name: str
    type: str

    def __str__(self) -> str:
        return f"op {self.name!r} ({self.type})"


class RowUses(NamedTuple):
    """How a step uses a weight, and any others that it reads by the same row numbers, as under LoRA.

    Attributes:
        space: The backend's own record of the tensors that share these rows.
        looked_up: Whether an op picks rows by id, outside any loop or branch.
        looked_up_in_loop: Whether one does so inside a loop or branch.
        written: Whether the step writes to a weight other than through the optimizer.
        whole_use: Any other op that needs every row.
    """

    space: Any
    weights: list[Any]
    looked_up: bool
    looked_up_in_loop: bool
    written: bool
    whole_use: OpName | None


class IdOrigin(NamedTuple):
    """What the ids of a table's lookups are computed from.

    Attributes:
        columns: The columns of the data.
        variables: The variables, other than the state of seed generators.
        drawn: Whether the model draws some of the ids at random.
        unseeded_op: The type of a random op among them that does not follow a seed.
        changing_vocabulary: Whether they come from a hash table that the step writes to.
        unrepeatable_op: The type of any other op that may give another result each time.
        known_rank: Whether all tensors of ids have a rank that is known before the step runs.
    """

    columns: list[str]
    variables: list[Any]
    drawn: bool
    unseeded_op: str | None
    changing_vocabulary: bool
    unrepeatable_op: str | None
    known_rank: bool


class UnreadForm(enum.Enum):
    """What a tensor holds in a row that is not read."""

    ZERO = enum.auto()
    UNIFORM = enum.auto()  # one number throughout
    LINEAR = enum.auto()  # the weight's row times one number
    SQUARE = enum.auto()  # its square times one number
    OTHER = enum.auto()


class Unread(NamedTuple):
    """The form of a tensor's unread rows."""

    form: UnreadForm
    weight: int | None = None  # the `id` of the weight that a LINEAR or SQUARE form is of


class UnreadGradient(enum.Enum):
    """What a weight's gradient holds in the rows that a batch does not read."""

    ZERO = enum.auto()
    LINEAR = enum.auto()  # the row itself times one number, as under an L2 penalty
    OTHER = enum.auto()

    @classmethod
    def of(cls, weight: Any, forms: Iterable[Unread]) -> UnreadGradient:
        """Returns the verdict on a weight, given the form of each dense gradient that the step has for it."""
        rest = set(forms) - {Unread(UnreadForm.ZERO)}
        if not rest:
            return cls.ZERO
        return cls.LINEAR if rest == {Unread(UnreadForm.LINEAR, id(weight))} else cls.OTHER


class UnreadRows(NamedTuple):
    """What a step does with the rows of a table that it does not read. Weights go by their `id`.

    Attributes:
        gradients: For each weight that has a gradient.
        in_norm: The weights whose squared norm the step computes.
        in_other_sum: Whether unread rows enter any other sum.
        opaque_op: An op that gives every row a value of its own.
        gradient_follows_ids: Whether gradients are put back only into rows that were looked up.
    """

    gradients: Mapping[int, UnreadGradient]
    in_norm: set[int]
    in_other_sum: bool
    opaque_op: OpName | None
    gradient_follows_ids: bool


def sort_sums(sums: Iterable[tuple[Unread, bool]]) -> tuple[set[int], bool]:
    """Returns `in_norm` and `in_other_sum`, given the form of each summed tensor and whether it is squared."""
    in_norm, in_other_sum = set(), False
    for (form, weight), squares in sums:
        if form is (UnreadForm.LINEAR if squares else UnreadForm.SQUARE) and weight is not None:
            in_norm.add(weight)
        elif form is not UnreadForm.ZERO:
            in_other_sum = True
    return in_norm, in_other_sum


class StepAnalysis(Protocol):
    """What a backend can tell about one traced step."""

    step: Any  # the trace itself

    def optimized_variables(self) -> list[Any]:
        """Returns the variables that the step hands to its optimizer."""

    def read_only_variables(self) -> list[Any]:
        """Returns the variables that the step does not assign to, without the state of its optimizer."""

    def has_gradient(self, variable: Any) -> bool: ...

    def changes(self, variable: Any) -> bool: ...

    def uses(self, variable: Any) -> bool: ...

    def row_uses(self, weight: Any, weights: list[Any]) -> RowUses:
        """Follows the rows of one of the model's `weights` through the step."""

    def id_origin(self, uses: RowUses) -> IdOrigin: ...

    def unread_rows(self, uses: RowUses) -> UnreadRows: ...

    def densified_inputs(self, sparse: Collection[str]) -> list[str]:
        """Returns those of the sparse columns that the step makes dense at their full width."""

    def sparse_id_lists(self) -> set[str]:
        """Returns the sparse columns whose values, and not just their positions, pick rows of a weight."""


@dataclasses.dataclass(eq=False)
class Table:
    """An embedding table: one weight, or several, that the model reads only by rows and by the same ids.

    Attributes:
        space: As in `RowUses`.
        id_columns: The columns of the data that its ids come from.
        drawn: Whether the model draws some of its ids at random.
        hidden_ids: Why the rows that a client reads cannot be known before it trains.
        moves_unread: Why rows that a client never reads change other than by a common factor.
        dense: Any other reason to send it whole.
        could_be_sparse: Whether it travels whole only because of how the run was asked to go.
        shrinks: The `id` of each weight whose unread rows shrink.
        needs_norm: The `id` of each weight whose unread rows enter a penalty.
    """

    space: Any
    weights: list[Any]
    id_columns: list[str]
    drawn: bool
    hidden_ids: str | None = None
    moves_unread: str | None = None
    dense: str | None = None
    could_be_sparse: bool = False
    shrinks: set[int] = dataclasses.field(default_factory=set)
    needs_norm: set[int] = dataclasses.field(default_factory=set)

    @property
    def rows(self) -> int:
        return self.weights[0].shape[0]

    @property
    def why_dense(self) -> str | None:
        return self.hidden_ids or self.moves_unread or self.dense

    @property
    def has_proxy_row(self) -> bool:
        """Whether one more row stands for all the unread ones: it has their joint norm, and shrinks as they do."""
        return not self.why_dense and bool(self.shrinks or self.needs_norm)


class TrainingFacts(NamedTuple):
    """How the weights are trained, as far as that bears on which rows move."""

    optimizer: Any
    algorithm: Algorithm
    in_algorithm: Callable[[Any], bool]  # whether the algorithm's methods would get this weight, as a table
    local: set[int]  # the `id` of the storage of each local weight


def find_tables(
    analysis: StepAnalysis, weights: list[Any], training: TrainingFacts
) -> tuple[list[Table], dict[int, str]]:
    """Returns the embedding tables among the weights, and by `id` the reason why each other weight is not one."""
    tables: list[Table] = []
    reasons: dict[int, str] = {}
    id_sources: set[int] = set()
    for weight in weights:
        if any(weight is known for table in tables for known in table.weights):
            continue
        if not analysis.uses(weight):
            reasons[id(weight)] = "the model does not use it in this step"
        elif not len(weight.shape) or weight.shape[0] < 2:
            reasons[id(weight)] = _USED_WHOLE
        elif reason := _why_no_table(uses := analysis.row_uses(weight, weights)):
            reasons[id(weight)] = reason
        else:
            origin = analysis.id_origin(uses)
            tables.append(table := _table(analysis, uses, origin, training))
            id_sources |= set() if table.hidden_ids else _identities(origin.variables)
    # Ids are computed before any rows arrive, so a frozen table that maps ids to ids is needed whole.
    for table in tables:
        if id_sources & _identities(table.weights):
            table.dense = "the ids of another table are computed from it"
    return tables, reasons


def _identities(variables: list[Any]) -> set[int]:
    return {id(keras_internals.storage(variable)) for variable in variables}


def _why_no_table(uses: RowUses) -> str | None:
    if not uses.looked_up and (uses.whole_use or not uses.looked_up_in_loop):
        return _USED_WHOLE
    if uses.whole_use and not any(map(_has_own_regularizer, uses.weights)):
        return (
            f"it is looked up, but {uses.whole_use} uses all its rows too; "
            "a separate weight there would leave it sparse"
        )
    return None


def _has_own_regularizer(weight: Any) -> bool:
    """Whether a use of the whole weight may be a penalty. A backend's analysis follows L1 and L2 by itself."""
    stock = (keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2, type(None))
    return not isinstance(getattr(weight, "regularizer", None), stock)


def _table(analysis: StepAnalysis, uses: RowUses, origin: IdOrigin, training: TrainingFacts) -> Table:
    table = Table(uses.space, uses.weights, origin.columns, origin.drawn)
    table.hidden_ids = _why_ids_are_hidden(analysis, uses, origin, training)
    if uses.written:
        table.dense = "the step writes to it other than through model.optimizer, which would keep it sparse"
    if uses.whole_use:
        table.moves_unread = _REGULARIZER
    else:
        _judge_unread_rows(table, analysis.unread_rows(uses), training)
    return table


def _why_ids_are_hidden(analysis: StepAnalysis, uses: RowUses, origin: IdOrigin, training: TrainingFacts) -> str | None:
    if uses.looked_up_in_loop:
        return "it is looked up inside a loop or branch; looking it up before that would make it sparse"
    if origin.unseeded_op:
        return (
            f"its ids are drawn by a {origin.unseeded_op} op, which does not follow the seed; keras.random with a "
            "SeedGenerator would make it sparse"
        )
    sources = _identities(origin.variables)
    if any(map(analysis.changes, origin.variables)) or sources & (training.local | _identities(uses.weights)):
        return "its ids depend on weights that training changes; ids from the data alone would make it sparse"
    if origin.changing_vocabulary:
        return "its ids come from a hash table that the step changes; a fixed vocabulary would make it sparse"
    if origin.unrepeatable_op or not origin.known_rank:
        op = origin.unrepeatable_op
        cause = f"a {op} op, which may give others each time" if op else "a tensor of unknown rank"
        return f"its ids come from {cause}; computing them in the data would make it sparse"
    return None


def _judge_unread_rows(table: Table, unread: UnreadRows, training: TrainingFacts) -> None:
    """Notes on the table how training treats its unread rows, and any reason that follows to send it whole."""
    table.needs_norm |= unread.in_norm
    if unread.in_other_sum:
        table.moves_unread = _REGULARIZER
    for weight in table.weights:
        if (gradient := unread.gradients.get(id(weight))) is not None:
            table.moves_unread = table.moves_unread or _why_unread_rows_move(table, weight, gradient, training)
    if unread.opaque_op:
        table.dense = f"{unread.opaque_op} gives each of its rows a value, read or not"
    followed = (weight for weight in table.weights if id(weight) in table.shrinks | table.needs_norm)
    if any(keras_internals.dtype_of(weight).itemsize < 4 for weight in followed):
        table.dense = "its unread rows shrink, which is followed only in float32 or float64"
    if not unread.gradient_follows_ids:
        table.dense = "its gradient could not be traced to the rows that are read"


def _why_unread_rows_move(table: Table, weight: Any, gradient: UnreadGradient, training: TrainingFacts) -> str | None:
    """Returns why the optimizer or the algorithm moves unread rows unevenly. If they only shrink, it notes that."""
    algorithm, given = training.algorithm, training.in_algorithm(weight)
    optimizer = optimizers.stepping(training.optimizer, weight)
    optimizer = optimizers.plain_sgd_like(optimizer) if algorithm.plain_sgd else optimizer
    name, penalized = type(optimizer).__name__, gradient is UnreadGradient.LINEAR
    has_whole_payload = any(payload.shape is None for payload in payloads.declared(algorithm).values())
    if given and algorithm.moves_unread_rows:
        fix = "`applies_to`" if has_whole_payload else "`applies_to` or `moves_unread_rows`"
        fix = "correct_tables=False" if hasattr(algorithm, "correct_tables") else fix
        return f"{type(algorithm).__name__} can move rows that are not read; {fix} would keep it sparse"
    if given and has_whole_payload:
        table.dense = f"{type(algorithm).__name__} has a payload of its whole shape; `applies_to` would keep it sparse"
    if getattr(weight, "constraint", None) is not None:
        return "its constraint is applied to every row; constraining the looked-up rows instead would make it sparse"
    if gradient is UnreadGradient.OTHER:
        return "its gradient reaches rows that are not read; without that term it would be sparse"
    if penalized and not optimizers.is_linear(optimizer):
        return (
            f"its L2 penalty under {name}{' with clipvalue' if optimizer.clipvalue else ''} moves each unread row "
            "differently; plain SGD, weight_decay or an activity_regularizer would keep it sparse"
        )
    pulled = given and overrides(algorithm, "gradients") and keras_internals.decays(optimizer, weight)
    if pulled and not optimizers.is_linear(optimizer):
        return (
            f"{type(algorithm).__name__} gives its decaying rows a gradient, and {name} moves each differently; "
            "plain SGD would keep it sparse"
        )
    if penalized or pulled:
        table.needs_norm.add(id(weight))  # clipping sees the norm of the whole gradient
    if penalized or keras_internals.decays(optimizer, weight):
        table.shrinks.add(id(weight))
    if not optimizers.acts_row_by_row(optimizer):
        table.dense = f"{name} is not known to act row by row; SGD, Adam, Adagrad or RMSprop would keep it sparse"
    return None
