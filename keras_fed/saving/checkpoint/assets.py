"""Stores what layers keep in files and not in their configs, such as the vocabulary of a KerasHub tokenizer."""

import pathlib
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed import keras_internals
from keras_fed.errors import CheckpointError

Files = Mapping[str, np.ndarray]  # the bytes of each file, by its name


def layers(model: keras.Model) -> list[Any]:
    """Returns the KerasHub layers that have such files. The vocabularies of Keras's own layers are stored as lists."""
    savers = [layer for layer in keras_internals.layers(model) if hasattr(layer, "save_assets")]
    return [layer for layer in savers if layer.save_assets.__module__.startswith("keras_hub.")]


def capture(model: keras.Model) -> list[Files]:
    return [_files(layer) for layer in layers(model)]


def _files(layer: Any) -> Files:
    with tempfile.TemporaryDirectory() as folder:
        try:
            layer.save_assets(folder)
        except (TypeError, AttributeError, ValueError):  # a tokenizer that has no vocabulary yet
            return {}
        return {path.name: np.fromfile(path, np.uint8) for path in sorted(pathlib.Path(folder).iterdir())}


def restore(model: keras.Model, stored: Sequence[Files], keep_longer: bool = False) -> list[str]:
    """Gives the layers the stored files, and returns the names of those that had others.

    With `keep_longer`, a layer keeps a vocabulary that extends the stored one.
    """
    if len(layers(model)) != len(stored):
        raise CheckpointError("The model has other tokenizers than the one in the checkpoint. Make it as before.")
    replaced = []
    for layer, theirs in zip(layers(model), stored, strict=True):
        ours = _files(layer)
        ends = {name: len(content) if keep_longer else None for name, content in theirs.items()}
        if all(name in ours and np.array_equal(ours[name][: ends[name]], theirs[name]) for name in theirs):
            continue
        _load(layer, theirs)
        if ours:
            replaced.append(layer.name)
    return replaced


def _load(layer: Any, files: Files) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            if pathlib.PurePath(name).name != name or name in ("", ".."):
                raise CheckpointError(f"The checkpoint has been altered: {name!r} is no plain name of a file.")
            pathlib.Path(folder, name).write_bytes(np.asarray(content, np.uint8).tobytes())
        layer.load_assets(folder)
