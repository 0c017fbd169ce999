"""Traces the model's own `train_step` or `test_step`, with a marker where the optimizer would act."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.experimental import sparse
from jax.extend.core import Primitive

from keras_fed import keras_internals
from keras_fed.backends.common import batches
from keras_fed.backends.common.flow.analysis import FlowAnalysis
from keras_fed.backends.common.flow.finder import KEPT_TRACES
from keras_fed.backends.common.flow.graph import FlowGraph, Role, Value, ancestors
from keras_fed.backends.common.optimizers import FreshOptimizer, rates_of_copies
from keras_fed.backends.common.tracing import HiddenUpdate, Untraceable, flat_logs, users_code
from keras_fed.backends.config import Config
from keras_fed.backends.jax import accelerators
from keras_fed.backends.jax.tracing import primitives
from keras_fed.backends.jax.tracing.recording import record
from keras_fed.backends.jax.tracing.size_branches import refusing_branches
from keras_fed.backends.jax.variables import peek
from keras_fed.data.batches.signature import Signature
from keras_fed.data.columns import STRING, ColumnSpec
from keras_fed.errors import ModelError
from keras_fed.keras_internals import preprocessing
from keras_fed.plumbing.muting import muted

Shapes = Sequence[Sequence[Any]]  # one for each of `JaxprStep.specs`

_LOCK = threading.RLock()  # a trace swaps attributes of the model

# Takes gradients, weights and the optimizer's counters, and gives the new weights and counters.
_MARKER = Primitive("optimizer_step")
_MARKER.multiple_results = True
_MARKER.def_abstract_eval(lambda *inputs, positions: inputs[len(positions) :])


def analyse(
    model: keras.Model, signature: Signature, training: bool, config: Config, sample: Sequence[np.ndarray] | None
) -> FlowAnalysis:
    """Traces the step for batches of as many shapes as it allows. Raises `Untraceable` if it allows none."""
    if any(spec.dtype == STRING for spec in signature.specs.values()):
        raise Untraceable("its labels are text")
    if any(spec.kind == "sparse" and None in spec.shape for spec in signature.specs.values()):
        raise Untraceable("the width of a sparse input varies")
    trace, shapes = functools.partial(JaxprStep, model, signature, training, config), _shapes(signature, sample)
    # Inputs of open length may have to be equally long, as words and the words that follow them do.
    attempts = [_symbolic(signature, shapes, open_axes) for open_axes in ("all", "equal", "entries")]
    *general, last = {str(attempt): attempt for attempt in attempts}.values()
    for attempt in general:
        with contextlib.suppress(Untraceable):
            return trace(attempt).analysis
    return trace(last).analysis


class JaxprStep:
    """One step on one batch, as a graph.

    Attributes:
        specs: The arrays of the batch, as in `Signature.arrays`. Sizes may be symbolic, and several may be one symbol.
            In place of a sparse column's shape comes an empty array, of the shape `(examples, 0)`.
        fits_all: Whether it `fits` every batch of its signature.
        variables: The variables that it reads or writes, without those of its optimizer.
        optimizer: What the step saw as `model.optimizer`.
        counters: That optimizer's `scalar_state`.
        logs: For each name that the step returns: None for a metric's result, else the shape of the plain number.
    """

    def __init__(
        self, model: keras.Model, signature: Signature, training: bool, config: Config, shapes: Shapes
    ) -> None:
        self._model, self._signature, self._training, self._config = model, signature, training, config
        of_shapes = functools.partial(JaxprStep, model, signature, training, config)
        self._others = functools.lru_cache(KEPT_TRACES)(of_shapes)
        dtypes = [batches.tensor_dtype(array.dtype) for array in signature.arrays()]
        self.specs = list(map(jax.ShapeDtypeStruct, shapes, dtypes))
        self.symbols = list(dict.fromkeys(n for shape in shapes for n in shape if jax.export.is_symbolic_dim(n)))
        self.is_symbolic, self.columns = bool(self.symbols), list(signature.specs)
        self.fits_all = str(shapes) == str(_symbolic(signature, shapes, "all"))
        with _LOCK:
            self.optimizer = _fresh_optimizer(model) if training and model.optimizer is not None else None
            self.counters = keras_internals.scalar_state(self.optimizer.optimizer) if self.optimizer else {}
            self.graph = self._record()
        self.analysis = analysis = FlowAnalysis(self.graph, self)
        self.assigns, self.has_gradient = analysis.assigns, analysis.has_gradient
        self.variables = [v for v in self.graph.variables.values() if self.reads(v)]
        self.logs = {name: self._plain_shape(name, value) for name, value in self.graph.outputs.items()}

    def reads(self, variable: Any) -> bool:
        return self.analysis.uses(variable) or self.has_gradient(variable)

    def sizes(self, shapes: Shapes) -> dict[str, int]:
        """Returns the value of each symbol in a batch of these shapes."""
        pairs = (
            pair
            for spec, shape in zip(self.specs, shapes, strict=True)
            for pair in zip(spec.shape, shape, strict=False)
        )
        return {str(symbol): int(size) for symbol, size in pairs if not isinstance(symbol, int)}

    def fits(self, shapes: Shapes) -> bool:
        sizes = self.sizes(shapes)
        return all(
            tuple(sizes.get(str(n), n) for n in s.shape) == tuple(t) for s, t in zip(self.specs, shapes, strict=True)
        )

    def for_shapes(self, shapes: Shapes) -> JaxprStep:
        """Returns the step for batches of just these shapes."""
        with _LOCK:
            try:
                return self._others(tuple(tuple(map(int, shape)) for shape in shapes))
            except Untraceable as error:  # the batch does not fit the model, which the model's own error explains
                raise error.__cause__ or error from None

    def _record(self) -> FlowGraph:
        model, optimizer = self._model, self.optimizer and self.optimizer.optimizer
        of_optimizer = [optimizer.variables if optimizer else []] * self._training
        groups = [model.trainable_variables, model.non_trainable_variables, *of_optimizer, model.metrics_variables]
        own = keras_internals.optimizer_variables(optimizer) if optimizer else []
        others = [*keras_internals.weights(model), *keras_internals.metric_variables(model)]
        others += [*keras_internals.held_variables(model), *keras_internals.loss_variables(model)]
        variables = keras_internals.distinct([*own, *itertools.chain(*groups), *others])
        positions = {id(variable): i for i, variable in enumerate(variables)}
        readable = list(variables)
        for pair in self.optimizer.pairs if self.optimizer else ():  # a layer or a loss may hold the user's optimizer
            for users, client in keras_internals.count_and_rate(*pair):
                readable += [users] * (id(users) not in positions)
                positions[id(users)] = positions[id(client)]
        names: list[str] = []

        def step(*arrays: Any) -> list[Any]:
            values, parts = list(arrays[: len(variables)]), arrays[len(variables) :]
            state = tuple([arrays[positions[id(variable)]] for variable in group] for group in groups)
            batch = batches.nest(self._signature, batches.columns(self._signature, parts, _column))
            logs, state = keras_internals.run_step(model, self._training, batch, state)
            if [len(group) for group in state] != [len(group) for group in groups]:
                raise Untraceable("it returns another state than it is given")
            for variable, value in zip(itertools.chain(*groups), itertools.chain(*state), strict=True):
                if value is not arrays[at := positions[id(variable)]]:  # a variable may be in two of the lists
                    values[at] = jnp.asarray(value, arrays[at].dtype)
            logs = {name: value for name, value in flat_logs(logs).items() if not isinstance(value, str)}
            names[:] = logs
            return [*values, *map(keras.ops.convert_to_tensor, logs.values())]

        # Outside a `StatelessScope`, a variable gives its array, which the trace would hold as a constant. An alias
        # tells such a read from the use of an array that the model has kept, such as its first weights.
        with self._tracing(optimizer), _aliased(readable) as aliases:
            held = {alias: positions[id(variable)] for variable, alias in zip(readable, aliases, strict=True)}
            specs = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in map(peek, variables)]
            graph, inputs, outputs = record(step, [*specs, *self.specs], held)
            for variable, alias in zip(readable, aliases, strict=True):
                if id(keras_internals.raw_value(variable)) != alias:
                    raise HiddenUpdate(f"it assigns to {variable.path!r} outside a StatelessScope")
        graph.batch = dict(zip(inputs[len(variables) :], (a.column for a in self._signature.arrays()), strict=True))
        graph.variables = dict(list(zip(inputs, variables, strict=False))[len(own) :])
        ends = dict(zip(inputs[: len(variables)], outputs, strict=False))
        graph.final = {start: ends[start] for start in graph.variables if ends[start] is not start}
        graph.outputs = dict(zip(names, outputs[len(variables) :], strict=True))
        graph.counters = {inputs[positions[id(counter)]]: counter for counter in self.counters.values()}
        self._mark_updates(graph, {start: ends[start] for start in inputs[: len(own)]})
        return graph

    def _mark_updates(self, graph: FlowGraph, of_optimizer: dict[Value, Value]) -> None:
        """Notes the optimizer's steps in the graph, and checks that nothing else handles its state."""
        counters = list(graph.counters)
        for op in graph.ops:
            if op.name == _MARKER.name:
                op.role, weights = Role.UPDATE, self._model.trainable_variables
                graph.updates[op] = trained = [weights[i] for i in op.params["positions"]]
                if op.inputs[2 * len(trained) :] != counters:
                    raise HiddenUpdate("it changes the state of its optimizer")
                counters = op.outputs[len(trained) :]
            elif any(inner.name == _MARKER.name for inner in op.with_inner()):
                raise HiddenUpdate("its optimizer is called inside a branch or a loop")
        graph.prune()
        slots = [start for start in of_optimizer if start not in graph.counters]
        if [of_optimizer[start] for start in graph.counters] != counters or any(
            of_optimizer[s] is not s for s in slots
        ):
            raise HiddenUpdate("it changes the state of its optimizer")
        if any(slot.users or slot in (*graph.outputs.values(), *graph.final.values()) for slot in slots):
            raise HiddenUpdate("it reads the slots of its optimizer")

    @contextlib.contextmanager
    def _tracing(self, optimizer: Any) -> Iterator[None]:
        model, swapped = self._model, {"optimizer": optimizer} if optimizer else {}
        if optimizer:
            trains = functools.partial(self._config.trains, model)
            marked = functools.partial(_marked_step, optimizer, model.trainable_variables, trains)
            vars(optimizer).update(stateless_apply=marked, apply=functools.partial(_in_scope, model, optimizer, marked))
        with (
            keras_internals.attributes(model, **swapped),
            rates_of_copies(self.optimizer.pairs if self.optimizer else ()),
            preprocessing.local_moments(model, self._config.local),
            refusing_branches(self.symbols),
            muted("Explicitly requested dtype"),
            _without_cudnn(model),
            keras_internals.marking_labels(primitives.as_labels),
            users_code(),
        ):
            yield

    def _plain_shape(self, name: str, value: Value) -> tuple[int, ...] | None:
        """Returns None if a log is computed from the metrics' new state alone, and otherwise its shape."""
        graph, state = self.graph, set(map(id, keras_internals.metric_variables(self._model)))
        ends = {graph.final.get(start, start) for start, variable in graph.variables.items() if id(variable) in state}
        inputs = {v for v in ancestors([value], ends) if v in ends or (v.constant is None and not v.op)}
        if inputs and inputs <= ends:
            return None
        if not all(isinstance(size, int) for size in value.shape):
            raise ModelError(
                f"The step returns {name!r} with the shape {value.shape}, which varies, so it cannot be averaged "
                "over batches. Return its mean, or leave it out."
            )
        return value.shape


