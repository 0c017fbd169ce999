"""Compiles a client's program into the message that pages fetch, after checking that they can run it."""

from __future__ import annotations

import dataclasses
import hashlib
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_fed import keras_internals
from keras_fed.backends.common import optimizers
from keras_fed.backends.common.plan import ModelPlan, owner
from keras_fed.backends.tensorflow.litert.client_program import ClientProgram
from keras_fed.backends.tensorflow.litert.conversion import Unconvertible
from keras_fed.backends.tensorflow.litert.stateless import StatelessFunction, padded
from keras_fed.client.named_arrays import name_of
from keras_fed.core.update import Key
from keras_fed.engines.http.protocol.wire import Message
from keras_fed.errors import ModelError, gist

_TRIED = 3  # the number of examples in a trial run, and the size of any other axis that is unknown


@dataclasses.dataclass(frozen=True)
class ServedProgram:
    """What pages run for one plan. They fetch `message` again only when `version` has changed."""

    plan: ModelPlan
    source: ClientProgram
    message: Message
    version: str

    @classmethod
    def of(cls, plan: ModelPlan) -> ServedProgram:
        """Compiles the plan, or raises a `ModelError` that names what a page cannot run."""
        if obstacle := _obstacle(plan):
            raise _refusal(obstacle)
        source = ClientProgram(plan, _payload_name)
        try:
            functions = source.compile()
        except Unconvertible as error:
            raise _refusal(str(error)) from error
        _try_out(plan, functions)
        contents = {name: np.frombuffer(function.content, np.uint8) for name, function in functions.items()}
        message = Message(_fields(plan, source, functions), contents)
        return cls(plan, source, message, hashlib.sha256(message.encode()).hexdigest()[:32])


def _payload_name(key: Key) -> str:
    return f"payload.{name_of(key)}"


def _refusal(obstacle: str) -> ModelError:
    return ModelError(
        f"Workers in browsers cannot run this model: {obstacle}. Change that, or leave out the store's "
        "`browser_origins` and use Python workers."
    )


def _obstacle(plan: ModelPlan) -> str | None:
    """Returns what keeps a page from running this plan, as far as that shows before converting it."""
    if plan.why_plain or plan.step is None:
        return plan.why_plain
    for name, spec in plan.signature.specs.items():
        if spec.kind == "ragged" or spec.shared or spec.dtype.kind not in "iuf":
            return f"{name} is {spec}, and a page has only dense and sparse arrays of numbers"
    for weight in plan.weights:
        dtype = keras_internals.dtype_of(weight.variable)
        if dtype != np.float32 and ("float" in dtype.name or weight.changes):
            return f"the weight {weight.path!r} is {dtype.name}, and not float32"
    if plan.training and keras_internals.is_loss_scaled(plan.model.optimizer):
        return "its optimizer is a LossScaleOptimizer, as under mixed precision"
    stepping = (
        optimizers.all_stepping(plan.model.optimizer, [w.variable for w in plan.weights]) if plan.training else []
    )
    if any(getattr(optimizer, "gradient_accumulation_steps", None) for optimizer in stepping):
        return "its optimizer has `gradient_accumulation_steps`"
    return None


def _try_out(plan: ModelPlan, functions: Mapping[str, StatelessFunction]) -> None:
    """Runs each function on zeros, and raises if a kernel is missing. Other errors may be due to the zeros."""
    values: dict[str, np.ndarray] = {}
    for n, spec in enumerate(plan.signature.specs.values()):
        values |= {f"data.{n}.2": np.array([size or _TRIED for size in (None, *spec.shape)])}
    for function in functions.values():
        for name, spec in function.inputs.items():
            values.setdefault(name, np.zeros([_TRIED if size is None else size for size in spec.shape]))
        try:
            outputs = function.try_out(values)
        except (RuntimeError, ValueError) as error:
            if re.search("support|implement", str(error), re.IGNORECASE):
                raise _refusal(f"LiteRT has no kernel for one of its ops ({gist(error)})") from error
            return
        if outputs is None:  # without an interpreter here, a missing kernel shows when a page runs the function
            return
        values |= {name: np.zeros_like(value) for name, value in outputs.items()}


def _fields(plan: ModelPlan, source: ClientProgram, functions: Mapping[str, StatelessFunction]) -> dict[str, Any]:
    """Returns the description of the program that docs/protocol.md specifies."""
    weights = [
        {"sparse": w.sparse, "local": w.local, "changes": w.changes, "frozen": not w.trained, "name": w.path}
        for w in plan.weights
    ]
    others = len(plan.variables) - len(weights)
    weights += [{"sparse": False, "local": False, "changes": False, "frozen": True, "name": ""}] * others
    tables = [
        {
            "weights": plan.positions(table),
            "rows": table.rows,
            "ids": names,
            "sparse": not table.why_dense,
            "proxy": table.has_proxy_row,
            "norms": [i for i in plan.positions(table) if id(plan.weights[i].variable) in table.needs_norm],
            "shrinks": [i for i in plan.positions(table) if plan.weights[i].shrinks],
            "layer": owner(plan.model, table.weights[0]),
            "source": " or ".join(table.id_columns) or "the model",
        }
        for table, names in source.tables.items()
    ]
    return {
        "functions": {
            name: {
                "inputs": [[given, spec.dtype.name, padded(spec)] for given, spec in function.inputs.items()],
                "outputs": [[output, *form] for output, form in function.outputs.items()],
                "checks": function.checks,
            }
            for name, function in functions.items()
        },
        "weights": [{**w, "shape": list(v.shape)} for w, v in zip(weights, plan.variables, strict=True)],
        "tables": tables,
        "metric_state": source.metric_state,
        "payloads": {
            route: {_payload_name(key): list(spec.shape) for key, spec in plan.payloads_by(route).items()}
            for route in ("down", "client", "up")
        },
    }
