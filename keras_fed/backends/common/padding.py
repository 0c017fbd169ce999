"""Finds the list inputs whose padding would change a model's outputs, and whether it can take them unpadded.

The model is run on one short list, on the same list padded, and on it as a ragged tensor. Its weights are replaced by
made-up ones for that, since the answer must not depend on them: a table of zeros would hide the padding.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping

import keras
import numpy as np

from keras_fed import backends
from keras_fed.backends.probes_contract import MadeUpCall
from keras_fed.data import trees
from keras_fed.data.batches.signature import Signature
from keras_fed.data.columns import STRING, ColumnSpec
from keras_fed.plumbing.muting import muted

PADDED = "padded"
COUNTED = "padded, and counted"  # the model computes with the padding, and cannot do without it
RAGGED = "ragged"
NEVER_EMPTY = "ragged, never empty"  # the model has no finite result for an empty list, as with a plain mean
UNPADDED = RAGGED, NEVER_EMPTY

_EXAMPLES, _PADDING = 2, 3


def list_inputs(signature: Signature) -> list[str]:
    """Returns the inputs that are padded to the longest list of each batch."""
    specs = {name: signature.specs[name] for name in trees.flatten(signature.structure[0]) if name}
    return [name for name, spec in specs.items() if spec.kind == "dense" and spec.of_rows().shape[:1] == (None,)]


def layouts(
    model: keras.Model, signature: Signature, samples: Mapping[str, np.ndarray], training: bool | None
) -> dict[str, str]:
    """Returns the layout in which each of the `list_inputs` should reach the model.

    Args:
        samples: Some real values of those inputs.
        training: Whether the training or the test step must accept the layouts. None for a prediction.
    """
    lists = list_inputs(signature)
    found = dict.fromkeys(lists, PADDED)
    if not any(_holds_ids(signature.specs[name]) for name in lists):
        return found
    with muted():
        probe = _PaddingTrial(model, signature, lists, samples)
        counted, ragged = probe.counted_and_ragged()
        found |= dict.fromkeys(counted, COUNTED)
        for name in ragged:
            found[name] = RAGGED if probe.takes_empty(name, ragged) else NEVER_EMPTY
    if ragged and training is not None:
        fits = functools.partial(backends.active().probes.can_trace_step, model, training=training)
        # A loss or a step of the user's may need a list to be dense.
        if not fits(with_layouts(signature, found)) and fits(signature):
            found |= dict.fromkeys(ragged, COUNTED)
    return found


def with_layouts(signature: Signature, chosen: Mapping[str, str]) -> Signature:
    """Returns the signature with the inputs that are to be unpadded marked as ragged."""
    specs = dict(signature.specs)
    for name, spec in signature.specs.items():
        if chosen.get(name) in UNPADDED:
            never_empty = chosen[name] == NEVER_EMPTY
            specs[name] = ColumnSpec("ragged", spec.dtype, spec.of_rows().shape, 1, spec.shared, never_empty)
    return Signature(signature.structure, specs, signature.source)


def _holds_ids(spec: ColumnSpec) -> bool:
    return spec.dtype.kind in "iuO"


class _PaddingTrial:
    """Runs a model with made-up weights on made-up examples. A run that fails gives None."""

    def __init__(
        self, model: keras.Model, signature: Signature, lists: list[str], samples: Mapping[str, np.ndarray]
    ) -> None:
        self._model, self._lists = model, lists
        specs = {name: signature.specs[name].of_rows() for name in trees.flatten(signature.structure[0]) if name}
        self._signature = Signature((signature.structure[0], None, None), specs)
        self._values = {name: _some_list(specs[name], samples.get(name)) for name in lists}
        self._functions: dict[frozenset[str], MadeUpCall | None] = {}

    def counted_and_ragged(self) -> tuple[list[str], list[str]]:
        """Returns the lists of ids whose padding changes the outputs, and the lists to pass as ragged instead."""
        plain = self._run()
        is_repeatable = plain is not None and _same(plain, self._run())
        if plain is None or not is_repeatable or _same(plain, self._run(padded=self._lists)):
            return [], []
        forward = self._function(())
        assert forward is not None
        # A recurrent layer takes padded steps in any case.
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
        """Returns whether the outputs are finite when this ragged list is empty."""
        outputs = self._run(ragged, empty=[name]) or self._run(ragged, empty=ragged)
        return outputs is not None and all(np.isfinite(output).all() for output in outputs)

    def _function(self, ragged: Collection[str]) -> MadeUpCall | None:
        key = frozenset(ragged)
        if key not in self._functions:
            signature = with_layouts(self._signature, dict.fromkeys(ragged, RAGGED))
            self._functions[key] = backends.active().probes.made_up_call(self._model, signature)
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
        return forward(parts)


def _full(shape: tuple[int, ...], spec: ColumnSpec, number: int) -> np.ndarray:
    return np.full(shape, "a" * number if spec.dtype == STRING else number, spec.dtype)


def _some_list(spec: ColumnSpec, sample: np.ndarray | None) -> np.ndarray:
    """Returns a short list, of real ids if there are any: to a lookup, a made-up id is as unknown as the padding."""
    values = _full((4, *(size or 1 for size in spec.shape[1:])), spec, 1)
    if sample is not None and len(sample) and _holds_ids(spec):
        values[1:] = sample[np.linspace(0, len(sample) - 1, 3).astype(int)]
    return values


def _ones(spec: ColumnSpec) -> list[np.ndarray]:
    """Returns the parts of a batch in which each example has one value along every axis that may vary."""
    shape = [size or 1 for size in spec.shape]
    if spec.kind == "sparse":
        indices = np.zeros((_EXAMPLES, 1 + len(shape)), np.int64)
        indices[:, 0] = np.arange(_EXAMPLES)
        return [indices, _full((_EXAMPLES,), spec, 1), np.array([_EXAMPLES, *shape])]
    lengths = [np.ones(_EXAMPLES, np.int64)] * spec.ragged_rank
    return [*lengths, _full((_EXAMPLES, *shape[spec.ragged_rank :]), spec, 1)]


def _comparable(one: list[np.ndarray], other: list[np.ndarray] | None) -> bool:
    """Returns whether the outputs have equal shapes. One with an entry per step grows with padding, as labels do."""
    return other is not None and [a.shape for a in one] == [b.shape for b in other]


def _same(one: list[np.ndarray], other: list[np.ndarray] | None) -> bool:
    pairs = zip(one, other or (), strict=False)
    return _comparable(one, other) and all(np.allclose(a, b, rtol=1e-5, atol=1e-7) for a, b in pairs)


def _differs(one: list[np.ndarray], other: list[np.ndarray] | None) -> bool:
    return _comparable(one, other) and not _same(one, other)
