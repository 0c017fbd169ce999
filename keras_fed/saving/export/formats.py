"""`fed.export`: checks its arguments, and chooses what writes the model."""

import pathlib
from typing import Any

from keras_fed import keras_internals
from keras_fed.errors import ArgumentError, suggestion
from keras_fed.saving.export import keras_formats
from keras_fed.server.server import Server

_OURS = ("tf_saved_model", "litert")  # on TensorFlow. Unlike Keras's, they keep sparse and ragged inputs
_QUANTIZATIONS = ("int8", "float16")
_SAVED_MODEL_ENTRIES = {"saved_model.pb", "fingerprint.pb", "variables", "assets"}


def write(
    server: Server, path: pathlib.Path, format: str, client: Any, quantize: str | None, batch_size: int | None
) -> None:
    """Checks the arguments of `fed.export` and writes the model, with the local weights of `client` if one is named."""
    _check_format(format)
    if quantize not in (None, *_QUANTIZATIONS) or (quantize and format != "litert"):
        raise ArgumentError(
            f'`quantize` must be one of {list(_QUANTIZATIONS)}, with format="litert". Received: {quantize!r}, '
            f"with {format!r}."
        )
    if quantize:
        keras_internals.require_tensorflow_backend("`quantize`", keras_formats.ELSEWHERE)
    if format in keras_formats.FOLDERS:
        _check_folder(path)
    if keras_internals.ON_TENSORFLOW and format in _OURS:
        from keras_fed.saving.export import tensorflow_formats  # it imports TensorFlow

        tensorflow_formats.write(server, path, format, client, quantize, batch_size)
    else:
        keras_formats.write(server, path, format, client, batch_size)


def _check_format(format: str) -> None:
    known = [*(_OURS if keras_internals.ON_TENSORFLOW else ()), *keras_formats.available()]
    if format not in known:
        if format in _OURS:
            keras_internals.require_tensorflow_backend(f'format="{format}"', keras_formats.ELSEWHERE)
        raise ArgumentError(
            f"`format` must be one of {known} on this backend of Keras. Received: {format!r}."
            f"{suggestion(format, known)}"
        )


def _check_folder(path: pathlib.Path) -> None:
    """Raises unless a SavedModel may be written at this path, in place of whatever is there."""
    other = next((format for format, suffix in keras_formats.SUFFIXES.items() if suffix == path.suffix), None)
    if other or path.suffix == ".h5":
        fix = f'Pass format="{other}"' if other else "Use model.save for a Keras file"
        raise ArgumentError(f"A SavedModel is a folder, but {str(path)!r} names a file of another format. {fix}.")
    strays = (
        sorted({entry.name for entry in path.iterdir()} - _SAVED_MODEL_ENTRIES)
        if path.is_dir()
        else [path.name] * path.exists()
    )
    if strays:
        raise ArgumentError(
            f"{str(path)!r} is not replaced, since {strays[0]!r} is no part of an export and would be lost. Move it, "
            "or choose another path."
        )