@contextlib.contextmanager
def _aliased(variables: Sequence[Any]) -> Iterator[list[int]]:
    """Gives each variable another array in the same memory until the block ends, and yields the `id` of each."""
    aliases = [jax.make_array_from_single_device_arrays(a.shape, a.sharding, [a]) for a in map(peek, variables)]
    try:
        with keras_internals.holding(variables, aliases):
            yield list(map(id, aliases))
    finally:
        aliases.clear()  # frames outlive a trace, and an alias makes the next write of some rows copy them all


def _fresh_optimizer(model: keras.Model) -> FreshOptimizer:
    """Returns a copy of the model's optimizer that has all its counters, but slots for one number only."""
    pairs = [(keras_internals.stand_in(w, (1,) * len(w.shape)), w) for w in model.trainable_variables[:1]]
    fresh = FreshOptimizer(model.optimizer, pairs)
    fresh.build([stand_in for stand_in, _ in pairs])
    return fresh


def _marked_step(
    optimizer: Any,
    weights: list[Any],
    trains: Callable[[Any], bool],
    optimizer_variables: Sequence[Any],
    grads: Sequence[Any],
    trainable_variables: Sequence[Any],
) -> tuple[list[Any], list[Any]]:
    """Takes the place of `stateless_apply`, and has the names of its arguments."""
    if not len(grads) == len(trainable_variables) == len(weights) or len(optimizer_variables) != len(
        optimizer.variables
    ):
        raise HiddenUpdate("it gives its optimizer other variables than the model's trainable ones")
    if all(gradient is None for gradient in grads):
        raise Untraceable("No gradients provided for any variable")
    values, state = list(trainable_variables), dict(zip(map(id, optimizer.variables), optimizer_variables, strict=True))
    positions = tuple(i for i, weight in enumerate(weights) if grads[i] is not None and trains(weight))
    if positions:
        counters = list(keras_internals.scalar_state(optimizer).values())
        gradients = [keras.ops.convert_to_tensor(grads[i], sparse=False) for i in positions]
        given = [*(values[i] for i in positions), *(state.get(id(v), v.value) for v in counters)]
        results = iter(_MARKER.bind(*gradients, *given, positions=positions))
        values = [next(results) if i in positions else value for i, value in enumerate(values)]
        state.update(zip(map(id, counters), results, strict=True))
    return values, [state[id(variable)] for variable in optimizer.variables]


