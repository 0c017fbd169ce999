"""`fed.export`: the model for inference, with one client's local weights if that is asked for."""

import pathlib
from typing import Any

import tensorflow as tf

from keras_fed.errors import ArgumentError, suggestion
from keras_fed.plumbing import atomic
from keras_fed.saving.export import litert, other_clients
from keras_fed.saving.export.serving import Serving
from keras_fed.server import personal
from keras_fed.server.server import Server

_OF_SAVED_MODEL = {"saved_model.pb", "fingerprint.pb", "variables", "assets"}
_FORMATS = ("tf_saved_model", "litert")


def write(
    server: Server, path: pathlib.Path, format: str, client: Any, quantize: str | None, batch_size: int | None
) -> None:
    if format not in _FORMATS:
        raise ArgumentError(
            f"`format` must be one of {list(_FORMATS)}. Received: {format!r}.{suggestion(format, _FORMATS)}"
        )
    if quantize not in (None, *litert.QUANTIZATIONS) or (quantize and format != "litert"):
        raise ArgumentError(
            f'`quantize` must be one of {list(litert.QUANTIZATIONS)}, with format="litert". Received: {quantize!r}, '
            f"with {format!r}."
        )
    serving = Serving.of(server.model, server.cache.adapter.declared, server.signature, batch_size)
    own_ids_only = other_clients.left_out(server, client)  # which compares the client's weights with the model's
    with personal.in_model(server, client), own_ids_only:
        if format == "litert":
            content = litert.convert(serving, quantize)
            with atomic.file(path) as stream:
                stream.write(content)
        else:
            _saved_model(serving, path)


def _saved_model(serving: Serving, path: pathlib.Path) -> None:
    if path.suffix in (".tflite", ".keras", ".h5"):
        fix = 'Pass format="litert"' if path.suffix == ".tflite" else "Use model.save for a Keras file"
        raise ArgumentError(f"A SavedModel is a folder, but {str(path)!r} names a file of another format. {fix}.")
    strays = (
        sorted({entry.name for entry in path.iterdir()} - _OF_SAVED_MODEL)
        if path.is_dir()
        else [path.name] * path.exists()
    )
    if strays:
        raise ArgumentError(
            f"{str(path)!r} is not replaced, since {strays[0]!r} is no part of an export and would be lost. Move it, "
            "or choose another path."
        )
    endpoints: dict[str, Any] = {
        "serve": (serving.call, [serving.input_spec()]),
        "serving_default": (serving.call_flat, serving.flat_specs()),
    }
    with atomic.folder(path) as draft:
        try:
            serving.save(str(draft), **endpoints)
        except tf.errors.OpError as error:  # which is how TensorFlow reports a full disk
            raise OSError(error.message) from error
