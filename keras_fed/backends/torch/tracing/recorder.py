"""Runs Python code on real tensors, records its operators as a flow graph, and undoes what it wrote."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from keras_fed import backends, keras_internals
from keras_fed.backends.common.flow.graph import FlowGraph, Op, Role, Value
from keras_fed.backends.torch.tracing.aten import AtenCall, TensorForm, constant, tensors_in
from keras_fed.plumbing import interrupts

_MANY_ROWS, _MANY_NUMBERS = 4096, 2**16  # from which a tensor with a weight's rows is not computed
_TO_ARRAY = {"numpy", "tolist", "__array__", "__dlpack__", "data_ptr"}  # these read a tensor without any operator
_TO_NUMBER = {"item", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose", "is_nonzero"}
_ONE_BY_ONE = {"norm": "linalg_vector_norm"} | {n: n for name in ("mul", "div", "add") for n in (name, f"{name}_")}


class Recorder(TorchDispatchMode):
    """Records the operators that run inside `recording`.

    Nothing of the size of a large table is computed: zeros that take no memory stand in for it. So the numbers of a
    recording mean little, but the graph's ops compute the true ones.

    Attributes:
        reads: An op for each time that Python has read numbers that may be others in another run.
        branches: Those of the reads in which the code has asked for a single number, other than for a seed.
        is_whole: Whether the graph's ops do all that the code did, given that there are no `reads`.
        drawn: The numbers that each draw gave.
        after_op: Is called with each op that is recorded.
        asks_for_number: Whether the function of PyTorch that is running gives Python a single number.
    """

    def __init__(self, variables: Sequence[Any]) -> None:
        super().__init__()
        self.graph, self.is_whole = FlowGraph(), True
        self.reads: list[Op] = []
        self.branches: list[Op] = []
        self.drawn: dict[Value, torch.Tensor] = {}
        self.after_op: Callable[[Op], None] = lambda op: None
        # By the `id` of a storage, then by layout: a tensor's value, and how many of the storage's writes it has seen.
        self._values: dict[int, dict[Any, tuple[Value, int]]] = {}
        self._storages: list[Any] = []  # kept alive, so that no other gets the same `id`
        self._writes: dict[int, list[tuple[Any, Value]]] = {}
        self._outside: set[int] = set()  # the storages that are older than the recording
        self._before: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._varying: set[Value] = set()
        self._seeds: set[Value] = set()  # computed from nothing that varies but the state of seed generators
        self._not_computed: set[int] = set()
        self.asks_for_number = False
        self._rows = {v.shape[0] for v in variables if v.shape and v.shape[0] >= _MANY_ROWS}
        self._parameters = {}
        for variable in variables:
            value = self.input(parameter := keras_internals.raw_value(variable))
            self.graph.variables[value], self._parameters[value] = variable, parameter
            if keras_internals.is_seed_state(variable):
                self._seeds.add(value)

    def input(self, tensor: torch.Tensor) -> Value:
        """Makes a tensor an input of the graph."""
        self._varying.add(value := Value(*TensorForm.of(tensor).named()))
        self._outside.add(self._bind(tensor, value))
        return value

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Returns the scope that is recorded. Afterwards, variables, gradients and generators are as they were."""
        held = [(parameter, parameter.data, parameter.grad) for parameter in self._parameters.values()]
        try:
            for parameter, _, _ in held:
                parameter.grad = None
            with torch.random.fork_rng(), _Reads(self), self:
                yield
            for value, parameter in self._parameters.items():
                if id(parameter.untyped_storage()) in self._writes or self.value(parameter) is not value:
                    self.graph.final[value] = self.value(parameter)
        finally:
            with interrupts.deferred(), torch.no_grad():
                for tensor, before in reversed(self._before):
                    tensor.copy_(before)
                for parameter, data, gradient in held:
                    parameter.data, parameter.grad = data, gradient

    def value(self, tensor: torch.Tensor) -> Value:
        """Returns what a tensor holds now."""
        storage, layout = id(tensor.untyped_storage()), _layout(tensor)
        if layout not in self._values.get(storage, ()):
            self._outside.add(storage)
            self.is_whole &= storage not in self._values  # else it is a view that was made without an operator
            related = [value for value, _ in self._values.get(storage, {}).values()]
            self._bind(tensor, value := self._from_python(tensor, related))
            self._varying.update([value] if isinstance(tensor, torch.nn.Parameter) else [])
        value, seen = self._values[storage][layout]
        for written, new in self._writes.get(storage, [])[seen:]:
            run = functools.partial(_overwritten, layout, written)
            (value,) = self._add(Op("copy", Role.OTHER, [value, new], run), [tensor])
        self._bind(tensor, value)
        return value

    def update(self, pairs: Sequence[tuple[torch.Tensor, Any]]) -> None:
        """Notes that the optimizer is given these gradients and weights."""
        parameters = [keras_internals.raw_value(weight) for _, weight in pairs]
        inputs = [*(self.value(gradient) for gradient, _ in pairs), *map(self.value, parameters)]
        op = Op("optimizer", Role.UPDATE, inputs, lambda *tensors: tensors[len(tensors) // 2 :])
        self.graph.updates[op] = [weight for _, weight in pairs]
        for parameter, value in zip(parameters, self._add(op, parameters), strict=True):
            self._write(parameter, value)

    def read(self, name: str, tensors: Sequence[torch.Tensor]) -> None:
        """Notes that Python sees the numbers in these tensors."""
        if values := [value for value in map(self.value, tensors) if value in self._varying]:
            self._add(op := Op(name, Role.OTHER, values, lambda *_: []), [])
            self.reads.append(op)
            if self.asks_for_number and not self._seeds.issuperset(values):
                self.branches.append(op)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = AtenCall(operator, args, kwargs or {})
        if call.name.startswith("_foreach_") and (single := _ONE_BY_ONE.get(operator.overloadpacket.__name__[9:])):
            with self:
                each = ([a[i] if isinstance(a, list) else a for a in args] for i in range(len(args[0])))
                results = [getattr(torch.ops.aten, single)(*given, **call.kwargs) for given in each]
            return None if call.written else results
        if call.name == "lift_fresh":
            self._bind(args[0], self._from_python(args[0].clone(), []))
            return args[0]
        inputs = [self.value(tensor) for tensor in call.tensors]
        writes = call.written if torch.Tag.inplace_view not in call.tags else []
        for tensor in writes:
            if id(tensor.untyped_storage()) in self._outside and not self._is_large(tensor.shape):
                self._before.append((tensor, tensor.clone()))
                self.is_whole &= any(tensor.is_set_to(parameter) for parameter in self._parameters.values())
        result = self._run(call)
        outputs = call.outputs(result)
        has_open_shape = torch.Tag.dynamic_output_shape in call.tags and (
            call.name != "index" or any(tensor.dtype in (torch.bool, torch.uint8) for tensor in call.tensors[1:])
        )
        if has_open_shape or not outputs:
            self.read(call.name, call.tensors)
        self.is_whole &= "as_strided" not in call.name and call.kwargs.get("generator") is None
        if not outputs or (not call.written and all(self._is_known(tensor) for tensor in outputs)):
            return result  # at most another name for a tensor
        first = len(self.graph.ops)
        for tensor, value in zip(outputs, call.restate(self.graph, inputs, outputs), strict=True):
            (self._write if any(tensor is other for other in writes) else self._bind)(tensor, value)
            if call.is_draw:
                self.drawn[value] = tensor.clone()
        for op in self.graph.ops[first:]:
            self._note(op)
        return result

    def _run(self, call: AtenCall) -> Any:
        """Makes the call, unless it would compute something of the size of a large table."""
        # Zeros stand in for what is not computed, and for a table that this process does not hold.
        tensors = call.tensors
        is_blank = any(id(tensor.untyped_storage()) in self._not_computed for tensor in tensors)
        is_blank |= call.is_lookup and self._is_large(tensors[0].shape) and not tensors[0].stride(0)
        sizes = [size for item in call.args for size in (item if isinstance(item, list) else [item])]
        has_rows = torch.Tag.pointwise not in call.tags and any(type(s) is int and s in self._rows for s in sizes)
        may_be_large = has_rows or (not call.is_lookup and any(self._is_large(tensor.shape) for tensor in tensors))
        if (
            (is_blank or may_be_large)
            and not call.operator.is_view
            and torch.Tag.data_dependent_output not in call.tags
        ):
            shaped = call.on_meta()
            if is_blank or any(self._is_large(tensor.shape) for tensor in call.outputs(shaped)):
                if call.written:
                    return None if shaped is None else call.written[0]
                device = call.kwargs.get("device") or (tensors[0].device if tensors else None)
                if isinstance(shaped, torch.Tensor):
                    return self._zeros(shaped, device)
                return type(shaped)(None if part is None else self._zeros(part, device) for part in shaped)
        if call.ids is None:
            return call.operator(*call.args, **call.kwargs)
        # It is for the row finder to report an id that is out of range.
        rows = call.args[2] if call.name == "embedding_dense_backward" else len(tensors[0])
        return call.with_tensors(tensor % rows if i == 1 else tensor for i, tensor in enumerate(tensors))

    def _is_large(self, shape: Sequence[int]) -> bool:
        return not self._rows.isdisjoint(shape) and math.prod(shape) >= _MANY_NUMBERS

    def _zeros(self, like: torch.Tensor, device: Any) -> torch.Tensor:
        if not self._is_large(like.shape):
            return torch.zeros_like(like, device=device)
        zeros = torch.zeros((), dtype=like.dtype, device=device).expand(like.shape)
        self._not_computed.add(id(zeros.untyped_storage()))
        return zeros

    def _from_python(self, tensor: torch.Tensor, related: list[Value]) -> Value:
        """Returns the value of a tensor that no operator has made. It may come from any array that Python has read."""
        seen = [value for op in self.reads if op.name in _TO_ARRAY for value in op.inputs if value not in self._seeds]
        if not (sources := list(dict.fromkeys([*seen, *related]))):
            return constant(tensor)
        (value,) = self._add(Op("Python", Role.OTHER, sources, lambda *_: [tensor]), [tensor])
        return value

    def _add(self, op: Op, outputs: Sequence[torch.Tensor]) -> list[Value]:
        self.graph.add(op, [TensorForm.of(tensor).named() for tensor in outputs])
        self._note(op)
        return op.outputs

    def _note(self, op: Op) -> None:
        varying = self._varying.intersection(op.inputs)
        if varying or op.role is Role.DRAW:
            self._varying.update(op.outputs)
            self._seeds.update(op.outputs if varying <= self._seeds and op.role is not Role.DRAW else ())
        self.after_op(op)

    def _is_known(self, tensor: torch.Tensor) -> bool:
        return _layout(tensor) in self._values.get(id(tensor.untyped_storage()), ())

    def _bind(self, tensor: torch.Tensor, value: Value) -> int:
        key = id(storage := tensor.untyped_storage())
        if key not in self._values:
            self._storages.append(storage)
        self._values.setdefault(key, {})[_layout(tensor)] = value, len(self._writes.get(key, ()))
        return key

    def _write(self, tensor: torch.Tensor, value: Value) -> None:
        self._writes.setdefault(id(tensor.untyped_storage()), []).append((_layout(tensor), value))
        self._bind(tensor, value)


class _Reads(TorchFunctionMode):
    """Tells a recorder of the reads that its operators do not show."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in _TO_ARRAY:
            self._recorder.read(name, tensors_in(args))
        if function is torch.nn.functional.one_hot and (classes := (*args, *kwargs.values(), -1)[1]) > 0:
            # PyTorch's own reads the labels in Python, only to check a range that `scatter` checks too.
            return args[0].new_zeros((*args[0].shape, classes)).scatter(-1, args[0].unsqueeze(-1), 1)
        self._recorder.asks_for_number = name in _TO_NUMBER
        return function(*args, **kwargs)


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def _overwritten(layout: Any, written: Any, old: torch.Tensor, new: torch.Tensor) -> list[torch.Tensor]:
    """Returns what a tensor holds after a write to another one in the same storage."""
    ends = [offset + int(np.dot(shape, strides)) for shape, strides, offset, _ in (layout, written)]
    storage = old.new_empty(max(ends) + 1)
    places = torch.arange(len(storage), device=old.device)
    storage[places.as_strided(*layout[:3])] = old
    storage[places.as_strided(*written[:3])] = new
    return [storage.as_strided(*layout[:3])]


def record(
    function: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]],
    arrays: Sequence[np.ndarray],
    variables: Sequence[Any],
) -> tuple[Recorder, list[Value]]:
    """Records a function of some arrays and variables. Returns the recorder, and the values of the arrays.

    The function's results are in the graph's `outputs`, by their position.
    """
    recorder = Recorder(variables)
    tensors = [backends.active().variables.tensor(np.array(array)) for array in arrays]
    inputs = [recorder.input(tensor) for tensor in tensors]
    with recorder.recording():
        results = function(tensors)
    recorder.graph.outputs = dict(enumerate(map(recorder.value, results)))
    return recorder, inputs
