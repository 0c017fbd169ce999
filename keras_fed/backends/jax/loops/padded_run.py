"""Runs a jaxpr with symbolic dimensions on arrays of fixed shapes, so that one compilation serves batches of any size.

Each symbol has a *room*, known when compiling, and a true *size*, known when running. Along every axis, an array's true
entries come first, and the padding after them may hold anything. An op that mixes entries along such an axis has a
rule that keeps the padding out, so results are those of the unpadded arrays. Any other op raises `CannotPad`.
"""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.export import is_symbolic_dim as is_symbolic
from jax.extend.core import ClosedJaxpr, Literal

Kernels = Mapping[str, Callable[..., Any]]  # by a primitive's name, what runs in its place

# These mix no entries at all, whatever their shapes.
_ENTRY_BY_ENTRY = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e bitcast_convert_type
    broadcast_in_dim cbrt ceil clamp clz complex conj convert_element_type copy cos cosh device_put digamma div empty eq
    eq_to erf erf_inv erfc exp exp2 expm1 floor ge gt igamma igamma_grad_a igammac imag integer_pow iota is_finite le
    le_to lgamma log log1p logistic lt lt_to max min mul name ne neg nextafter not optimization_barrier or polygamma
    population_count pow random_fold_in random_seed random_unwrap random_wrap real reduce_precision rem round rsqrt
    select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square squeeze stack stop_gradient
    sub tan tanh transpose unstack xor zeta""".split()  # noqa: SIM905
)
_CALLS = {"jit", "pjit", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
_MAY_SHRINK = re.compile(r"mod\(|- ?(\d+\*)?[^\d ]|floordiv\(.*, \D")  # a dimension that need not grow with its symbols


class CannotPad(Exception):
    """A step has an op whose result on padded arrays is not known to be right."""


def evaluate(dimension: Any, symbols: Mapping[str, Any]) -> Any:
    """Returns the value of a dimension, given that of each symbol."""
    return dimension._evaluate(symbols) if is_symbolic(dimension) else dimension


def rooms_of(shape: Iterable[Any], rooms: Mapping[str, int]) -> tuple[int, ...]:
    """Returns the shape of the padded array."""
    for dimension in shape:
        if is_symbolic(dimension) and _MAY_SHRINK.search(str(dimension)):
            raise CannotPad(f"an axis has the length {dimension}")
    return tuple(int(evaluate(dimension, rooms)) for dimension in shape)


class PaddedRun:
    """Evaluates jaxprs for one batch.

    Args:
        stack_axis: The name of the `vmap` around it, if there is one.

    Attributes:
        notes: Arrays that a subclass's rules may replace. They are carried through branches and loops.
    """

    notes: Any = None

    def __init__(
        self, rooms: Mapping[str, int], sizes: Mapping[str, Any], kernels: Kernels, stack_axis: str | None = None
    ) -> None:
        self._rooms, self._sizes, self._kernels, self._stack_axis = rooms, sizes, kernels, stack_axis
        self._zeroed: dict[int, Any] = {}  # by `id`, the arrays whose padding is known to be zero

    def size(self, dimension: Any) -> Any:
        return evaluate(dimension, self._sizes)

    def room(self, dimension: Any) -> int:
        return rooms_of([dimension], self._rooms)[0]

    def __call__(self, closed: Any, *arguments: Any) -> list[Any]:
        jaxpr, constants = (closed.jaxpr, closed.consts) if isinstance(closed, ClosedJaxpr) else (closed, ())
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))
        # Zeroing an array where it is made, and not where it is summed over, spares a second copy of it.
        summed = {v for op in jaxpr.eqns if _sums_padding(op) for v in op.invars if not isinstance(v, Literal)}

        def read(atoms: Iterable[Any]) -> list[Any]:
            return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

        for op in jaxpr.eqns:
            results = self._rule(op)(op, *read(op.invars))
            for v, result in zip(op.outvars, results if op.primitive.multiple_results else [results], strict=True):
                values[v] = self.zeroed(result, v.aval.shape) if v in summed else result
        return read(jaxpr.outvars)

    def _rule(self, op: Any) -> Callable[..., Any]:
        name = op.primitive.name
        if name in _CALLS:
            return lambda op, *inputs: self(op.params.get("jaxpr") or op.params["call_jaxpr"], *inputs)
        if name in ("scan", "while", "cond", "dim_as_value"):
            return getattr(self, f"_{name}")
        dimensions = [*(d for v in (*op.invars, *op.outvars) for d in getattr(v.aval, "shape", ())), *_numbers(op)]
        if name in _ENTRY_BY_ENTRY or not any(map(is_symbolic, dimensions)):
            return self._bind
        if name not in _RULES:
            raise CannotPad(f"it has a {name} op")
        return getattr(self, _RULES[name])

    def _bind(self, op: Any, *inputs: Any, **changed: Any) -> Any:
        """Runs the op itself on the padded arrays."""
        params = {key: self._in_rooms(value) for key, value in op.params.items() if key not in changed} | changed
        return self._kernels.get(op.primitive.name, op.primitive.bind)(*inputs, **params)

    def _in_rooms(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self._in_rooms, value))
        return self.room(value) if is_symbolic(value) else value

    def is_true(self, shape: Sequence[Any], axes: Iterable[int] | None = None) -> Any:
        """Marks the entries of an array that are not padding along these axes. None stands for all of them."""
        marks = [
            _positions(self.room(shape[axis]), axis, len(shape)) < self.size(shape[axis])
            for axis in (range(len(shape)) if axes is None else axes)
            if is_symbolic(shape[axis])
        ]
        return functools.reduce(operator.and_, marks) if marks else None

    def filled(self, array: Any, shape: Sequence[Any], axes: Iterable[int] | None, value: Any) -> Any:
        """Returns the array with this value in its padding along these axes."""
        marks = self.is_true(shape, axes)
        return array if marks is None else jnp.where(marks, array, np.asarray(value, array.dtype))

    def zeroed(self, array: Any, shape: Sequence[Any]) -> Any:
        if id(array) not in self._zeroed:
            array = self.filled(array, shape, None, 0)
            self._zeroed[id(array)] = array
        return array

    def reshaped(self, array: Any, old: Sequence[Any], new: Sequence[Any]) -> Any:
        """Reshapes the true entries, which have to move unless each symbolic axis leads those that it is joined to."""
        if _runs(old) == _runs(new) or not array.size:
            return array.reshape(rooms_of(new, self._rooms))
        result, old, new = rooms_of(new, self._rooms), [d for d in old if d != 1], [d for d in new if d != 1]
        while len(old) > 1 and len(new) > 1 and old[-1] == new[-1]:
            old, new = old[:-1], new[:-1]
        rest: Any = 0
        for axis, dimension in enumerate(new):
            rest = rest * self.size(dimension) + _positions(self.room(dimension), axis, len(new))
        place, stride = 0, 1
        for dimension in old[:0:-1]:
            size = jnp.maximum(self.size(dimension), 1).astype(np.int32)
            place, rest, stride = (
                place + lax.rem(rest, size) * stride,
                lax.div(rest, size),
                stride * self.room(dimension),
            )
        rows = array.reshape(stride * self.room(old[0]), -1)
        return jnp.take(rows, place + rest * stride, axis=0, mode="clip").reshape(result)

    def _window(self, array: Any, axis: int, start: Any, length: Any, stride: int = 1) -> Any:
        """Returns `length` entries along an axis from `start` on. Those outside the array are arbitrary."""
        return jnp.take(array, start + stride * jnp.arange(self.room(length)), axis=axis, mode="clip")

    def _placed(self, base: Any, array: Any, shape: Sequence[Any], starts: Mapping[int, Any]) -> Any:
        """Returns `base` with the array's true entries written into it, from these starts along some axes."""
        inside: Any = True
        for axis, start in starts.items():
            array = self._window(array, axis, -start, base.shape[axis])
            own = _positions(base.shape[axis], axis, base.ndim) - start
            inside = inside & (own >= 0) & (own < self.size(shape[axis]))
        return jnp.where(inside, array, base)

    # The rules. Each takes the op and its padded inputs.

    def _dim_as_value(self, op: Any) -> Any:
        return jnp.asarray(self.size(op.params["dim"]), op.outvars[0].aval.dtype)

    def _reduction(self, op: Any, array: Any) -> Any:
        params, name = op.params, op.primitive.name
        if name.startswith("cum") and not params["reverse"]:
            return self._bind(op, array)
        axes = params["axes"] if "axes" in params else [params.get("axis", array.ndim - 1)]
        return self._bind(op, self.filled(array, _shape(op), axes, _neutral(name, array.dtype)))

    def _pooling(self, op: Any, *arrays: Any) -> Any:
        _require(not any(map(is_symbolic, _numbers(op))), op)
        axes = [axis for axis, width in enumerate(op.params["window_dimensions"]) if width > 1]
        *gradient, array = arrays
        name = {"ge": "max", "le": "min"}[op.params["select_prim"].name] if gradient else op.primitive.name
        gradient = [self.filled(part, _shape(op), axes, 0) for part in gradient]
        return self._bind(op, *gradient, self.filled(array, _shape(op, -1), axes, _neutral(name, array.dtype)))

    def _product(self, op: Any, *arrays: Any) -> Any:
        _require(not any(map(is_symbolic, _numbers(op))), op)
        if op.params.get("feature_group_count", 1) > 1:
            _require(not is_symbolic(_shape(op)[op.params["dimension_numbers"].lhs_spec[1]]), op)
        if _sums_padding(op):
            arrays = tuple(self.zeroed(array, _shape(op, i)) for i, array in enumerate(arrays))
        return self._bind(op, *arrays)

    def _sort(self, op: Any, *arrays: Any) -> Any:
        marks = self.is_true(_shape(op), [op.params["dimension"]])
        if marks is None:
            return self._bind(op, *arrays)
        return self._bind(op, jnp.broadcast_to(~marks, arrays[0].shape), *arrays, num_keys=op.params["num_keys"] + 1)[
            1:
        ]

    def _fft(self, op: Any, array: Any) -> Any:
        _require(not any(map(is_symbolic, _numbers(op))), op)
        return self._bind(op, array)

    def _random(self, op: Any, key: Any) -> Any:
        """Draws what the true shape would get: with this generator, an entry depends only on its flat position."""
        _require(jax.config.jax_threefry_partitionable and str(jax.random.key_impl(key)) == "threefry2x32", op)
        count = math.prod(shape := op.params["shape"])
        if _runs([count]) == _runs(shape):
            return self._bind(op, key)
        _require(not key.shape and op.primitive.name == "random_bits", op)
        return self.reshaped(self._bind(op, key, shape=(self.room(count),)), [count], shape)

    def _reshape(self, op: Any, array: Any) -> Any:
        order = op.params["dimensions"] or range(array.ndim)
        return self.reshaped(lax.transpose(array, order), [_shape(op)[axis] for axis in order], op.params["new_sizes"])

    def _rev(self, op: Any, array: Any) -> Any:
        for axis in op.params["dimensions"]:
            array = self._window(array, axis, self.size(_shape(op)[axis]) - 1, _shape(op)[axis], -1)
        return array

    def _tile(self, op: Any, array: Any) -> Any:
        for axis, (length, times) in enumerate(zip(_shape(op), op.params["reps"], strict=True)):
            if times != 1:
                array = jnp.take(array, jnp.arange(self.room(length * times)) % self.size(length), axis, mode="clip")
        return array

    def _slice(self, op: Any, array: Any) -> Any:
        starts, strides = op.params["start_indices"], op.params["strides"] or [1] * array.ndim
        if not any(map(is_symbolic, starts)):
            return self._bind(op, array)
        for axis, length in enumerate(op.outvars[0].aval.shape):
            if length != _shape(op)[axis]:
                array = self._window(array, axis, self.size(starts[axis]), length, strides[axis])
        return array

    def _split(self, op: Any, array: Any) -> Any:
        axis, lengths = op.params["axis"], op.params["sizes"]
        if not any(map(is_symbolic, lengths)):
            return self._bind(op, array)
        return [self._window(array, axis, self.size(sum(lengths[:i])), length) for i, length in enumerate(lengths)]

    def _concatenate(self, op: Any, *arrays: Any) -> Any:
        axis = op.params["dimension"]
        lengths = [v.aval.shape[axis] for v in op.invars]
        if not any(map(is_symbolic, lengths[:-1])):
            return self._bind(op, *arrays)
        result = jnp.zeros(rooms_of(op.outvars[0].aval.shape, self._rooms), arrays[0].dtype)
        for i, array in enumerate(arrays):
            result = self._placed(result, array, _shape(op, i), {axis: self.size(sum(lengths[:i]))})
        return result

    def _pad(self, op: Any, array: Any, value: Any) -> Any:
        config, shape = op.params["padding_config"], _shape(op)
        moving = [axis for axis, c in enumerate(config) if c != (0, 0, 0) and any(map(is_symbolic, (shape[axis], *c)))]
        spread = tuple((0, 0, c[2]) if axis in moving else c for axis, c in enumerate(config))
        array = self._bind(op, array, value, padding_config=spread)
        shape = tuple(length + (length - 1) * c[2] for length, c in zip(shape, config, strict=True))
        base = jnp.full(rooms_of(op.outvars[0].aval.shape, self._rooms), value, array.dtype)
        return self._placed(base, array, shape, {axis: self.size(config[axis][0]) for axis in moving})

    def _starts(self, starts: Sequence[Any], shape: Sequence[Any], window: Sequence[Any]) -> dict[int, Any]:
        """Returns where a window starts along each axis that it does not fill, moved so that it lies inside."""
        return {
            axis: jnp.clip(jnp.asarray(start, np.int32), 0, self.size(whole - part))
            for axis, (start, whole, part) in enumerate(zip(starts, shape, window, strict=True))
            if whole != part
        }

    def _dynamic_slice(self, op: Any, array: Any, *starts: Any) -> Any:
        lengths = op.params["slice_sizes"]
        for axis, start in self._starts(starts, _shape(op), lengths).items():
            take = self._window if is_symbolic(lengths[axis]) else _static_window
            array = take(array, axis, start, lengths[axis])
        return array

    def _dynamic_update_slice(self, op: Any, base: Any, array: Any, *starts: Any) -> Any:
        shape = _shape(op, 1)
        inside = self._starts(starts, _shape(op), shape)
        if any(is_symbolic(shape[axis]) for axis in inside):
            return self._placed(base, array, shape, inside)
        return lax.dynamic_update_slice(base, array, [inside.get(axis, np.int32(0)) for axis in range(base.ndim)])

    def _indexed(self, op: Any, array: Any, indices: Any, axes: Sequence[int], window: Any) -> tuple[Any, Any]:
        """Returns the array and indices of a gather or scatter, so that the true bounds decide what is inside."""
        shape, mode = _shape(op), op.params["mode"]
        last = jnp.array([self.size(shape[axis] - window[axis]) for axis in axes], np.int32)
        indices = indices.astype(np.int32)
        if mode == lax.GatherScatterMode.CLIP or (
            mode != lax.GatherScatterMode.FILL_OR_DROP and op.primitive.name == "gather"
        ):
            indices = jnp.clip(indices, 0, last)
        elif any(is_symbolic(shape[axis]) for axis in axes):
            indices = jnp.where(indices > last, -1, indices)
        for axis in axes:
            if is_symbolic(window[axis]) and is_symbolic(shape[axis] - window[axis]):  # its padding could stick out
                array = jnp.concatenate([array, array], axis)
        return array, indices

    def _gather(self, op: Any, array: Any, indices: Any) -> Any:
        axes, window = op.params["dimension_numbers"].start_index_map, op.params["slice_sizes"]
        if any(is_symbolic(_shape(op)[axis]) for axis in axes):
            array, indices = self._indexed(op, array, indices, axes, window)
        return self._bind(op, array, indices, unique_indices=False, indices_are_sorted=False)

    def _scatter(self, op: Any, base: Any, indices: Any, updates: Any) -> Any:
        numbers, shape = op.params["dimension_numbers"], _shape(op)
        single = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
        widths = iter(_shape(op, 2)[axis] for axis in numbers.update_window_dims)
        window = [1 if axis in single else next(widths) for axis in range(len(shape))]
        if not indices.shape[-1] or any(is_symbolic(w) and w != whole for w, whole in zip(window, shape, strict=True)):
            _require(op.primitive.name == "scatter-add", op)  # its padding lands on true entries
            updates = self.zeroed(updates, _shape(op, 2))
        wider, indices = self._indexed(op, base, indices, numbers.scatter_dims_to_operand_dims, window)
        loose = {"unique_indices": False, "indices_are_sorted": False, "mode": lax.GatherScatterMode.FILL_OR_DROP}
        result = self._bind(op, wider, self.filled(indices, _shape(op, 1), None, -1), updates, **loose)
        return lax.slice(result, [0] * base.ndim, base.shape)

    def _body(self, closed: Any, notes: Any, *inputs: Any) -> tuple[Any, list[Any]]:
        """Evaluates a branch or a turn of a loop. Returns the notes after it, and its results."""
        self.notes = notes
        results = self(closed, *inputs)
        return self.notes, results

    def _cond(self, op: Any, index: Any, *inputs: Any) -> Any:
        branches = [functools.partial(self._body, branch) for branch in op.params["branches"]]
        self.notes, results = lax.switch(index, branches, self.notes, *inputs)
        return results

    def _while(self, op: Any, *inputs: Any) -> Any:
        first, second = op.params["cond_nconsts"], op.params["cond_nconsts"] + op.params["body_nconsts"]
        self.notes, results = lax.while_loop(
            lambda carry: self._body(op.params["cond_jaxpr"], carry[0], *inputs[:first], *carry[1])[1][0],
            lambda carry: self._body(op.params["body_jaxpr"], carry[0], *inputs[first:second], *carry[1]),
            (self.notes, list(inputs[second:])),
        )
        return results

    def _scan(self, op: Any, *inputs: Any) -> Any:
        """Takes only the true number of turns. In a stack, all clients take as many as the one with the most."""
        params, first, count = op.params, op.params["num_consts"], op.params["num_carry"]
        carry, sequences = (self.notes, list(inputs[first : first + count])), inputs[first + count :]

        def body(carry: Any, items: Sequence[Any]) -> tuple[Any, list[Any]]:
            notes, results = self._body(params["jaxpr"], carry[0], *inputs[:first], *carry[1], *items)
            return (notes, results[:count]), results[count:]

        if not is_symbolic(params["length"]):
            (self.notes, last), outputs = lax.scan(
                body, carry, sequences, params["length"], params["reverse"], params["unroll"]
            )
            return [*last, *outputs]
        length = self.size(params["length"])
        turns = lax.pmax(length, self._stack_axis) if self._stack_axis else length

        def turn(number: Any, state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            at = (turns - 1 - number if params["reverse"] else number).astype(np.uint32)
            carry, items = body(state[0], [lax.dynamic_index_in_dim(s, at, keepdims=False) for s in sequences])
            if self._stack_axis:
                carry = jax.tree.map(functools.partial(jnp.where, at < length), carry, state[0])
            return carry, [lax.dynamic_update_index_in_dim(o, i, at, 0) for o, i in zip(state[1], items, strict=True)]

        empty = [jnp.zeros(rooms_of(v.aval.shape, self._rooms), v.aval.dtype) for v in op.outvars[count:]]
        (self.notes, last), outputs = lax.fori_loop(0, turns, turn, (carry, empty))
        return [*last, *outputs]


_OWN_RULE = "sort fft reshape rev tile slice split concatenate pad dynamic_slice dynamic_update_slice gather"
_RULES = {
    name: rule
    for rule, names in {
        "_reduction": "reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor argmax argmin "
        "cumsum cumprod cummax cummin cumlogsumexp top_k",
        "_pooling": "reduce_window_sum reduce_window_max reduce_window_min select_and_scatter_add",
        "_product": "dot_general conv_general_dilated",
        "_random": "random_bits random_split",
        "_scatter": "scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max",
    }.items()
    for name in names.split()
} | {name: f"_{name}" for name in _OWN_RULE.split()}


def _shape(op: Any, position: int = 0) -> tuple[Any, ...]:
    return op.invars[position].aval.shape


def _numbers(op: Any) -> list[Any]:
    return jax.tree.leaves([value for value in op.params.values() if isinstance(value, tuple) or is_symbolic(value)])


def _require(condition: Any, op: Any) -> None:
    if not condition:
        raise CannotPad(f"of the way in which it uses a {op.primitive.name} op")


def _positions(length: int, axis: int, rank: int) -> Any:
    return lax.broadcasted_iota(np.int32, [length if a == axis else 1 for a in range(rank)], axis)


def _static_window(array: Any, axis: int, start: Any, length: int) -> Any:
    return lax.dynamic_slice_in_dim(array, start, length, axis)


def _sums_padding(op: Any) -> bool:
    """Whether the op is a product that sums over a symbolic axis."""
    if op.primitive.name not in ("dot_general", "conv_general_dilated"):
        return False
    numbers = op.params["dimension_numbers"]
    axes = numbers[0][0] if op.primitive.name == "dot_general" else numbers.lhs_spec[1:]
    return any(is_symbolic(_shape(op)[axis]) for axis in axes)


def _runs(shape: Sequence[Any]) -> list[Any]:
    """Returns the shape with each fixed axis joined to the one before. Equal results mean equal places in memory."""
    runs = [1]
    for dimension in shape:
        runs = [*runs, dimension] if is_symbolic(dimension) else [*runs[:-1], runs[-1] * dimension]
    return runs


def _neutral(name: str, dtype: Any) -> Any:
    """Returns the value that does not change what the op with this name makes of the others."""
    if name.endswith(("prod", "and")):
        return 1 if name.endswith("prod") else ~np.zeros((), dtype)
    if not name.endswith(("max", "min", "logsumexp", "top_k")):
        return 0
    if dtype == np.bool_:
        return name.endswith("min")
    low, high = (-np.inf, np.inf) if jnp.issubdtype(dtype, jnp.floating) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return high if name.endswith("min") else low
