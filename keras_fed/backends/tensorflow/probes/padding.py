"""Finds the lists of ids whose padding a model would compute with, and which it can take without any.

The model is run on one short list, on the same list padded, and on it as a ragged tensor. Its weights are replaced by
made-up ones for that, since the answer must not depend on them: a table of zeros would hide the padding.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.backends.tensorflow.tracing import trace
from keras_fed.backends.tensorflow.tracing.graph import Graph, Node, Override, Value, is_row_gather
from keras_fed.data.batches.signature import Signature
from keras_fed.data.columns import STRING, ColumnSpec
from keras_fed.errors import Error
from keras_fed.plumbing.muting import muted

PADDED = "padded"
COUNTED = "padded, and counted"  # the model computes with the padding, and cannot do without it
RAGGED = "ragged"
NEVER_EMPTY = "ragged, never empty"  # the model has no finite result for an empty list, as with a plain mean
UNPADDED = RAGGED, NEVER_EMPTY

_EXAMPLES, _PADDING = 2, 3
_LARGE = 2**22  # elements of a weight that is not made up whole


def list_inputs(signature: Signature) -> list[str]:
    """The inputs that are padded to the longest list of each batch."""
    specs = {name: signature.specs[name] for name in tf.nest.flatten(signature.structure[0]) if name}
    return [name for name, spec in specs.items() if spec.kind == "dense" and spec.of_rows().shape[:1] == (None,)]


def layouts(
    model: keras.Model, signature: Signature, samples: Mapping[str, np.ndarray], training: bool | None
) -> dict[str, str]:
    """How each of the `list_inputs` is to reach the model. `samples` has some of their values.

    `training` says which step must take them so, and is None for a prediction.
    """
    lists = list_inputs(signature)
    found = dict.fromkeys(lists, PADDED)
    if not any(_holds_ids(signature.specs[name]) for name in lists):
        return found
    with muted():
        probe = _Probe(model, signature, lists, samples)
        counted, ragged = probe.counted_and_ragged()
        found |= dict.fromkeys(counted, COUNTED)
        for name in ragged:
            found[name] = RAGGED if probe.takes_empty(name, ragged) else NEVER_EMPTY
    if ragged and training is not None:
        fits = functools.partial(_fits_step, model, training=training)
        if not fits(with_layouts(signature, found)) and fits(signature):
            found |= dict.fromkeys(ragged, COUNTED)
    return found


def with_layouts(signature: Signature, chosen: Mapping[str, str]) -> Signature:
    specs = dict(signature.specs)
    for name, spec in signature.specs.items():
        if chosen.get(name) in UNPADDED:
            never_empty = chosen[name] == NEVER_EMPTY
            specs[name] = ColumnSpec("ragged", spec.dtype, spec.of_rows().shape, 1, spec.shared, never_empty)
    return Signature(signature.structure, specs, signature.source)


def _fits_step(model: keras.Model, signature: Signature, training: bool) -> bool:
    """Whether the whole step can be traced. A loss or a step of the user's may need a list to be dense."""
    with muted():
        try:
            trace.trace(model, signature, training, lambda _: True)
        except trace.HiddenUpdate:
            return True
        except (trace.Untraceable, Error):
            return False
    return True


def _holds_ids(spec: ColumnSpec) -> bool:
    return spec.dtype.kind in "iuO"


