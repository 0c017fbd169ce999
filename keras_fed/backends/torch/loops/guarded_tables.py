"""Lets a step's own Python code run on compact tables, and proves of every step that whole ones would give the same.

In place of each sparse weight, the code gets a tensor that has the weight's shape but holds only the client's rows.
So does all that it computes from that row by row, and the gradient. Only operators on these tensors come through
here. They are recorded, and the row analysis must find that they do nothing which the plan does not allow.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import torch

from keras_fed import keras_internals
from keras_fed.backends.common.flow.analysis import FlowAnalysis
from keras_fed.backends.common.flow.graph import FlowGraph, Op, Role, Value
from keras_fed.backends.common.flow.rows import operands_along
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.torch.loops.client_rows import ClientRows
from keras_fed.backends.torch.tracing.aten import RESIZABLE, AtenCall, TensorForm, constant
from keras_fed.errors import ModelError
from keras_fed.plumbing import interrupts


@dataclasses.dataclass(eq=False)
class _Held:
    """What a `_Compact` holds.

    Attributes:
        axis: That of the rows. None for the gradient of a lookup or a sum, which is whole and only names its table.
        is_shared: Whether other tensors view its memory, which a write would not reach.
    """

    guard: GuardedTables
    rows: ClientRows
    axis: int | None
    tensor: torch.Tensor
    value: Value
    is_shared: bool = False


class _Compact(torch.Tensor):
    """A tensor that has the shape of a whole table, or of something computed from it, and holds some rows."""

    held: _Held

    @staticmethod
    def __new__(cls, held: _Held) -> _Compact:
        made = cls._make_wrapper_subclass(cls, held.value.shape, dtype=held.tensor.dtype, device=held.tensor.device)
        made.held = held
        return made

    def __repr__(self, **_: Any) -> str:
        return f"<{self.held.rows.count} rows of a tensor of shape {tuple(self.shape)}>"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, keras.Variable) for kind in types):
            return NotImplemented  # Keras calls again with the variables' tensors
        if function == torch.Tensor.data.__set__:  # no operator shows this write
            target, source = args
            if isinstance(target, torch.nn.Parameter) or not all(isinstance(tensor, _Compact) for tensor in args):
                held = (target if isinstance(target, _Compact) else source).held
                raise held.guard.fail(held.rows, "replaces its data")
            target.held = source.held
            return None
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
        # The gradient of a lookup or a sum is computed without the table, so it would not come through here.
        if (held := getattr(result, "__dict__", {}).pop("computed_from", None)) and result.grad_fn:
            result.grad_fn.register_prehook(lambda given: (held.guard.naming(held.rows, given[0]),))
        return result

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            call = AtenCall(operator, args, kwargs or {})
            first = next(tensor.held for tensor in call.tensors if isinstance(tensor, _Compact))
            return _Compact(first) if call.name in ("detach", "alias") else first.guard.run(call, first)


class GuardedTables:
    """Puts compact tables into a model for one step at a time.

    Args:
        stand_ins: By position, the variable that holds the client's rows of each sparse weight.
    """

    def __init__(self, plan: ModelPlan, rows: Sequence[ClientRows], stand_ins: Mapping[int, Any]) -> None:
        self._plan, by_position = plan, {i: own for own in rows for i in plan.positions(own.table)}
        self._weights = [(plan.weights[i].variable, by_position[i], v) for i, v in stand_ins.items()]
        parameters = {id(keras_internals.raw_value(weight)): weight for weight, _, _ in self._weights}
        places = ((m._parameters, name, p) for m in plan.model.modules() for name, p in m._parameters.items())
        self._places = [(holder, name, parameters[id(p)]) for holder, name, p in places if id(p) in parameters]
        self._parameters: dict[int, _Compact] = {}
        self._proved: set[Any] = set()

    def forget_client(self) -> None:
        self._parameters.clear()

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Returns the scope of one step. It raises if whole tables might have given another result."""
        self._graph, self._failure = FlowGraph(), list[ModelError]()
        self._tensors: dict[Value, torch.Tensor] = {}  # compact for the values in `_axes`
        self._axes: dict[Value, int] = {}
        self._plain: dict[int, tuple[torch.Tensor, Value]] = {}
        for weight, rows, stand_in in self._weights:
            value, tensor = Value(weight.shape, stand_in.dtype), keras_internals.raw_value(stand_in).detach()
            if id(weight) not in self._parameters:
                compact = _Compact(_Held(self, rows, 0, tensor, value, True))
                self._parameters[id(weight)] = torch.nn.Parameter(compact, weight.trainable)
            self._parameters[id(weight)].held.value = value
            self._graph.variables[value], self._tensors[value], self._axes[value] = weight, tensor, 0
        whole = {id(weight): keras_internals.raw_value(weight) for weight, _, _ in self._weights}
        memory = [(parameter, parameter.data) for parameter in whole.values()]
        try:
            self._put(self._parameters)
            for parameter, data in memory:  # so that code which holds it in some other way fails
                parameter.data = data[:0]
            yield
        finally:
            with interrupts.deferred():
                for parameter, data in memory:
                    parameter.data = data
                self._put(whole)
            if self._failure:  # the step's code may have caught it
                raise self._failure[0]
        self._prove()

    def _put(self, parameters: Mapping[int, Any]) -> None:
        for weight, _, _ in self._weights:
            keras_internals.set_raw_value(weight, parameters[id(weight)])
        for holder, name, weight in self._places:
            holder[name] = parameters[id(weight)]

    def naming(self, rows: ClientRows, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return None if gradient is None else _Compact(_Held(self, rows, None, gradient, constant(gradient)))

    def gradients(self, pairs: Sequence[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        """Notes the optimizer's step, and returns its pairs with compact gradients as plain tensors."""
        ours = {id(w): (g, w, self._parameters[id(w)].held) for g, w in pairs if id(w) in self._parameters}
        gradients = {key: self._value(g, held.rows) for key, (g, _, held) in ours.items()}
        op = Op("optimizer", Role.UPDATE, [*gradients.values(), *(held.value for *_, held in ours.values())], list)
        self._graph.updates[op] = [weight for _, weight, _ in ours.values()]
        outputs = self._graph.add(op, [(held.value.shape, held.value.dtype) for *_, held in ours.values()])
        for (*_, held), value in zip(ours.values(), outputs, strict=True):
            held.value, self._tensors[value], self._axes[value] = value, held.tensor, 0
        return [(self._compact(gradients[id(w)], 0, ours[id(w)][2].rows) if id(w) in ours else g, w) for g, w in pairs]

    def run(self, call: AtenCall, first: _Held) -> Any:
        """Makes a call on compact tensors, the `first` of which is given."""
        rows, graph = first.rows, self._graph
        helds = [tensor.held for tensor in call.tensors if isinstance(tensor, _Compact)]
        targets = [getattr(tensor, "held", None) for tensor in call.written]
        if any(held.rows is not rows for held in helds) or any(held is None or held.is_shared for held in targets):
            raise self.fail(rows, f"uses it in {call.name!r}")
        if torch.Tag.data_dependent_output in call.tags or len(outputs := call.outputs(call.on_meta())) != 1 + len(
            targets
        ):
            raise self.fail(rows, f"uses all its rows in {call.name!r}")
        inputs, count = [self._value(tensor, rows) for tensor in call.tensors], len(graph.ops)
        (value,) = call.restate(graph, inputs, call.written or outputs)
        for op in graph.ops[count:]:
            self._run_op(op, rows)
        if value not in self._tensors:  # it is filled with one number, and a compact tensor has lent its shape
            axis = first.axis if value.shape == first.value.shape else None
            axis = 0 if first.axis is None and value.shape[:1] == (rows.table.rows,) else axis
            self._tensors[value] = self._compact(value, axis, rows) if axis is not None else self._whole(value)
        tensor, axis = self._tensors[value], self._axes.get(value)
        if axis is None:
            if first.axis is None:
                return self.naming(rows, tensor) if call.name == "unsqueeze" else tensor
            if first.axis == 0 and (call.is_lookup or (call.name in ("sum", "mean") and not value.shape)):
                vars(tensor)["computed_from"] = first
            self._plain[id(tensor)] = tensor, constant(tensor)
            return tensor
        for target in filter(None, targets):
            target.tensor, target.value = tensor, value
        first.is_shared |= call.operator.is_view
        return call.written[0] if targets else _Compact(_Held(self, rows, axis, tensor, value, call.operator.is_view))

    def _run_op(self, op: Op, rows: ClientRows) -> None:
        afters = {op.axis_after(i, self._axes[value]) for i, value in enumerate(op.inputs) if value in self._axes}
        if op.role in (Role.LOOKUP, Role.SCATTER) and self._axes.keys().isdisjoint(op.inputs[1:]):
            table, (ids, *values) = self._compact(op.inputs[0], 0, rows), map(self._whole, op.inputs[1:])
            try:
                results, axis = op.run(table, rows.positions(ids), *values), 0 if values else None
            except ModelError as error:
                self._failure.append(error)
                raise
        elif not afters and op.params is RESIZABLE and all(set(value.shape) <= {1} for value in op.inputs):
            return  # it waits until its use tells which axis has the rows
        elif not afters:
            results, axis = op.run(*map(self._whole, op.inputs)), None
        elif len(afters) == 1 and ((axis := afters.pop()) is not None or op.role in (Role.SUM, Role.NORM, Role.MATMUL)):
            along = dict(operands_along(op, axis)) if axis is not None else {v: self._axes.get(v) for v in op.inputs}
            if None in along.values():
                raise self.fail(rows, f"uses all its rows in {op.name!r}")
            inputs = [self._compact(v, along[v], rows) if v in along else self._whole(v) for v in op.inputs]
            results = op.run(*inputs) if axis is None else rows.run(op, axis, *inputs)
        else:
            raise self.fail(rows, f"uses all its rows in {op.name!r}")
        self._tensors[op.outputs[0]] = results[0]
        if axis is not None:
            self._axes[op.outputs[0]] = axis

    def _value(self, tensor: torch.Tensor, rows: ClientRows) -> Value:
        """Returns a tensor's value in the graph. One with a single number in every row is restated as a fill."""
        if isinstance(tensor, _Compact):
            return tensor.held.value
        if id(tensor) in self._plain:
            return self._plain[id(tensor)][1]
        if tensor.is_floating_point() and rows.table.rows in tensor.shape and tensor.numel():
            number = tensor.detach()[(0,) * tensor.ndim].clone()
            if not any(tensor.stride()) or bool((tensor == number).all()):
                role, form = Role.MOVE if number else Role.ZEROS, TensorForm.of(tensor).named()
                op = Op("fill", role, [constant(number)], lambda x, shape=form[0]: [x.expand(shape)], [()], RESIZABLE)
                return self._graph.add(op, [form])[0]
        return self._plain.setdefault(id(tensor), (tensor, constant(tensor)))[1]

    def _compact(self, value: Value, axis: Any, rows: ClientRows) -> torch.Tensor:
        """Returns the client's rows of a value that has them along this axis."""
        if value not in self._tensors and value.op and value.op.params is RESIZABLE and value.op in self._graph.ops:
            self._tensors[value], self._axes[value] = (
                rows.run(value.op, axis, *map(self._whole, value.op.inputs))[0],
                axis,
            )
        if self._axes.get(value) != axis:
            raise self.fail(rows, "gives each of its rows a value, read or not")
        return self._tensors[value]

    def _whole(self, value: Value) -> torch.Tensor:
        if value.constant is not None:
            return value.constant
        if value in self._axes or value.op not in self._graph.ops:
            raise self.fail(self._weights[0][1], "uses all its rows, or those of an earlier step")
        return self._tensors[value] if value in self._tensors else value.op.run(*map(self._whole, value.op.inputs))[0]

    def fail(self, rows: ClientRows, deed: str) -> ModelError:
        """Returns the error to raise, which the end of the step raises again."""
        self._failure.append(rows.refusal(deed))
        return self._failure[-1]

    def _prove(self) -> None:
        """Checks that unread rows have entered sums and gradients only as the plan allows for."""
        numbers = {value: i for i, value in enumerate(self._graph.variables)}
        form = tuple(
            (op.role, *op.axes, *((numbers.setdefault(v, len(numbers)), v.dtype, set(v.shape) <= {1}) for v in ends))
            for op in self._graph.ops
            for ends in [(*op.inputs, *op.outputs)]
        )
        if form not in self._proved:
            try:
                FlowAnalysis(self._graph, None).spaces_for(self._plan)
            except ModelError as error:
                rows = next(
                    (r for weight, r, _ in self._weights if repr(weight.path) in str(error)), self._weights[0][1]
                )
                raise rows.refusal("changes or adds up rows that the client does not read") from None
            self._proved.add(form)
