"""Records which rows of its weights a model reads for which ids, and tells whether another model reads the same.

The record holds made-up examples, under the key `probes`, with the rows that they read. So two models are compared by
what they do, whichever layers or code they do it with.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.adaptation import layer_state
from keras_fed.backends.probes_contract import IdReads, Lookup, Read, Vocabulary, example_shape, made_up_column
from keras_fed.data.batches.signature import Signature
from keras_fed.data.columns import STRING, ColumnSpec
from keras_fed.errors import CheckpointError
from keras_fed.saving.checkpoint import configs, growth

State = Mapping[str, Any]

_PROBES = 256  # the most made-up examples in a record
_PROBE_VALUES = 2**12  # wide columns get fewer examples, to stay near this many values
_KEEP = "Keep the number of hash bins, the modulus, offsets and all else that the row is computed from"


class _IdTrace(NamedTuple):
    """A trace of the model's call or of its training step, and the weights that no earlier trace reads."""

    training: bool
    traced: IdReads
    positions: Collection[int]


def record(model: keras.Model, signature: Signature | None) -> list[dict[str, Any]]:
    """Returns the record: one part for the model's call, and one for weights that only its loss or own step reads."""
    parts = []
    for training, traced, positions in _traces(model, signature):
        tables = {i: reads for i, reads in traced.reads.items() if i in positions}
        reads = [ids for each in tables.values() for ids in each]
        vocabularies = {lookup: traced.vocabulary(lookup) for lookup in traced.lookups(reads)}
        probes = _probes(traced, reads, vocabularies)
        rows = dict(zip(reads, traced.rows(reads, probes), strict=True)) if reads else {}
        described = {lookup: _described(vocabulary) for lookup, vocabulary in vocabularies.items()}
        parts.append(
            {
                "training": training,
                "signature": traced.signature.plain(),
                "probes": {name: v.astype(bytes) if v.dtype.hasobject else v for name, v in probes.items()},
                "tables": [
                    {
                        "weight": i,
                        "vocabularies": [described[lookup] for lookup in traced.lookups(each)],
                        "reads": [rows[ids] for ids in each if rows[ids] is not None],
                    }
                    for i, each in tables.items()
                ],
            }
        )
    return parts


def _traces(model: keras.Model, signature: Signature | None) -> list[_IdTrace]:
    """Traces the model's call, and also its training step if that may read other trainable weights."""
    weights, traces = keras_internals.stored_weights(model), list[_IdTrace]()
    left = set(range(len(weights)))
    for training in False, True:
        if training and not (_has_own_step(model) and any(weights[i].trainable for i in left)):
            break
        if traced := backends.active().probes.trace_ids(model, signature, weights, training):
            traces.append(_IdTrace(training, traced, left - traced.unused))
            left &= traced.unused
    return traces


def _has_own_step(model: keras.Model) -> bool:
    return any(keras_internals.overrides(model, name) for name in ("train_step", "compute_loss"))


