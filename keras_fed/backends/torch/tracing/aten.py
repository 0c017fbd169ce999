"""Restates calls of PyTorch's ATen operators as ops of a flow graph, which are pure and have a role."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from keras_fed.backends.common.flow import graph as flow
from keras_fed.backends.common.flow.graph import Axes, FlowGraph, Op, Role, Value

RESIZABLE = "its `run` takes another `shape`"  # the `Op.params` of such an op
_FILLS = {"zeros": 0, "zero": 0, "empty": 0, "empty_strided": 0, "ones": 1, "full": None, "fill": None}
_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"}
_MOVES = {"select", "slice", "cat", "stack", "split", "split_with_sizes", "unbind", "flip", "repeat", "roll"}
_KEEP_ZERO = {"abs", "sign", "sgn", "tanh", "relu", "sqrt"}
_KEEP_ZERO |= {f"{name}_backward" for name in ("tanh", "sigmoid", "threshold", "softplus", "gelu", "silu", "elu")}


class TensorForm(NamedTuple):
    """The shape and type of a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorForm:
        return cls(tuple(tensor.shape), tensor.dtype)

    def named(self) -> tuple[tuple[int, ...], str]:
        return self.shape, str(self.dtype).removeprefix("torch.")


def tensors_in(items: Iterable[Any]) -> list[torch.Tensor]:
    """Returns the tensors among an operator's arguments or results, which nest one level deep at most."""
    flat = (part for item in items for part in (item if isinstance(item, list | tuple) else (item,)))
    return [part for part in flat if isinstance(part, torch.Tensor)]


def _mapped(items: Iterable[Any], kind: type, change: Callable[[Any], Any]) -> list[Any]:
    """Returns the arguments with each one of this kind changed, in the order of `tensors_in`."""
    return [
        change(item) if isinstance(item, kind) else tuple(_mapped(item, kind, change)) if _is_list(item) else item
        for item in items
    ]


def _is_list(item: Any) -> bool:
    return isinstance(item, list | tuple)


@functools.cache
def _facts(operator: Any) -> tuple[str, list[tuple[int, str]], frozenset[Any]]:
    """Returns an operator's name without the mark of working in place, the arguments that it writes, and its tags."""
    arguments = enumerate(operator._schema.arguments)
    written = [(i, a.name) for i, a in arguments if a.alias_info is not None and a.alias_info.is_write]
    return operator.overloadpacket.__name__.rstrip("_"), written, frozenset(operator.tags)


@functools.lru_cache(4096, typed=True)
def _on_meta(operator: Any, *args: Any, **kwargs: Any) -> Any:
    given = _mapped([*args, *kwargs.values()], TensorForm, lambda f: torch.empty(f.shape, dtype=f.dtype, device="meta"))
    named = dict(zip(kwargs, given[len(args) :], strict=True)) | ({"device": "meta"} if "device" in kwargs else {})
    return operator(*given[: len(args)], **named)