class _Probe:
    """Runs a model with made-up weights on made-up examples. A run that fails gives None."""

    def __init__(
        self, model: keras.Model, signature: Signature, lists: list[str], samples: Mapping[str, np.ndarray]
    ) -> None:
        self._model, self._lists = model, lists
        specs = {name: signature.specs[name].of_rows() for name in tf.nest.flatten(signature.structure[0]) if name}
        self._signature = Signature((signature.structure[0], None, None), specs)
        self._values = {name: _some_list(specs[name], samples.get(name)) for name in lists}
        self._functions: dict[frozenset[str], _Forward | None] = {}

    def counted_and_ragged(self) -> tuple[list[str], list[str]]:
        """The lists of ids whose padding changes the outputs, and the lists to pass as ragged tensors for that."""
        plain = self._run()
        is_repeatable = plain is not None and _same(plain, self._run())
        if plain is None or not is_repeatable or _same(plain, self._run(padded=self._lists)):
            return [], []
        forward = self._function(())
        assert forward is not None
        free = [name for name in self._lists if name not in forward.recurrent]
        ids = [name for name in free if _holds_ids(self._signature.specs[name])]
        counted = [name for name in ids if _differs(plain, self._run(padded=[name]))]
        ragged = [name for name in counted if _same(plain, self._run([name]))]
        # Lists that run in parallel, such as items and their categories, can only be changed together.
        rest = [name for name in free if name not in ragged]
        if ids and _differs(plain, self._run(ragged, padded=rest)):
            return counted or ids, free if _same(plain, self._run(free)) else ragged
        return counted, ragged

    def takes_empty(self, name: str, ragged: Collection[str]) -> bool:
        outputs = self._run(ragged, empty=[name]) or self._run(ragged, empty=ragged)
        return outputs is not None and all(np.isfinite(output).all() for output in outputs)

    def _function(self, ragged: Collection[str]) -> _Forward | None:
        key = frozenset(ragged)
        if key not in self._functions:
            try:
                signature = with_layouts(self._signature, dict.fromkeys(ragged, RAGGED))
                self._functions[key] = _Forward(self._model, signature)
            except Exception:
                self._functions[key] = None
        return self._functions[key]

    def _run(
        self, ragged: Collection[str] = (), padded: Collection[str] = (), empty: Collection[str] = ()
    ) -> list[np.ndarray] | None:
        forward, parts = self._function(ragged), []
        if forward is None:
            return None
        for name, spec in self._signature.specs.items():
            if name not in self._lists:
                parts += _ones(spec)
                continue
            values = self._values[name][: 0 if name in empty else None]
            if name in padded:
                values = np.concatenate([values, _full((_PADDING, *values.shape[1:]), spec, 0)])
            if name in ragged:
                parts += [np.full(_EXAMPLES, len(values)), np.concatenate([values] * _EXAMPLES)]
            else:
                parts.append(np.stack([values] * _EXAMPLES))
        try:
            return forward(parts)
        except tf.errors.OpError:
            return None


class _Forward:
    """The model's call on one form of inputs, with made-up weights.

    Attributes:
        recurrent: The inputs that reach a loop. A recurrent layer takes padded steps in any case.
    """

    def __init__(self, model: keras.Model, signature: Signature) -> None:
        names, self._specs = zip(*signature.parts(), strict=True)

        def call(*parts: tf.Tensor) -> list[tf.Tensor]:
            outputs = model(keras.utils.unpack_x_y_sample_weight(signature.assemble(parts))[0], training=False)
            return [tf.cast(tf.convert_to_tensor(output), tf.float32) for output in tf.nest.flatten(outputs)]

        traced = tf.function(call, autograph=keras_internals.AUTOGRAPH).get_concrete_function(*self._specs)
        graph = Graph(traced.graph)
        looped = graph.needed(node for node in graph.nodes if node.type.endswith("While"))
        self.recurrent = {name for name, value in zip(names, graph.inputs, strict=False) if value.node in looped}
        overrides = {node: override for node in graph.nodes if (override := _made_up(node))}

        def run(*parts: tf.Tensor) -> list[tf.Tensor]:
            feeds = dict(zip(graph.inputs, [*parts, *traced.captured_inputs], strict=True))
            return graph.emit(feeds, graph.outputs, overrides=overrides)

        self._traced = traced  # it owns what the graph has captured
        self._run = tf.function(run, autograph=False).get_concrete_function(*self._specs)

    def __call__(self, parts: list[np.ndarray]) -> list[np.ndarray]:
        tensors = [tf.constant(part, spec.dtype) for part, spec in zip(parts, self._specs, strict=True)]
        return [output.numpy() for output in self._run(*tensors)]