def _in_scope(model: keras.Model, optimizer: Any, marked: Any, grads: Any, trainable_variables: Any = None) -> None:
    """Takes the place of `apply`, which a step may call in a `StatelessScope` of its own."""
    weights = model.trainable_variables
    given = dict(zip(map(id, weights if trainable_variables is None else trainable_variables), grads, strict=True))
    if not given.keys() <= set(map(id, weights)):
        raise HiddenUpdate("it gives its optimizer other variables than the model's trainable ones")
    values, state = marked(
        [v.value for v in optimizer.variables], [given.get(id(w)) for w in weights], [w.value for w in weights]
    )
    for variable, value in zip([*weights, *optimizer.variables], [*values, *state], strict=True):
        variable.assign(value)


@contextlib.contextmanager
def _without_cudnn(model: keras.Model) -> Iterator[None]:
    """Keeps recurrent layers from choosing cuDNN's kernel, which can be neither padded nor stacked."""
    with contextlib.ExitStack() as swaps:
        for layer in keras_internals.layers(model) if accelerators.names() else ():
            if getattr(layer, "use_cudnn", None) == "auto":
                swaps.enter_context(keras_internals.attributes(layer, use_cudnn=False))
        yield


def _shapes(signature: Signature, sample: Sequence[np.ndarray] | None) -> list[tuple[int, ...]]:
    """Returns the shapes of a batch's arrays as `JaxprStep.specs` has them. Without a sample, it makes them up."""

    def column(spec: ColumnSpec, parts: list[Any]) -> list[tuple[int, ...]]:
        shapes = [tuple(size or 32 if sample is None else size for size in part.shape) for part in parts]
        if sample is None and spec.shared:
            return [(1, *shapes[0][1:])]
        if spec.kind != "sparse":
            return shapes
        return [*shapes[:2], (32 if sample is None else int(parts[2][0]), 0)]

    return [*itertools.chain(*batches.columns(signature, sample or signature.arrays(), column).values())]


