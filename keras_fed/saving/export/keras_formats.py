"""Has Keras write a model: as a `.keras` file, or on JAX and PyTorch in any format of `model.export`."""

import importlib
import importlib.util
import pathlib
import shutil
import tempfile
from typing import Any

import keras

from keras_fed import keras_internals
from keras_fed.data import trees
from keras_fed.data.columns import STRING, ColumnSpec
from keras_fed.errors import ArgumentError, MissingExtraError, ModelError, gist
from keras_fed.plumbing import atomic
from keras_fed.server import personal
from keras_fed.server.server import Server

FOLDERS = ("tf_saved_model", "xla_saved_model")
SUFFIXES = {"keras": ".keras", "litert": ".tflite", "onnx": ".onnx", "openvino": ".xml", "torch": ".pt2"}
ELSEWHERE = "A run that fed.save has written loads on any backend, so it can be exported there."

# For each backend and format, the modules that Keras needs.
_NEEDS: dict[str, dict[str, tuple[str, ...]]] = {
    "jax": {
        "tf_saved_model": ("tensorflow",),
        "xla_saved_model": ("xla_saved_model", "orbax"),
        "onnx": ("jax2onnx",),
        "openvino": ("openvino", "tensorflow"),
    },
    "torch": {
        "torch": (),
        "tf_saved_model": ("torch_xla", "tensorflow"),
        "litert": ("litert_torch",),
        "onnx": ("onnx",),
        "openvino": ("openvino",),
    },
}


def available() -> dict[str, tuple[str, ...]]:
    """Returns the formats that Keras writes for us on this backend, each with the modules that it needs."""
    return {"keras": (), **_NEEDS.get(keras.backend.backend(), {})}


def write(server: Server, path: pathlib.Path, format: str, client: Any, batch_size: int | None) -> None:
    """Writes the model, with the local weights of `client` if one is named. What was at `path` stays until then."""
    model, suffix = server.model, SUFFIXES.get(format, path.suffix)
    if missing := [module for module in available()[format] if importlib.util.find_spec(module) is None]:
        raise MissingExtraError(
            f'On the {keras.backend.backend()} backend, Keras needs {" and ".join(missing)} for format="{format}". '
            f'Install that, or choose another format, such as "keras". {ELSEWHERE}'
        )
    if path.suffix != suffix:
        raise ArgumentError(f'With format="{format}", `path` must end in {suffix}. Received: {str(path)!r}.')
    if format == "keras" and batch_size is not None:
        raise ArgumentError("A Keras file takes batches of any size. Leave `batch_size` out.")
    if not model.built:
        raise ModelError("The model has no weights to export yet. Call fed.build(clients) or fed.fit first.")
    options = {} if format == "keras" else _options(server, format, batch_size)
    if client is not None:
        _check_names_nobody(model)
    with personal.in_model(server, client):
        if format in FOLDERS:
            with atomic.folder(path) as draft:
                _write(model, draft, format, options)
            return
        with tempfile.TemporaryDirectory() as folder:  # Keras goes by the name, and may put the weights beside the file
            _write(model, pathlib.Path(folder, path.name), format, options)
            for written in pathlib.Path(folder).iterdir():
                with atomic.file(path.with_name(written.name)) as stream, written.open("rb") as content:
                    shutil.copyfileobj(content, stream)


def _write(model: keras.Model, path: pathlib.Path, format: str, options: dict[str, Any]) -> None:
    try:
        if format == "keras":
            model.save(path)
        else:
            model.export(str(path), format=format, verbose=False, **options)
    except (OSError, MemoryError):
        raise
    except Exception as error:
        kind = MissingExtraError if isinstance(error, ImportError) else ModelError
        raise kind(f'Keras could not write the model with format="{format}" ({gist(error)}). {ELSEWHERE}') from error


def _options(server: Server, format: str, batch_size: int | None) -> dict[str, Any]:
    """Returns the arguments of `model.export`, for the declared inputs or else the form of the training data."""

    def spec_of(name: str, spec: ColumnSpec) -> Any:
        if spec.kind != "dense" or spec.dtype == STRING:  # Keras would export a sparse input as a dense one
            keras_internals.require_tensorflow_backend(f"An export whose input {name!r} is {spec}", ELSEWHERE)
        shape = None if spec.shared else batch_size, *spec.of_rows().shape
        if format == "litert" and None in shape:
            raise ArgumentError(
                f"On PyTorch, Keras writes a LiteRT file for inputs of one shape, but {name!r} has the shape {shape}. "
                "Pass `batch_size`, and give the model's inputs fixed lengths."
            )
        return keras.InputSpec(dtype=spec.dtype.name, shape=shape, name=name if name.isidentifier() else None)

    if (declared := server.cache.adapter.declared) is not None:
        inputs = trees.map_leaves(lambda item: spec_of(item.name, item.spec), declared)
    elif (seen := server.signature) is not None:
        inputs = trees.map_leaves(lambda name: name and spec_of(name, seen.specs[name]), seen.structure[0])
    else:
        raise ModelError("The model declares no inputs, so their form must come from data. Call fed.build(clients).")
    options: dict[str, Any] = {"input_signature": [inputs]}
    if format == "torch":  # or Keras fixes each unknown size at 1
        varying = importlib.import_module("torch").export.Dim.DYNAMIC
        sizes = trees.map_leaves(lambda spec: tuple(varying if n is None else None for n in spec.shape), inputs)
        options["dynamic_shapes"] = [(sizes,)]
    return options


def _check_names_nobody(model: keras.Model) -> None:
    """Raises if one client's export may hold the ids of others. Only our own formats can take those out."""
    for layer in keras_internals.layers(model):
        if isinstance(layer, keras.layers.StringLookup | keras.layers.IntegerLookup):
            raise ModelError(
                f"The export might name other clients, since Keras writes the whole vocabulary of {layer.name!r}. On "
                'the TensorFlow backend, the formats "tf_saved_model" and "litert" leave their ids out.'
            )