class AtenCall:
    """One call of an operator.

    Attributes:
        tensors: The tensors among its arguments.
        written: Those that it changes in place.
    """

    def __init__(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.operator, self.args, self.kwargs = operator, args, kwargs
        self.name, written, self.tags = _facts(operator)
        self.tensors = tensors_in([*args, *kwargs.values()])
        self.written = tensors_in(args[i] if i < len(args) else kwargs.get(name) for i, name in written)
        if self.name in ("native_batch_norm", "cudnn_batch_norm") and args[5]:  # their schemas do not say so
            self.written = tensors_in(args[3:5])

    def _argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def with_tensors(self, tensors: Iterable[Any]) -> Any:
        """Calls the operator on other tensors."""
        return _bound(self.operator, self.args, self.kwargs)(*tensors)

    def on_meta(self) -> Any:
        """Returns results that have only a shape and a type."""
        forms = _mapped([*self.args, *self.kwargs.values()], torch.Tensor, TensorForm.of)
        named = dict(zip(self.kwargs, forms[len(self.args) :], strict=True))
        return _on_meta(self.operator, *forms[: len(self.args)], **named)

    @functools.cached_property
    def ids(self) -> torch.Tensor | None:
        """The row numbers, if the call picks rows of a tensor or adds to them."""
        name, args = self.name, self.args
        if name == "embedding" or (name == "embedding_dense_backward" and not args[4]):
            return args[1]
        if name in ("index_select", "index_add"):
            is_plain = args[0].ndim and args[1] % args[0].ndim == 0 and self.kwargs.get("alpha", 1) == 1
            return args[2] if is_plain and args[2].ndim == 1 and "out" not in self.kwargs else None
        if name == "index" or (name.strip("_") in ("index_put", "index_put_impl") and self._argument(3, "accumulate")):
            ids = args[1][0]
            if ids is not None and ids.dtype in (torch.int32, torch.int64) and len(tensors_in(args[1])) == 1:
                return ids if name == "index" or args[2].shape == ids.shape + args[0].shape[1:] else None
        return None

    @property
    def is_lookup(self) -> bool:
        return self.name in ("embedding", "index_select", "index") and self.ids is not None

    @property
    def is_draw(self) -> bool:
        # Attention has the tag for its dropout, also when it has none.
        is_idle = "attention" in self.name and not any(isinstance(rate, float) and rate for rate in self.args)
        return torch.Tag.nondeterministic_seeded in self.tags and not is_idle

    def outputs(self, result: Any) -> list[torch.Tensor]:
        """Returns the tensors that the call has made or changed."""
        return _outputs(result, self.written)

    def restate(self, graph: FlowGraph, inputs: list[Value], outputs: Sequence[torch.Tensor]) -> list[Value]:
        """Adds the call to a graph, given the values of its `tensors`. Returns the values of its `outputs`."""
        forms = [TensorForm.of(tensor) for tensor in outputs]

        def add(role: Role, run: Any, operands: list[Value], axes: Sequence[Axes] = (), params: Any = None) -> Any:
            return graph.add(Op(self.name, role, operands, run, axes, params), map(TensorForm.named, forms))

        if len(forms) != 1:
            return add(
                Role.DRAW if self.is_draw else Role.MOVE if self.name in _MOVES else Role.OTHER, *self._pure(inputs)
            )
        (shape, dtype), name = forms[0], self.name
        device = self.kwargs.get("device") or (*self.tensors, *outputs)[0].device

        def zeros(shape: Sequence[int] = shape) -> list[torch.Tensor]:
            return [torch.zeros(shape, dtype=dtype, device=device)]

        def filled(source: torch.Tensor, shape: Sequence[int] = shape) -> list[torch.Tensor]:
            return [source.to(device, dtype).expand(shape).clone(memory_format=torch.contiguous_format)]

        if self.ids is not None:
            ids = inputs[1] if name in ("embedding", "index_select", "index_add") or "backward" in name else None
            ids = ids or _from_start(graph, inputs[1], inputs[0].shape[0])
            if self.is_lookup:
                return add(Role.LOOKUP, _look_up, [inputs[0], ids])
            if name != "embedding_dense_backward":
                return add(Role.SCATTER, _scatter, [inputs[0], ids, inputs[2]])
            values, padding = inputs[0], self.args[3]
            if padding >= 0:
                op = Op(name, Role.OTHER, [values, ids], lambda v, i: [v.masked_fill((i == padding)[..., None], 0)])
                (values,) = graph.add(op, [(values.shape, values.dtype)])
            return add(Role.SCATTER, _scatter, [*add(Role.ZEROS, zeros, [], (), RESIZABLE), ids, values])
        # A tensor that only lends its shape is not used.
        if (fill := name.removeprefix("new_").removesuffix("_like")) in _FILLS:
            number = self.args[-1] if _FILLS[fill] is None else _FILLS[fill]
            if not isinstance(number, torch.Tensor) and number == 0:
                return add(Role.ZEROS, zeros, [], (), RESIZABLE)
            is_tensor = isinstance(number, torch.Tensor)
            source = inputs[-1] if is_tensor else constant(torch.full((), number, dtype=dtype, device=device))
            return add(Role.MOVE, filled, [source], [()], RESIZABLE)
        if name == "copy" and inputs[1:]:
            role = (
                Role.MOVE
                if inputs[1].shape != shape
                else Role.COPY
                if inputs[0].dtype == inputs[1].dtype
                else Role.CAST
            )
            return add(role, filled, inputs[1:], flow.broadcast_axes(inputs[1:], shape), RESIZABLE)
        if name == "expand":
            return add(
                Role.MOVE,
                lambda x, shape=shape: [x.expand(shape)],
                inputs,
                flow.broadcast_axes(inputs, shape),
                RESIZABLE,
            )
        if name in _RESHAPES and inputs[0].dtype == forms[0].named()[1]:
            kept = [flow.reshaped_axes(inputs[0].shape, shape)]
            return add(Role.MOVE, lambda x, shape=shape: [x.reshape(shape)], inputs, kept, RESIZABLE)
        if name == "mean" and (count := math.prod(inputs[0].shape)) > 1 == math.prod(shape):
            # As a sum, it does not count the rows of a compact table.
            wide, summed = torch.promote_types(dtype, torch.float32), [(None,) * len(inputs[0].shape)]
            total = add(Role.SUM, lambda x: [x.sum(dtype=wide).reshape(shape)], inputs, summed)
            return add(Role.MULTIPLY, lambda x: [(x / count).to(dtype)], total)
        role, axes = self._role(inputs, forms[0])
        return add(role, *self._pure(inputs), axes)

    def _pure(self, inputs: list[Value]) -> tuple[Callable[..., list[torch.Tensor]], list[Value]]:
        """Returns the call as a function that changes none of its tensors, and that function's inputs."""
        call = _bound(self.operator, self.args, self.kwargs)
        written = [i for tensor in self.written for i, given in enumerate(self.tensors) if given is tensor]
        if not written and len(returns := self.operator._schema.returns) == 1 and str(returns[0].type) == "Tensor":
            return lambda *tensors: [call(*tensors)], inputs

        def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
            copies = [tensor.clone() if i in written else tensor for i, tensor in enumerate(tensors)]
            return _outputs(call(*copies), [copies[i] for i in written])

        return run, inputs

    def _role(self, inputs: list[Value], result: TensorForm) -> tuple[Role, Sequence[Axes]]:
        name, rank = self.name, len(inputs[0].shape) if inputs else 0
        if self.is_draw:
            return Role.DRAW, ()
        if "out" in self.kwargs:
            return Role.OTHER, ()
        if name in ("detach", "alias", "clone", "_to_copy"):
            return Role.COPY if inputs[0].dtype == result.named()[1] else Role.CAST, [tuple(range(rank))]
        if torch.Tag.pointwise in self.tags or torch.Tag.pointwise in self._tags_of_pure_form():
            return self._pointwise_role(len(inputs)), flow.broadcast_axes(inputs, result.shape)
        if name == "mm":
            return Role.MATMUL, [(0, None), (None, 1)]
        if name in ("t", "transpose", "permute") and rank:
            order = [axis % rank for axis in self.args[1]] if name == "permute" else list(range(rank))
            first, second = self.args[1:3] if name == "transpose" else (0, -1 if name == "t" else 0)
            order[first], order[second] = order[second], order[first]
            return Role.MOVE, [tuple(map(order.index, range(rank)))]
        if rank and (name == "sum" or (name == "linalg_vector_norm" and self._argument(1, "ord", 2) == 2)):
            at = 1 + (name != "sum")
            reduced = [axis % rank for axis in self._argument(at, "dim") or range(rank)]
            axes = flow.reduced_axes(rank, reduced, self._argument(at + 1, "keepdim", False))
            return Role.SUM if name == "sum" else Role.NORM, [axes]
        return Role.MOVE if name in _MOVES else Role.OTHER, ()

    def _tags_of_pure_form(self) -> Sequence[Any]:
        """Returns the tags of the operator that gives the same result in a new tensor. Some are on that one only."""
        packet = getattr(torch.ops.aten, self.name, None) if self.written else None
        return getattr(getattr(packet, self.operator.__name__.split(".")[1], None), "tags", ())

    def _pointwise_role(self, tensors: int) -> Role:
        name, numbers = self.name, [a for a in self.args[:2] if not isinstance(a, torch.Tensor)]
        is_power = isinstance(self.args[0], torch.Tensor)  # and not an exponential
        if name in ("add", "sub") and not any(numbers):
            return Role.ADD
        if name in ("mul", "neg") or (name == "pow" and is_power and numbers == [1]):
            return Role.MULTIPLY
        if name == "div" and isinstance(self.args[0], torch.Tensor) and not self.kwargs.get("rounding_mode"):
            return Role.MULTIPLY if numbers else Role.DIVIDE
        if name == "pow" and is_power and numbers == [2]:
            return Role.SQUARE
        if name == "clamp" and tensors == 1:
            spans_zero = (self._argument(1, "min") or 0) <= 0 <= (self._argument(2, "max") or 0)
            return Role.KEEPS_ZERO if spans_zero else Role.ELEMENTWISE
        return Role.SELECT if name == "where" else Role.KEEPS_ZERO if name in _KEEP_ZERO else Role.ELEMENTWISE


def constant(tensor: torch.Tensor) -> Value:
    return Value(*TensorForm.of(tensor).named(), constant=tensor)


def _outputs(result: Any, written: list[torch.Tensor]) -> list[torch.Tensor]:
    returned = tensors_in(result if isinstance(result, tuple) else [result])
    return [tensor for tensor in returned if not any(tensor is other for other in written)] + written


def _bound(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[..., Any]:
    """Returns the call as a function of its tensors, which holds on to none of them."""
    count, function = len(tensors_in([*args, *kwargs.values()])), operator.op
    if count <= len(args) and all(isinstance(item, torch.Tensor) for item in args[:count]):
        rest = args[count:]
        return (lambda *tensors: function(*tensors, *rest, **kwargs)) if rest or kwargs else function
    gaps, names = _mapped([*args, *kwargs.values()], torch.Tensor, lambda _: ...), list(kwargs)
    positional = len(args)

    def call(*tensors: Any) -> Any:
        supply = iter(tensors)
        given = _mapped(gaps, type(...), lambda _: next(supply))
        return function(*given[:positional], **dict(zip(names, given[positional:], strict=True)))

    return call


def _from_start(graph: FlowGraph, ids: Value, rows: int) -> Value:
    """Returns the ids with the negative ones counted from the end, as indexing does. A gradient gets the same value."""
    known = next((op for op in ids.users if op.params == ("from the end", rows)), None)
    if known is not None:
        return known.outputs[0]
    axes, params = [tuple(range(len(ids.shape)))], ("from the end", rows)
    op = Op("where", Role.ELEMENTWISE, [ids], lambda i: [torch.where(i < 0, i + rows, i)], axes, params)
    return graph.add(op, [(ids.shape, ids.dtype)])[0]


def _look_up(table: torch.Tensor, ids: torch.Tensor) -> list[torch.Tensor]:
    return [table.index_select(0, ids.reshape(-1)).view(ids.shape + table.shape[1:])]


def _scatter(table: torch.Tensor, ids: torch.Tensor, values: torch.Tensor) -> list[torch.Tensor]:
    return [table.index_add(0, ids.reshape(-1), values.reshape(ids.numel(), *table.shape[1:]))]
