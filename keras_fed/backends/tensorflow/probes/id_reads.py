"""Traces a model to find how it turns ids into row numbers, and runs only that part on made-up ids."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.backends.probes_contract import NO_ROW, IdReads, Vocabulary, made_up_arrays
from keras_fed.backends.tensorflow import batches, tf_internals
from keras_fed.backends.tensorflow.sparsity.row_analysis import SEGMENT_READS, SPARSE_MATMUL
from keras_fed.backends.tensorflow.tracing import control_flow, trace
from keras_fed.backends.tensorflow.tracing.graph import LOOKUPS, READS, Graph, Node, Output, Override, is_row_gather
from keras_fed.data.batches import sample_batches
from keras_fed.data.batches.signature import Signature
from keras_fed.plumbing.muting import muted

_FIND = "LookupTableFindV2"
_ENCODERS = {"OneHot": 0, "DenseBincount": 0, "SparseBincount": 1, "RaggedBincount": 1}  # the input that has the ids
_DRAWS = {f"{kind}RandomUniform{of}{v}" for kind in ("", "Stateless") for of in ("", "Int") for v in ("", "V2")}
_SPLITS = ("StringSplit", "UnicodeDecode")


def trace_ids(
    model: keras.Model, signature: Signature | None, weights: Sequence[Any], training: bool = False
) -> GraphIdReads | None:
    """Traces the model's call, or with `training` its whole step. Returns None if that is not possible."""
    try:
        return GraphIdReads(model, signature or next(sample_batches.signatures(model)), weights, training)
    except Exception:  # whatever the user's code raises on symbolic tensors
        return None


class GraphIdReads(IdReads):
    """The contract's `IdReads`, on a traced graph. A read is a tensor of it, and a lookup is a table's handle."""

    def __init__(self, model: keras.Model, signature: Signature, weights: Sequence[Any], training: bool) -> None:
        self.signature = signature
        with muted():
            self.graph, self.captured = (_trace_step if training else _trace_call)(model, signature)
        self._columns = dict(zip(self.graph.inputs, (array.column for array in signature.arrays()), strict=False))
        self._stand_ins = {node: override for node in self.graph.nodes if (override := _stand_in(node))}
        self._encoders = [node for node in self.graph.nodes if node.type in _ENCODERS]
        self.reads: dict[int, list[Output]] = {}
        self.hidden: set[int] = set()
        self.unused: set[int] = set()
        handles = {id(tensor): value for value, tensor in self.captured.items() if value.users}
        for i, weight in enumerate(weights):
            if (handle := handles.get(id(tf_internals.tf_variable(weight).handle))) is None:
                self.unused.add(i)
            elif len(weight.shape):
                self._follow(i, handle, weight.shape[0])

    def _follow(self, position: int, value: Output, rows: int) -> None:
        """Follows `value`, which has the weight's rows, to the ops that pick rows of it, and notes their ids."""
        for node in value.users:
            found = []
            if node.inputs[0] is value and (is_row_gather(node) or node.type in SEGMENT_READS):
                found = [node.inputs[1]]
            elif node.type == SPARSE_MATMUL:
                found = [node.inputs[0]]
            elif node.type in control_flow.TYPES:
                if any("Gather" in kind for kind in tf_internals.op_types_inside(node.op)):
                    self.hidden.add(position)
            elif node.outputs and (node.outputs[0].shape or ())[:1] == (rows,):
                self._follow(position, node.outputs[0], rows)
            elif wide := [n for n in self._encoders if (n.outputs[0].shape or ())[-1:] == (rows,)]:
                before = self.graph.ancestors(node.inputs) if "MatMul" in node.type else ()
                found = [encoder.inputs[_ENCODERS[encoder.type]] for encoder in wide if encoder in before]
            for ids in found if "gradient_tape" not in node.name else ():
                self._add(position, ids)

    def _add(self, position: int, ids: Output) -> None:
        while ids.node.type == "Unique" and ids.index == 0:
            ids = ids.node.inputs[0]
        sources = [node for node in self._sources([ids]) if node not in self._stand_ins]
        if any(node.type in READS for node in sources):  # stored weights choose these rows, and stay as they were
            return
        if any(node.type not in LOOKUPS and (node.stateful or "Random" in node.type) for node in sources):
            self.hidden.add(position)
        elif ids not in self.reads.setdefault(position, []):
            self.reads[position].append(ids)

    def _sources(self, values: Iterable[Output]) -> list[Node]:
        return self.graph.needed((value.node for value in values), self._stand_ins)

    def columns(self, values: Iterable[Output]) -> list[str]:
        inputs = (node.outputs[0] for node in self._sources(values) if node.type == "Input")
        return list(dict.fromkeys(self._columns[value] for value in inputs if value in self._columns))

    def lookups(self, values: Iterable[Output]) -> list[Output]:
        finds = (node for node in self._sources(values) if node.type == _FIND and node.outputs[0].dtype.is_integer)
        return list(dict.fromkeys(node.inputs[0] for node in finds if node.inputs[0] in self.captured))

    def columns_of(self, lookup: Output) -> list[str]:
        return self.columns(node.inputs[1] for node in _finds(lookup))

    def gets_one_id(self, lookup: Output) -> bool:
        """Returns whether the lookup gets one value per example, from one column, and not the words of a text."""
        shapes = [self.signature.specs[name].shape for name in self.columns_of(lookup)]
        sources = self._sources(node.inputs[1] for node in _finds(lookup))
        return shapes in ([()], [(1,)]) and not any(node.type.startswith(_SPLITS) for node in sources)

    def vocabulary(self, lookup: Output) -> Vocabulary:
        _, keys, default = _finds(lookup)[0].inputs
        exported = tf.raw_ops.LookupTableExportV2(
            table_handle=self.captured[lookup], Tkeys=keys.dtype, Tvalues=default.dtype
        )
        words, numbers = (np.ravel(tensor) for tensor in exported)
        order = np.argsort(numbers, kind="stable")
        return Vocabulary(words[order], numbers[order])

    def is_table(self, lookup: Output, table: Any) -> bool:
        return table.resource_handle is self.captured[lookup]

    def rows(
        self,
        reads: Sequence[Output],
        batch: Mapping[str, np.ndarray],
        *,
        highest: Mapping[Output, int] | None = None,
        fixed: Mapping[Output, int] | None = None,
    ) -> list[np.ndarray | None]:
        overrides = dict(self._stand_ins)
        for change, numbers in (_up_to, highest), (_always, fixed):
            for lookup, number in (numbers or {}).items():
                for node in _finds(lookup):
                    overrides[node] = Override(node.inputs, functools.partial(change, node, number))

        def compute() -> list[tf.Tensor]:
            feeds = dict(self.captured)
            for name, values in batch.items():
                inputs = [value for value, column in self._columns.items() if column == name]
                parts = made_up_arrays(self.signature.specs[name], values)
                feeds |= {value: tf.constant(part, value.dtype) for value, part in zip(inputs, parts, strict=True)}
            return self.graph.emit(feeds, reads, overrides=overrides)

        try:
            function = tf.function(compute, autograph=False).get_concrete_function()
            return [np.ravel(found).astype(np.int64) for found in function()]
        except (tf.errors.OpError, ValueError, TypeError, KeyError):
            if len(reads) == 1:
                return [None]
            return [self.rows([ids], batch, highest=highest, fixed=fixed)[0] for ids in reads]


