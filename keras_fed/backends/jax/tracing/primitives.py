"""Says what each of JAX's primitives does, in the terms of a flow graph, and runs one on tensors of another length."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from keras_fed.backends.common.flow.graph import Axes, Op, Role, Value, broadcast_axes, reduced_axes, reshaped_axes

_NUMBER_BY_NUMBER = {
    name: role
    for role, names in {
        Role.COPY: "copy copy_p stop_gradient name",
        Role.CAST: "convert_element_type",
        Role.ADD: "add add_any sub",
        Role.MULTIPLY: "mul neg",
        Role.DIVIDE: "div",
        Role.SQUARE: "square",
        Role.SELECT: "select_n",
        Role.KEEPS_ZERO: "abs sign tanh sqrt sin expm1 log1p erf round floor ceil",
        Role.ELEMENTWISE: "and or xor not eq ne lt le gt ge max min clamp rem pow integer_pow exp exp2 log logistic "
        "rsqrt cos erfc is_finite shift_left shift_right_logical shift_right_arithmetic",
    }.items()
    for name in names.split()
}
_OTHERS = {
    name: role
    for role, names in {
        Role.SIZE: "dim_as_value",
        Role.LOOP: "scan while cond",
        Role.DRAW: "random_bits random_gamma threefry2x32 rng_bit_generator",
        Role.UNSEEDED_DRAW: "rng_uniform",
        Role.UNREPEATABLE: "pure_callback io_callback",
    }.items()
    for name in names.split()
}
_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or", "argmax", "argmin")
_LABELS = "labels of classes: "


def as_labels(labels: Any, classes: Any) -> Any:
    """Marks labels in a trace, with an op that only copies them."""
    return checkpoint_name(labels, f"{_LABELS}{classes}") if isinstance(classes, int) else labels


def classes_of(name: str, params: Any) -> int | None:
    """Returns the number of classes if this op is from `as_labels`."""
    return int(params["name"].removeprefix(_LABELS)) if name == "name" and params["name"].startswith(_LABELS) else None


def describe(name: str, params: Any, inputs: list[Value], shape: tuple[Any, ...]) -> tuple[Role, Sequence[Axes]]:
    """Returns the role and the axes of an op whose first output has this shape."""
    first = inputs[0].shape if inputs else ()
    if name in _NUMBER_BY_NUMBER:
        role = _NUMBER_BY_NUMBER[name]
        if name == "integer_pow":
            role = {1: Role.COPY, 2: Role.SQUARE}.get(params["y"], role)
        elif name in ("min", "max"):
            role = Role.CLIP if any(_leaves_zero(name, value) for value in inputs) else role
        return role, broadcast_axes(inputs, shape)
    if name in _REDUCTIONS:
        return Role.SUM if name == "reduce_sum" else Role.OTHER, [reduced_axes(len(first), params["axes"])]
    if name == "broadcast_in_dim":
        kept = (a if size == shape[a] else None for a, size in zip(params["broadcast_dimensions"], first, strict=True))
        return Role.MOVE, [tuple(kept)]
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return Role.COPY if first == shape else Role.MOVE, [reshaped_axes(first, shape)]
    if name == "transpose":
        return Role.MOVE, [tuple(map(list(params["permutation"]).index, range(len(shape))))]
    if name in ("slice", "dynamic_slice", "concatenate", "split"):
        cut = params.get("dimension", params.get("axis"))
        return Role.MOVE, [
            tuple(a if a != cut and n == shape[a] else None for a, n in enumerate(v.shape)) for v in inputs
        ]
    if name == "pad":
        kept = (axis if config == (0, 0, 0) else None for axis, config in enumerate(params["padding_config"]))
        return Role.MOVE, [tuple(kept), ()]
    if name == "dot_general":
        return Role.MATMUL, _product_axes(params["dimension_numbers"], inputs)
    if name == "gather":
        return _gather(params, inputs, len(shape))
    if name == "scatter-add" and _adds_rows(params["dimension_numbers"], inputs):
        return Role.SCATTER, ()
    return _OTHERS.get(name, Role.OTHER), ()


def _leaves_zero(name: str, bound: Value) -> bool:
    """Whether the minimum or maximum of zero and this value is known to be zero."""
    while bound.op and bound.op.role in (Role.CAST, Role.COPY) and bound.is_float:
        bound = bound.op.inputs[0]
    is_known = bound.constant is not None and not bound.shape
    return is_known and bool(bound.constant >= 0 if name == "min" else bound.constant <= 0)


def _product_axes(numbers: Any, inputs: list[Value]) -> list[Axes]:
    """Returns the axes of a product, whose output has the shared ones, then the first's own, then the second's."""
    result, count = [], len(numbers[1][0])
    for value, summed, shared in zip(inputs, *numbers, strict=True):
        own = [axis for axis in range(len(value.shape)) if axis not in (*summed, *shared)]
        after = {axis: i for i, axis in enumerate(shared)} | {axis: count + i for i, axis in enumerate(own)}
        result.append(tuple(map(after.get, range(len(value.shape)))))
        count += len(own)
    return result


def _gather(params: Any, inputs: list[Value], rank: int) -> tuple[Role, Sequence[Axes]]:
    numbers, sizes, source, ids = params["dimension_numbers"], params["slice_sizes"], inputs[0].shape, inputs[1].shape
    # Where the model says what an id out of range reads, such an id is no error.
    has_fill = inputs[0].is_float and params["fill_value"] is not None and not math.isnan(params["fill_value"])
    if numbers.operand_batching_dims or has_fill:
        return Role.OTHER, ()
    of_ids = (*(axis for axis in range(rank) if axis not in numbers.offset_dims), None)
    picks_rows = tuple(numbers.start_index_map) == tuple(numbers.collapsed_slice_dims) == (0,)
    if picks_rows and tuple(sizes[1:]) == source[1:] and len(of_ids) == len(ids):
        return Role.LOOKUP, [(None, *numbers.offset_dims), of_ids]
    after = dict(
        zip((a for a in range(len(source)) if a not in numbers.collapsed_slice_dims), numbers.offset_dims, strict=True)
    )
    whole = (after.get(a) if sizes[a] == n and a not in numbers.start_index_map else None for a, n in enumerate(source))
    return Role.OTHER, [tuple(whole), of_ids]


def _adds_rows(numbers: Any, inputs: list[Value]) -> bool:
    by_row = tuple(numbers.scatter_dims_to_operand_dims) == tuple(numbers.inserted_window_dims) == (0,)
    window = tuple(inputs[2].shape[axis] for axis in numbers.update_window_dims)
    return by_row and not numbers.operand_batching_dims and window == inputs[0].shape[1:]


def run(op: Op, inputs: list[Any], resized: tuple[int, Any] | None) -> Sequence[Any]:
    """Runs an op, perhaps with another size along one axis of its outputs. It is a `compact.Run`."""
    changed: dict[str, Any] = {}
    if op.role in (Role.LOOKUP, Role.SCATTER):  # ids may be padded
        changed = {"indices_are_sorted": False, "unique_indices": False}
    elif resized and op.name in ("broadcast_in_dim", "reshape"):
        key = "shape" if op.name == "broadcast_in_dim" else "new_sizes"
        changed = {key: tuple(resized[1] if axis == resized[0] else size for axis, size in enumerate(op.params[key]))}
    elif resized and op.name in ("slice", "dynamic_slice", "gather"):
        key = "limit_indices" if op.name == "slice" else "slice_sizes"
        sizes = zip(op.axes[0], op.params[key], strict=True)
        changed = {key: tuple(resized[1] if axis == resized[0] else size for axis, size in sizes)}
    return op.run(*inputs, **changed)


def restated(name: str, params: Any, inputs: list[Value]) -> Callable[..., Any] | None:
    """Returns an op in terms of plain lookups and scatters, in which a proof can follow rows, or else None."""
    if name in ("gather", "scatter-add") and params["mode"] == lax.GatherScatterMode.CLIP:
        return _clipping(name, params, inputs)
    if name not in ("bcoo_todense", "bcoo_dot_general") or len(inputs[0].shape) != 1 or len(inputs[1].shape) != 2:
        return None
    if name == "bcoo_todense":
        shape = params["spinfo"].shape
        return lambda values, at: jnp.zeros(shape, values.dtype).at[tuple(at.T)].add(values, mode="drop")
    ((summed, of_dense), shared), shape = params["dimension_numbers"], params["lhs_spinfo"].shape
    if len(shape) != 2 or len(summed) != 1 or len(shared[0]):
        return None
    is_input = inputs[1].op is None and inputs[1].constant is None

    def product(values: Any, indices: Any, dense: Any) -> Any:
        read, written = (lax.slice_in_dim(indices, axis, axis + 1, axis=1) for axis in (summed[0], 1 - summed[0]))
        if not is_input:  # one that the model makes may have padding, whose index lies just past the end
            values = jnp.where((read[:, 0] == shape[summed[0]]) | (written[:, 0] == shape[1 - summed[0]]), 0, values)
            read, written = (jnp.where(i == shape[a], 0, i) for i, a in ((read, summed[0]), (written, 1 - summed[0])))
        dtype, dense = params["preferred_element_type"] or values.dtype, jnp.moveaxis(dense, of_dense[0], 0)
        window, row = tuple(range(1, dense.ndim)), dense.shape[1:]
        rows = lax.gather(
            dense, read, lax.GatherDimensionNumbers(window, (0,), (0,)), (1, *row), mode="promise_in_bounds"
        )
        terms = lax.expand_dims(values, window).astype(dtype) * rows.astype(dtype)
        numbers = lax.ScatterDimensionNumbers(window, (0,), (0,))
        return lax.scatter_add(jnp.zeros((shape[1 - summed[0]], *row), dtype), written, terms, numbers)

    return product


def _clipping(name: str, params: Any, inputs: list[Value]) -> Callable[..., Any] | None:
    """Returns a lookup or scatter that moves ids into range as one that is given the moved ids."""
    numbers, last = params["dimension_numbers"], inputs[0].shape[0] - 1
    if name == "gather":
        by_row = tuple(numbers.start_index_map) == tuple(numbers.collapsed_slice_dims) == (0,)
    else:
        by_row = _adds_rows(numbers, inputs)
    if not by_row or not isinstance(last, int):
        return None
    primitive, inside = lax.gather_p if name == "gather" else lax.scatter_add_p, lax.GatherScatterMode.PROMISE_IN_BOUNDS
    return lambda table, ids, *rest: primitive.bind(table, jnp.clip(ids, 0, last), *rest, **{**params, "mode": inside})
