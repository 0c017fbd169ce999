"""Decides for each weight whether a client can work on just the rows that it reads, and if not, why."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.algorithms import payloads
from keras_fed.algorithms.algorithm import Algorithm, overrides
from keras_fed.backends.common import optimizers
from keras_fed.backends.common.plan import Table
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.tensorflow.sparsity import drawn_ids, row_analysis
from keras_fed.backends.tensorflow.sparsity.row_analysis import Ids, RowSpace, Unread, UnreadForm
from keras_fed.backends.tensorflow.tracing.graph import Node, Value, is_row_gather
from keras_fed.backends.tensorflow.tracing.trace import TracedStep

_REGULARIZER = "a penalty other than L2 involves every row; L2, or an activity_regularizer, would keep it sparse"


class TrainingFacts(NamedTuple):
    """How the weights are trained, as far as that bears on which rows move."""

    optimizer: Any
    algorithm: Algorithm
    in_algorithm: Callable[[Any], bool]  # whether the algorithm's methods would get this weight, as a table
    local: set[int]  # the `id` of the `tf.Variable` of each local weight


def find_tables(step: TracedStep, weights: list[Any], training: TrainingFacts) -> tuple[list[Table], dict[int, str]]:
    """The tables, and by `id` the reason why each other weight is none."""
    tables: list[Table] = []
    reasons: dict[int, str] = {}
    for weight in weights:
        if any(weight is known for table in tables for known in table.weights):
            continue
        handle = step.handle(weight)
        if handle is None or not handle.users:
            reasons[id(weight)] = "the model does not use it in this step"
        elif not len(weight.shape) or weight.shape[0] < 2:
            reasons[id(weight)] = "it is used whole"
        else:
            space = row_analysis.explore(step, weight, weights)
            verdict = _judge(step, space, training)
            if isinstance(verdict, Table):
                tables.append(verdict)
            else:
                reasons[id(weight)] = verdict
    _keep_id_sources_whole(step, tables)
    return tables, reasons


def _judge(step: TracedStep, space: RowSpace, training: TrainingFacts) -> Table | str:
    handles = [handle for handle in map(step.handle, space.weights) if handle]
    writes = [node for node in space.whole_uses if node.type.startswith(("Assign", "Resource")) and node.has_effect]
    loops = [n for n in space.whole_uses for h in handles if h in n.inputs and row_analysis.looks_up_inside(n, h)]
    others = [node for node in space.whole_uses if node not in writes and node not in loops]
    if not space.lookups and (others or not loops):
        return "it is used whole"
    if others and not any(map(_has_own_regularizer, space.weights)):
        use = min(others, key=lambda node: "gradient" in node.name)
        return (
            f"it is looked up, but op {use.name!r} ({use.type}) uses all its rows too; "
            "a separate weight there would leave it sparse"
        )
    table = Table(space, drawn=bool(drawn_ids.draws(step.graph.ancestors(ids.value for ids in space.ids()))))
    if loops:
        table.hidden_ids = "it is looked up inside a loop or branch; looking it up before that would make it sparse"
    else:
        table.hidden_ids = _why_ids_are_hidden(step, space, training)
    if writes:
        table.dense = "the step writes to it other than through model.optimizer, which would keep it sparse"
    if others:
        table.moves_unread = _REGULARIZER
    else:
        _follow_unread_rows(step, table, training)
    return table


def _has_own_regularizer(weight: Any) -> bool:
    """Whether a use of the whole weight may be a penalty. The search follows L1 and L2 by itself."""
    stock = (keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2, type(None))
    return not isinstance(getattr(weight, "regularizer", None), stock)


def _why_ids_are_hidden(step: TracedStep, space: RowSpace, training: TrainingFacts) -> str | None:
    sources = drawn_ids.sources(step, (ids.value for ids in space.ids()))
    inputs = [node.outputs[0] for node in sources if node.type == "Input"]
    variables = [step.variables[v] for v in inputs if v in step.variables and not drawn_ids.is_seed_state(step, v)]
    kinds = drawn_ids.op_types(sources)
    if unrepeatable := drawn_ids.unrepeatable(sources):
        return (
            f"its ids are drawn by a {min(unrepeatable)} op, which does not follow the seed; keras.random or "
            "tf.random.uniform would make it sparse"
        )
    if (
        any(map(step.changes, variables))
        or any(id(variable) in training.local for variable in variables)
        or any(step.handle(weight) in inputs for weight in space.weights)
    ):
        return "its ids depend on weights that training changes; ids from the data alone would make it sparse"
    if any(user.type.startswith("LookupTable") and user.has_effect for value in inputs for user in value.users):
        return "its ids come from a hash table that the step changes; a fixed vocabulary would make it sparse"
    # Loops and branches count as stateful even where they only assert something.
    effects = [n for n in sources if n.has_effect and not (n.type.endswith(("While", "If")) or drawn_ids.draws([n]))]
    unknown = [node.type for node in effects if node not in drawn_ids.advances(step, sources)]
    unknown += [kind for kind in kinds if "PyFunc" in kind or kind == "Timestamp"]
    if unknown or any(ids.value.shape is None for ids in space.ids()):
        cause = f"a {unknown[0]} op, which may give others each time" if unknown else "a tensor of unknown rank"
        return f"its ids come from {cause}; computing them in the data would make it sparse"
    return None


def _follow_unread_rows(step: TracedStep, table: Table, training: TrainingFacts) -> None:
    space = table.space
    for total in space.totals:
        form, weight = space.members[total.inputs[0]]
        if form is (UnreadForm.LINEAR if total.type == "L2Loss" else UnreadForm.SQUARE) and weight is not None:
            table.needs_norm.add(weight)
        elif form is not UnreadForm.ZERO:
            table.moves_unread = _REGULARIZER
    for weight in space.weights:
        if step.gradients(weight):
            table.moves_unread = table.moves_unread or _why_unread_rows_move(step, table, weight, training)
    if space.opaque:
        table.dense = (
            f"op {space.opaque[0].name!r} ({space.opaque[0].type}) gives each of its rows a value, read or not"
        )
    if any(
        tf_internals.tf_variable(w).dtype.size < 4 for w in space.weights if id(w) in table.shrinks | table.needs_norm
    ):
        table.dense = "its unread rows shrink, which is followed only in float32 or float64"
    sliced = [Ids(g.indices) for weight in space.weights for g in step.gradients(weight) if g.indices is not None]
    if not all(map(space.is_read, [*space.scatters.values(), *sliced])):
        table.dense = "its gradient could not be traced to the rows that are read"


def _why_unread_rows_move(step: TracedStep, table: Table, weight: Any, training: TrainingFacts) -> str | None:
    algorithm, given = training.algorithm, training.in_algorithm(weight)
    optimizer = optimizers.stepping(training.optimizer, weight)
    optimizer = optimizers.plain_sgd_like(optimizer) if algorithm.plain_sgd else optimizer
    name = type(optimizer).__name__
    forms = {table.space.members[g.values] for g in step.gradients(weight) if g.indices is None} - {
        Unread(UnreadForm.ZERO)
    }
    has_whole_payload = any(payload.shape is None for payload in payloads.declared(algorithm).values())
    if given and algorithm.moves_unread_rows:
        fix = "`applies_to`" if has_whole_payload else "`applies_to` or `moves_unread_rows`"
        fix = "correct_tables=False" if hasattr(algorithm, "correct_tables") else fix
        return f"{type(algorithm).__name__} can move rows that are not read; {fix} would keep it sparse"
    if given and has_whole_payload:
        table.dense = f"{type(algorithm).__name__} has a payload of its whole shape; `applies_to` would keep it sparse"
    if getattr(weight, "constraint", None) is not None:
        return "its constraint is applied to every row; constraining the looked-up rows instead would make it sparse"
    if forms - {Unread(UnreadForm.LINEAR, id(weight))}:
        return "its gradient reaches rows that are not read; without that term it would be sparse"
    if forms and not optimizers.is_linear(optimizer):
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
    if forms or pulled:
        table.needs_norm.add(id(weight))  # clipping sees the norm of the whole gradient
    if forms or keras_internals.decays(optimizer, weight):
        table.shrinks.add(id(weight))
    if not optimizers.acts_row_by_row(optimizer):
        table.dense = f"{name} is not known to act row by row; SGD, Adam, Adagrad or RMSprop would keep it sparse"
    return None


def _keep_id_sources_whole(step: TracedStep, tables: list[Table]) -> None:
    """Ids are computed before any rows arrive, so a frozen table that maps ids to ids is needed whole."""
    ids = [ids.value for table in tables if not table.hidden_ids for ids in table.space.ids()]
    sources = {node.outputs[0] for node in drawn_ids.sources(step, ids) if node.type == "Input"}
    for table in tables:
        if any(step.handle(weight) in sources for weight in table.weights):
            table.dense = "the ids of another table are computed from it"


def densified_inputs(step: TracedStep, sparse: list[str]) -> dict[str, Node]:
    """The sparse inputs that the step makes dense at their full width, each with the op that does."""
    found = {}
    for node in step.graph.nodes:
        if node.type in ("SparseToDense", "SparseTensorDenseAdd") and node.outputs[0].dtype != tf.bool:
            for name in step.columns(step.graph.ancestors(node.inputs[:1])):
                if name in sparse:
                    found[name] = node
    return found


def sparse_id_lists(step: TracedStep) -> set[str]:
    """The sparse columns whose values, and not just their positions, pick rows of a weight."""

    def reads_weights(nodes: list[Node]) -> bool:
        variables = (step.variables.get(node.outputs[0]) for node in nodes if node.type == "Input")
        return any(variable is not None and variable.dtype.is_floating for variable in variables)

    parts: dict[str, list[Value]] = {}
    for value, name in step.batch.items():
        parts.setdefault(name, []).append(value)
    values = {found[1].node: name for name, found in parts.items() if len(found) == 3}  # indices, values and shape
    names: set[str] = set()
    for node in step.graph.nodes:
        if is_row_gather(node) or node.type in row_analysis.SEGMENT_READS:
            table, ids = (step.graph.ancestors([value]) for value in node.inputs[:2])
            if reads_weights(table) and not step.columns(table) and not reads_weights(ids):
                names.update(values[source] for source in ids if source in values)
    return names