def _made_up(node: Node) -> Override | None:
    """Stands in for a node that reads a weight, or rows of one."""
    output = node.outputs[0] if node.outputs else None
    if output is None or not output.dtype.is_floating:
        return None
    if is_row_gather(node) and (node.type == "ResourceGather" or node.inputs[0].node.type == "ReadVariableOp"):
        ids = node.inputs[1]
        if output.shape is not None and ids.shape is not None:
            return Override([ids], functools.partial(_rows, output.shape[len(ids.shape) :], output.dtype))
    if node.type == "ReadVariableOp" and output.is_static() and math.prod(_sizes(output)) <= _LARGE:
        return Override([], _weight(output))
    return None


def _sizes(value: Value) -> list[int]:
    return [size or 0 for size in value.shape or ()]


def _rows(shape: tuple[Any, ...], dtype: tf.DType, ids: tf.Tensor) -> tf.Tensor:
    """Positive numbers that differ by id and by column."""
    column = np.arange(math.prod(shape), dtype="float32").reshape(shape)
    ids = tf.cast(ids, tf.float32)[(..., *[None] * len(shape))]
    return tf.cast(0.5 + 0.4 * tf.cos((column + 1) * ids + 2 * column), dtype)


def _weight(like: Value) -> Callable[[], tf.Tensor]:
    """Positive numbers, which no ReLU hides, that are small enough for no sigmoid to saturate."""
    shape = _sizes(like)
    scale = 1 / max(math.prod(shape[:-1]), 1) if len(shape) > 1 else 0.2
    return lambda: tf.cast(scale * tf.random.stateless_uniform(shape, [0, 0], 0.1, 1.0), like.dtype)


def _full(shape: tuple[int, ...], spec: ColumnSpec, number: int) -> np.ndarray:
    return np.full(shape, "a" * number if spec.dtype == STRING else number, spec.dtype)


def _some_list(spec: ColumnSpec, sample: np.ndarray | None) -> np.ndarray:
    """It has real ids where there are any, since a lookup takes a made-up one and the padding alike as unknown."""
    values = _full((4, *(size or 1 for size in spec.shape[1:])), spec, 1)
    if sample is not None and len(sample) and _holds_ids(spec):
        values[1:] = sample[np.linspace(0, len(sample) - 1, 3).astype(int)]
    return values


def _ones(spec: ColumnSpec) -> list[np.ndarray]:
    """The parts of a batch in which each example has one value along every axis that may vary."""
    shape = [size or 1 for size in spec.shape]
    if spec.kind == "sparse":
        indices = np.zeros((_EXAMPLES, 1 + len(shape)), np.int64)
        indices[:, 0] = np.arange(_EXAMPLES)
        return [indices, _full((_EXAMPLES,), spec, 1), np.array([_EXAMPLES, *shape])]
    lengths = [np.ones(_EXAMPLES, np.int64)] * spec.ragged_rank
    return [*lengths, _full((_EXAMPLES, *shape[spec.ragged_rank :]), spec, 1)]


def _comparable(one: list[np.ndarray], other: list[np.ndarray] | None) -> bool:
    """An output that has an entry for each step of a list gets longer with padding, and its labels are padded alike."""
    return other is not None and [a.shape for a in one] == [b.shape for b in other]


def _same(one: list[np.ndarray], other: list[np.ndarray] | None) -> bool:
    pairs = zip(one, other or (), strict=False)
    return _comparable(one, other) and all(np.allclose(a, b, rtol=1e-5, atol=1e-7) for a, b in pairs)


def _differs(one: list[np.ndarray], other: list[np.ndarray] | None) -> bool:
    return _comparable(one, other) and not _same(one, other)