def _finds(lookup: Output) -> list[Node]:
    return [node for node in lookup.users if node.type == _FIND]


def _up_to(node: Node, highest: int, *inputs: tf.Tensor) -> tf.Tensor:
    """Runs a lookup's op, but gives the number for unknown words in place of any above `highest`."""
    found = tf_internals.copy_op(node.op, inputs)[0]
    return tf.where(found > highest, inputs[2], found)


def _always(node: Node, number: int, *inputs: tf.Tensor) -> tf.Tensor:
    """Stands in for a lookup's op, and gives this number for every word."""
    return tf.zeros_like(tf_internals.copy_op(node.op, inputs)[0]) + number


def _stand_in(node: Node) -> Override | None:
    """Replaces a random draw by zeros, and a gather from a constant list by one that cannot be out of range."""
    if node.type in _DRAWS:
        return Override(node.inputs[:1], lambda shape: tf.zeros(shape, node.outputs[0].dtype))
    if node.type == "GatherV2" and is_row_gather(node) and node.outputs[0].dtype in (tf.int32, tf.int64):
        listed = node.inputs[0]
        if listed.node.type in ("Const", "Input") and listed.is_static() and len(listed.shape or ()) == 1:
            return Override(node.inputs[:2], _gather_within)
    return None


def _gather_within(listed: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
    within = tf.clip_by_value(ids, 0, listed.shape[0] - 1)
    return tf.where(tf.equal(ids, within), tf.gather(listed, within), tf.constant(NO_ROW, listed.dtype))


def _trace_call(model: keras.Model, signature: Signature) -> tuple[Graph, dict[Output, tf.Tensor]]:
    def call(*parts: tf.Tensor) -> Any:
        return model(keras.utils.unpack_x_y_sample_weight(batches.assemble(signature, parts))[0], training=False)

    specs = batches.tensor_specs(signature)
    traced = tf.function(call, autograph=keras_internals.AUTOGRAPH).get_concrete_function(*specs)
    graph = Graph(traced.graph)
    return graph, dict(zip(graph.inputs[len(specs) :], traced.captured_inputs, strict=True))


def _trace_step(model: keras.Model, signature: Signature) -> tuple[Graph, dict[Output, tf.Tensor]]:
    step = trace.trace(model, signature, True, lambda _: True)
    return step.graph, step.captured
