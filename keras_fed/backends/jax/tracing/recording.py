"""Records a JAX function as a flow graph, with nested calls flattened."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from keras_fed.backends.common.flow.graph import FlowGraph, Op, Role, Value, ancestors
from keras_fed.backends.jax.tracing import primitives

# Gradients have been taken by the time of the recording, so custom derivatives and checkpoints are plain calls.
_CALLS = ("jit", "pjit", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
_TRANSFORMS = re.compile(r"\w+\(|\)")  # as in "transpose(jvp(dense))"


def record(
    function: Callable[..., Sequence[Any]], specs: Sequence[Any], held: Mapping[int, int] | None = None
) -> tuple[FlowGraph, list[Value], list[Value]]:
    """Traces a function of arrays, and returns its graph, its inputs and its outputs. It computes nothing.

    Args:
        specs: The shape and type of each argument. Sizes may be symbolic.
        held: By the `id` of an array that the function may close over, the position of the argument that replaces it.
    """
    closed, inputs = jax.make_jaxpr(function)(*specs), list(map(_value, specs))
    recorder = _Recorder({key: inputs[position] for key, position in (held or {}).items()})
    return recorder.graph, inputs, recorder.inline(closed, inputs)


def spec_of(value: Value) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(value.shape, value.dtype)


def _value(like: Any, constant: Any = None) -> Value:
    return Value(tuple(like.shape), str(like.dtype), constant=constant)


class _Recorder:
    """Adds the equations of jaxprs to one graph.

    Whole numbers that are computed twice in the same way become one value. That shows a gradient to be put back by
    the ids that were looked up, also where a checkpoint computes them again.
    """

    def __init__(self, constants: dict[Any, Value]) -> None:
        self.graph, self._constants = FlowGraph(), constants
        self._known: dict[Any, list[Value]] = {}

    def inline(self, closed: Any, inputs: Sequence[Value], scope: str = "") -> list[Value]:
        jaxpr, constants = (closed.jaxpr, closed.consts) if isinstance(closed, ClosedJaxpr) else (closed, ())
        values = {v: self._constant(v.aval, array) for v, array in zip(jaxpr.constvars, constants, strict=True)}
        values.update(zip(jaxpr.invars, inputs, strict=True))

        def read(atoms: Sequence[Any]) -> list[Value]:
            return [self._constant(a.aval, a.val) if isinstance(a, Literal) else values[a] for a in atoms]

        for equation in jaxpr.eqns:
            layers = _TRANSFORMS.sub("", str(equation.source_info.name_stack))
            inner = "/".join(filter(None, (scope, layers)))
            values.update(zip(equation.outvars, self._add(equation, read(equation.invars), inner), strict=True))
        return read(jaxpr.outvars)

    def _constant(self, aval: Any, array: Any) -> Value:
        if id(array) in self._constants:
            return self._constants[id(array)]
        is_number = not aval.shape and not isinstance(array, jax.Array)
        if is_number:
            array = np.asarray(array, aval.dtype)
        return self._constants.setdefault(
            (aval.dtype, array.tobytes()) if is_number else id(array), _value(aval, array)
        )

    def _add(self, equation: Any, inputs: list[Value], scope: str) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            return self.inline(params.get("jaxpr") or params["call_jaxpr"], inputs, scope)
        if function := primitives.restated(name, params, inputs):
            outputs = self.inline(jax.make_jaxpr(function)(*map(spec_of, inputs)), inputs, scope)
            if name == "bcoo_todense" and outputs[0].op:
                outputs[0].op.role = Role.DENSIFY
            return outputs
        forms = [(getattr(v.aval, "shape", ()), str(getattr(v.aval, "dtype", ""))) for v in equation.outvars]
        role, axes = primitives.describe(name, params, inputs, forms[0][0] if forms else ())
        is_plain = role not in (Role.LOOP, Role.UNREPEATABLE, Role.UNSEEDED_DRAW) and not equation.effects
        is_whole = forms and is_plain and not any("float" in dtype for _, dtype in forms)
        key = (name, *inputs, *forms, *params.items()) if is_whole else None
        if key not in self._known or key is None:
            op = Op(name, role, inputs, functools.partial(_bind, equation), axes, params, scope)
            op.has_effect = bool(equation.effects)
            self._record_bodies(op)
            self._known[key] = self.graph.add(op, forms)
        return self._known[key]

    def _record_bodies(self, op: Op) -> None:
        """Gives a loop or branch its `bodies`. An input that changes each turn has no one value there."""
        name, params, count = op.name, op.params, len(op.inputs)
        if name == "cond":
            parts = [(branch, 1, count - 1) for branch in params["branches"]]
        elif name == "while":
            first = params["cond_nconsts"]
            parts = [(params["cond_jaxpr"], 0, first), (params["body_jaxpr"], first, params["body_nconsts"])]
        else:
            parts = [(params["jaxpr"], 0, params["num_consts"])] if name == "scan" else []
        for closed, start, fixed in parts:
            recorder, inputs = _Recorder({}), [_value(aval) for aval in closed.in_avals]
            recorder.inline(closed, inputs)
            inside = [inputs[i] if 0 <= i < fixed else None for i in range(-start, count - start)]
            op.bodies = [*op.bodies, (recorder.graph, inside)]
            if name == "scan":
                self._note_lookups(op, recorder.graph, dict(zip(inputs, op.inputs, strict=True)))

    def _note_lookups(self, scan: Op, body: FlowGraph, outer: dict[Value, Value]) -> None:
        """Adds ops that give the ids of all turns at once, for each lookup whose ids do not depend on earlier turns."""
        first, inner = scan.params["num_consts"], list(outer)
        fixed, sliced = inner[:first], inner[first + scan.params["num_carry"] :]
        for table, ids in [*(op.inputs for op in body.ops if op.role is Role.LOOKUP), *body.inner_lookups]:
            read = [value for value in inner if value in ancestors([ids])]
            if table in fixed and set(read) <= {*fixed, *sliced} and not set(read) <= set(fixed):
                of_turn = functools.partial(_evaluate, body, ids, read)
                of_all, given = jax.vmap(of_turn, [0 if v in sliced else None for v in read]), [outer[v] for v in read]
                (result,) = self.inline(jax.make_jaxpr(of_all)(*map(spec_of, given)), given)
                self.graph.inner_lookups.append((outer[table], result))


def _evaluate(graph: FlowGraph, wanted: Value, inputs: Sequence[Value], *arrays: Any) -> Any:
    return graph.evaluate([wanted], dict(zip(inputs, arrays, strict=True)))[0]


def _bind(equation: Any, *inputs: Any, **changed: Any) -> Sequence[Any]:
    with equation.ctx.manager:
        results = equation.primitive.bind(*inputs, **equation.primitive.get_bind_params({**equation.params, **changed}))
    return results if equation.primitive.multiple_results else [results]