def _symbolic(signature: Signature, shapes: Shapes, open_axes: str) -> list[tuple[Any, ...]]:
    """Returns the shapes with symbols for the sizes that vary.

    Args:
        open_axes: "all" gives each length its own symbol, and "equal" the same to those that are equal in `shapes`.
            With "entries", only the numbers of entries in sparse columns get one.
    """
    scope, numbers = jax.export.SymbolicScope(), itertools.count()

    def symbol(name: str, size: int) -> Any:
        return size if open_axes == "entries" and name[0] != "e" else jax.export.symbolic_shape(name, scope=scope)[0]

    def lengths(declared: Sequence[int | None], sizes: Sequence[int]) -> list[Any]:
        names = (f"t{next(numbers) if open_axes == 'all' else size}" for size in sizes)
        return [
            size if fixed is not None else symbol(name, size)
            for fixed, size, name in zip(declared, sizes, names, strict=True)
        ]

    def column(spec: ColumnSpec, parts: list[Any]) -> list[tuple[Any, ...]]:
        first, *rest = parts[-1]
        if spec.kind == "sparse":
            entries = symbol(f"e{next(numbers)}", 0)
            (examples,) = lengths([None], [first]) if spec.shared else [symbol("b", first)]
            return [(entries, parts[0][1]), (entries,), (examples, 0)]
        return [(first if spec.shared else symbol("b", first), *lengths(spec.shape, rest))]

    return [*itertools.chain(*batches.columns(signature, shapes, column).values())]


def _column(spec: ColumnSpec, parts: list[Any]) -> Any:
    if spec.kind != "sparse":
        return parts[0][0] if spec.shared else parts[0]
    indices, values, empty = parts
    return sparse.BCOO((values, indices), shape=(empty.shape[0], *spec.shape), unique_indices=True)