def _probes(traced: IdReads, reads: Sequence[Read], vocabularies: Mapping[Lookup, Vocabulary]) -> dict[str, np.ndarray]:
    """Makes up examples with ids of every magnitude, and with words from all over each vocabulary."""
    specs = {name: traced.signature.specs[name] for name in traced.columns(reads)}
    widths = {name: math.prod(example_shape(spec)) for name, spec in specs.items()}
    count = min(max(_PROBE_VALUES // max(widths.values(), default=1), 8), _PROBES)
    # An example's ids are of one magnitude, so that some examples are valid for tables that combine several.
    limits = 2.0 ** np.linspace(1, 30, count)[:, None]
    rng, probes = np.random.default_rng(0), {}
    columns = {lookup: traced.columns_of(lookup) for lookup in vocabularies}
    for name, spec in specs.items():
        values: np.ndarray = rng.random((count, widths[name])) * np.minimum(limits, _largest(spec))
        if spec.dtype.kind == "f":
            values[::4] = rng.random(values[::4].shape)
        values = made_up_column(spec, values)
        for lookup, (words, _) in vocabularies.items():
            if name in columns[lookup] and len(words) and words.dtype.hasobject == values.dtype.hasobject:
                chosen = rng.random(values.shape) < 0.5
                values = np.where(chosen, rng.choice(words, values.shape).astype(values.dtype), values)
        probes[name] = values
    return probes


def _largest(spec: ColumnSpec) -> float:
    if spec.dtype.kind in "iu":
        return np.iinfo(spec.dtype).max
    return 2**15 if spec.dtype == np.float16 else np.inf


def _described(vocabulary: Vocabulary, highest: int | None = None) -> list[Any]:
    """Returns a vocabulary's highest number and a digest of the words up to it, or no digest if words share numbers."""
    words, numbers = vocabulary
    highest = int(numbers.max(initial=-1)) if highest is None else highest
    if (np.diff(numbers) == 0).any():
        return [highest, None]
    known = numbers <= highest
    return [highest, hashlib.sha256(repr([words[known].tolist(), numbers[known].tolist()]).encode()).hexdigest()[:32]]


def difference(model: keras.Model, state: State, signature: Signature | None, grow: bool) -> str | None:
    """Returns why some ids may not read their stored rows in this model, or None if all of them do.

    Args:
        model: It already has the stored vocabularies, or longer ones.
        state: The entry `model` of a checkpoint.
    """
    weights, shapes = keras_internals.stored_weights(model), [weight["value"].shape for weight in state["weights"]]
    grown = {i for i, weight in enumerate(weights) if tuple(weight.shape)[:1] != shapes[i][:1]}
    parts = state.get("rows")
    if parts is None and grow:
        parts = _record_from_config(model, state, signature)
    unchecked = set(grown)
    for part in parts or ():
        if not (part["tables"] or unchecked):
            continue
        wider = growth.grown_signature(Signature.from_plain(part["signature"]), weights, shapes)
        if traced := backends.active().probes.trace_ids(model, wider, weights, part["training"]):
            unmatched = set[int]() if "rows" in state and configs.other_backend(state) else None
            if moved := _moved(traced, part, weights, shapes, unmatched):
                return moved
            unchecked &= traced.unused | traced.hidden | (unmatched or set())
    if not unchecked:
        return None
    traces = _traces(model, growth.grown_signature(signature, weights, shapes))
    for i in sorted(unchecked):
        if why := _why_unsure(model, i, traces, is_recorded="rows" in state):
            return (
                f"there is no telling whether ids keep their rows of {keras_internals.path(weights[i])!r}, since {why}"
            )
    return None


def _moved(
    traced: IdReads, part: State, weights: Sequence[Any], shapes: Sequence[tuple[int, ...]], unmatched: set[int] | None
) -> str | None:
    """Runs one part of a record on the new model, and returns a message if a word or an id has moved.

    Args:
        unmatched: For a record from another backend, gets the weights whose reads the two backends do not see alike,
            as those in a loop, which only PyTorch unrolls. Reads that have no counterpart here are not compared.
    """
    known_up_to: dict[Lookup, int] = {}  # words that were appended since count as unknown, as they did then
    for table in part["tables"]:
        lookups = traced.lookups(traced.reads.get(table["weight"], ()))
        for lookup, (highest, digest) in zip(lookups, table["vocabularies"], strict=False):
            if lookup not in known_up_to and digest and _described(traced.vocabulary(lookup), highest)[1] != digest:
                name = keras_internals.path(weights[table["weight"]])
                return (
                    f"the vocabulary for {name!r} gives words other numbers. Keep its order and its slots for masks "
                    "and unknown words, and put new words at the end"
                )
            known_up_to[lookup] = highest
    reads = [ids for table in part["tables"] for ids in traced.reads.get(table["weight"], ())]
    probes = {name: v.astype(object) if v.dtype.kind == "S" else v for name, v in part["probes"].items()}
    rows = dict(zip(reads, traced.rows(reads, probes, highest=known_up_to), strict=True)) if reads else {}
    if unmatched is not None:
        unmatched |= traced.reads.keys() - {table["weight"] for table in part["tables"]}
    for table in part["tables"]:
        i, stored = table["weight"], table["reads"]
        ours = [rows[ids] for ids in traced.reads.get(i, ())]
        seen = {now.shape for now in ours if now is not None}
        if unmatched is not None and seen != {before.shape for before in stored}:
            unmatched.add(i)
            stored = [before for before in stored if before.shape in seen]
        if not all(any(_keeps(before, now, shapes[i][0]) for now in ours) for before in stored):
            return f"ids read other rows of {keras_internals.path(weights[i])!r} than they were trained in. {_KEEP}"
    return None


def _keeps(before: np.ndarray, now: np.ndarray | None, size: int) -> bool:
    """Returns whether each example that read one of the `size` stored rows still reads it.

    There is one exception. Ids may move from a row that all unknown ids share to the new rows.
    """
    if now is None or now.shape != before.shape:
        return False
    moved = (before != now) & (before >= 0) & (before < size)
    left = np.unique(before[moved])
    if len(left) != 1:
        return not len(left)
    return bool((now[moved] >= size).all() and (now == left).mean() > 0.125)


def _record_from_config(model: keras.Model, state: State, signature: Signature | None) -> list[dict[str, Any]] | None:
    """Makes a record for a checkpoint of format 1 or 2, which has none, or returns None if that fails.

    The stored model is rebuilt from its config, with any custom classes taken from the new model.
    """
    classes = {type(layer).__name__: type(layer) for layer in keras_internals.layers(model)}
    own = {name: kind for name, kind in classes.items() if not kind.__module__.startswith("keras.")}
    values = [weight["value"] for weight in state["weights"]]
    try:
        stored = configs.rebuild(state["architecture"], own, values)
        layer_state.restore(stored, state["adapted"])
    except (configs.NotRebuilt, CheckpointError, ImportError, ValueError, RuntimeError):
        return None
    parts = record(stored, signature)
    is_same = [tuple(weight.shape) for weight in keras_internals.stored_weights(stored)] == [v.shape for v in values]
    return parts if is_same else None


def _why_unsure(model: keras.Model, position: int, traces: Iterable[_IdTrace], is_recorded: bool) -> str | None:
    """Returns why a grown weight that could not be compared may have moved rows, or None if it cannot have.

    No row can have moved if the model uses ids as row numbers directly.
    """
    copy = "Copy the stored rows into the larger model yourself, and start a new run from it"
    traced = next((traced for _, traced, positions in traces if position in positions), None)
    if traced is None:
        if _has_own_step(model) and not keras_internals.is_compiled(model):
            return "only the model's training step reads it. Compile the larger model"
        return None if traces else f"the model cannot be traced. {copy}"
    if position in traced.hidden:
        return f"they are computed in a loop, a branch or Python code. {copy}"
    if _are_plain(traced, traced.reads.get(position, [])):
        return None
    if is_recorded:
        return f"the stored model could not be traced, or was traced otherwise on its backend. {copy}"
    return (
        "the model computes them from the ids, and this older checkpoint does not say how. Load it with the model as "
        "it was, save it again, and grow that file"
    )


def _are_plain(traced: IdReads, reads: Sequence[Read]) -> bool:
    """Returns whether each row number is an id or a lookup's result, or that plus one, or is independent of those."""
    specs = {name: traced.signature.specs[name] for name in traced.columns(reads)}
    if not reads or any(spec.kind == "sparse" and spec.dtype != STRING for spec in specs.values()):
        return True
    largest = int(min([2**24 - 1, *map(_largest, specs.values())]))
    results: list[tuple[int, np.ndarray]] = []
    for number in 2, 3, 11, 101, largest - 7, largest - 1:
        batch = {name: made_up_column(spec, np.array([number])) for name, spec in specs.items()}
        fixed = dict.fromkeys(traced.lookups(reads), number)
        found = [rows for rows in traced.rows(reads, batch, fixed=fixed) if rows is not None]
        if len(found) < len(reads):
            return False
        results.append((number, np.concatenate(found)))
    (first, rows), *others = results
    follow = np.isin(rows - first, (0, 1))
    return all(
        other.shape == rows.shape and ((other == rows) | (follow & (other - rows == number - first))).all()
        for number, other in others
    )
