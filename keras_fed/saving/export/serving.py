"""Wraps a model as functions for inference: one on its own inputs, and one on the named dense tensors of a server."""

from __future__ import annotations

import dataclasses
import keyword
import re
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.backends.tensorflow.batches import tf_dtype, without_empty
from keras_fed.backends.tensorflow.tracing.graph import Graph
from keras_fed.data.batches.signature import Signature
from keras_fed.data.columns import ColumnSpec
from keras_fed.data.matching.inputs import Input
from keras_fed.errors import ModelError

_MADE_UP = re.compile(r"((keras_tensor|input_layer|input)(_\d+)?)?")  # Keras's own names differ from build to build


@dataclasses.dataclass(frozen=True)
class Serving:
    """A model with a name and a type for each input, from which the functions of an export are made."""

    model: keras.Model
    structure: Any  # the model's input, as a nest of names
    specs: dict[str, ColumnSpec]  # by those names
    batch_size: int | None

    @classmethod
    def of(cls, model: keras.Model, declared: Any, seen: Signature | None, batch_size: int | None) -> Serving:
        """Takes the inputs that the model declares, or else the form of the data that it was trained on."""
        if declared is not None:
            nest = declared
        elif seen is not None:
            nest = tf.nest.map_structure(lambda name: name and Input("", seen.specs[name], False), seen.structure[0])
        else:
            raise ModelError(
                "The model declares no inputs, so their form must come from data. Call fed.build(clients)."
            )
        if declared is not None and seen is not None:
            nest = _with_sharing(declared, seen)
        specs: dict[str, ColumnSpec] = {}
        taken: set[str] = set()

        def name(item: Any, path: tuple[Any, ...]) -> Any:
            if isinstance(item, Mapping):
                return {key: name(value, (*path, key)) for key, value in item.items()}
            if isinstance(item, list | tuple):
                return type(item)(name(value, (*path, i)) for i, value in enumerate(item))
            if item is None:
                return None
            keyed = any(isinstance(key, str) for key in path)
            served = _identifier("_".join(map(str, path)) if keyed or _MADE_UP.fullmatch(item.name) else item.name)
            while taken.intersection(_claims(served, item.spec)):
                served += "_"
            taken.update(_claims(served, item.spec))
            specs[served] = item.spec
            return served

        serving = cls(model, name(nest, ()), specs, batch_size)
        return serving._without_unread() if declared is None and isinstance(nest, Mapping) else serving

    def _without_unread(self) -> Serving:
        """Drops the inputs that the model does not read. Data from a DataFrame comes with all of its columns."""
        inputs = iter(Graph(self.traced().graph).inputs)
        read = {
            name for name, spec in self.specs.items() if sum(len(next(inputs).users) for _ in _parts(name, spec, None))
        }
        structure = {key: item for key, item in self.structure.items() if read.intersection(tf.nest.flatten(item))}
        fewer = Serving(
            self.model, structure, {n: self.specs[n] for n in tf.nest.flatten(structure) if n}, self.batch_size
        )
        try:
            fewer.traced()
        except Exception:  # the model needs an input to be there, though it computes nothing from it
            return self
        return fewer

    def traced(self) -> Any:
        return tf.function(self.call_flat, autograph=keras_internals.AUTOGRAPH).get_concrete_function(
            *self.flat_specs()
        )

    def input_spec(self) -> Any:
        return tf.nest.map_structure(
            lambda name: name and _type_spec(name, self.specs[name], self.batch_size), self.structure
        )

    def call(self, x: Any) -> Any:
        def as_in_training(name: str | None, value: Any) -> Any:
            return without_empty(value) if name and self.specs[name].never_empty else value

        if any(spec.never_empty for spec in self.specs.values()):
            x = tf.nest.map_structure(as_in_training, self.structure, x)
        return self.model(x, training=False)

    def flat_specs(self) -> list[tf.TensorSpec]:
        return [part for name, spec in self.specs.items() for part in _parts(name, spec, self.batch_size)]

    def call_flat(self, *tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        """Calls the model on the tensors of `flat_specs`, and returns its outputs by name."""
        remaining = iter(tensors)
        inputs = {
            n: _assemble(spec, [next(remaining) for _ in _parts(n, spec, None)]) for n, spec in self.specs.items()
        }
        outputs = self.call(tf.nest.map_structure(lambda name: name and inputs[name], self.structure))
        flat = tf.nest.flatten(outputs)
        if isinstance(outputs, Mapping) and len(flat) == len(outputs):
            return dict(outputs)
        return {f"output_{i}": output for i, output in enumerate(flat)}  # as Keras names them

    def save(self, folder: str, **endpoints: tuple[Callable[..., Any], list[Any]]) -> None:
        """Writes a SavedModel whose endpoints are each given as a function and its input specs.

        Keras's `ExportArchive` cannot do this: it also traces the model on dense inputs, which a model for sparse
        inputs may not accept.
        """
        root, signatures = _SavedRoot(), {}
        for name, (function, specs) in endpoints.items():
            setattr(root, name, tf.function(function, autograph=keras_internals.AUTOGRAPH))
            signatures[name] = getattr(root, name).get_concrete_function(*specs)
        root.variables = list({id(v): v for traced in signatures.values() for v in traced.variables}.values())
        root.trainable_variables = [v for v in root.variables if v.trainable]
        root.non_trainable_variables = [v for v in root.variables if not v.trainable]
        used = {id(tensor) for traced in signatures.values() for tensor in traced.captured_inputs}
        root.resources = [  # an unused hash table is left out, since it may list users
            held
            for held in keras_internals.model_resources(self.model)
            if not isinstance(held, tf.saved_model.experimental.TrackableResource) or id(held.resource_handle) in used
        ]
        tf.saved_model.save(root, folder, signatures)


class _SavedRoot(tf.Module):
    """The top object of a SavedModel. Its lists of variables are assigned, where `tf.Module` would compute them."""

    variables: Any = None
    trainable_variables: Any = None
    non_trainable_variables: Any = None


def _with_sharing(declared: Any, seen: Signature) -> Any:
    """Marks the declared inputs that all examples of a batch share. Only the data shows that, not a `keras.Input`."""
    items, names = tf.nest.flatten(declared), tf.nest.flatten(seen.structure[0])
    if len(items) != len(names):
        return declared
    marked = [
        dataclasses.replace(item, spec=item.spec.as_shared()) if name and seen.specs[name].shared else item
        for item, name in zip(items, names, strict=True)
    ]
    return tf.nest.pack_sequence_as(declared, marked)


def _identifier(name: str) -> str:
    """Returns the name in a form that is valid both as a Python argument and as the name of an op."""
    if name[:1].isalpha() and not name[0].isascii():  # with underscores, names in other scripts would all look alike
        name = "".join(letter if letter.isascii() else f"u{ord(letter):04x}" for letter in name)
    name = re.sub(r"\W", "_", name if name[:1].isalpha() else f"inputs_{name}".rstrip("_"), flags=re.ASCII)
    return f"{name}_" if keyword.iskeyword(name) or name == "self" else name


def _claims(name: str, spec: ColumnSpec) -> set[str]:
    """Returns the names that an input takes up, in lower case, since TensorFlow does not tell them apart by case."""
    return {name.lower(), *(part.name.lower() for part in _parts(name, spec, None))}


def _shape(spec: ColumnSpec, batch_size: int | None) -> tuple[int | None, ...]:
    return None if spec.shared else batch_size, *spec.of_rows().shape


def _type_spec(name: str, spec: ColumnSpec, batch_size: int | None) -> tf.TypeSpec:
    shape = _shape(spec, batch_size)
    if spec.kind == "sparse":
        return tf.SparseTensorSpec(shape, tf_dtype(spec.dtype))
    if spec.kind == "ragged":
        return tf.RaggedTensorSpec(shape, tf_dtype(spec.dtype), spec.ragged_rank or 1)
    return tf.TensorSpec(shape, tf_dtype(spec.dtype), name)


def _parts(name: str, spec: ColumnSpec, batch_size: int | None) -> list[tf.TensorSpec]:
    """Returns the specs of the dense tensors in which a server passes one input."""
    rank = 1 + len(spec.shape)
    if spec.kind == "sparse":
        return [
            tf.TensorSpec((None, rank), tf.int64, f"{name}_indices"),
            tf.TensorSpec((None,), tf_dtype(spec.dtype), f"{name}_values"),
            tf.TensorSpec((rank,), tf.int64, f"{name}_shape"),
        ]
    if spec.kind == "ragged":
        depth = spec.ragged_rank or 1
        lengths = [tf.TensorSpec((None,), tf.int64, f"{name}_lengths{i or ''}") for i in range(depth)]
        return [*lengths, tf.TensorSpec((None, *spec.shape[depth:]), tf_dtype(spec.dtype), f"{name}_values")]
    return [tf.TensorSpec(_shape(spec, batch_size), tf_dtype(spec.dtype), name)]


def _assemble(spec: ColumnSpec, parts: list[tf.Tensor]) -> Any:
    """Builds one input of the model from the tensors of `_parts`."""
    if spec.kind == "sparse":
        indices, values, shape = parts
        # Empty indices arrive from JSON with rank 1. A reshape to [-1, rank], the declared shape, would be dropped.
        indices = tf.reshape(indices, [tf.size(values), 1 + len(spec.shape)])
        sizes = [shape[i] if n is None else tf.constant(n, tf.int64) for i, n in enumerate((None, *spec.shape))]
        return tf.SparseTensor(indices, values, tf.stack(sizes))
    if spec.kind != "ragged":
        return parts[0]
    *lengths, values = parts
    if values.shape.rank > 1 and values.shape[1:].is_fully_defined():
        values = tf.reshape(values, [tf.cast(tf.reduce_sum(lengths[-1]), tf.int32), *values.shape[1:]])
    return tf.RaggedTensor.from_nested_row_lengths(values, lengths)
