"""The exceptions and warnings of keras_fed. Each exception is also the built-in that fits its cause."""

import difflib
import importlib
from collections.abc import Iterable
from typing import Any

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "CheckpointError",
    "CheckpointWarning",
    "ClientWarning",
    "DataError",
    "DensifiedWarning",
    "EngineError",
    "Error",
    "MissingExtraError",
    "MissingFileError",
    "ModelError",
    "RoundError",
    "SettingWarning",
    "WriteError",
]


class Error(Exception):
    """The base of every error that keras_fed raises."""


class ArgumentError(Error, ValueError):
    """An argument has a value that cannot be used."""


class ArgumentTypeError(Error, TypeError):
    """An argument, or what one of the user's functions returned, is of the wrong type."""


class ModelError(Error, ValueError):
    """The model cannot be federated as it was built or compiled."""


class DataError(Error, ValueError):
    """A client's data is broken or does not fit the model."""


class RoundError(Error, RuntimeError):
    """Too few clients finished a round, or one failed during an evaluation."""


class EngineError(Error, RuntimeError):
    """A Ray cluster or a task store cannot be reached, or refuses."""


class CheckpointError(Error, ValueError):
    """A checkpoint is damaged, too new, or of another model or run."""


class WriteError(Error, OSError):
    """A file could not be written. What was at its path is untouched."""


class MissingFileError(Error, FileNotFoundError):
    """A path leads to no file."""


class MissingExtraError(Error, ImportError):
    """A feature needs a package that is not installed."""


class ClientWarning(UserWarning):
    """Clients failed and were left out of a round."""


class CheckpointWarning(UserWarning):
    """A damaged checkpoint was skipped, and the run resumes from an earlier one."""


class SettingWarning(UserWarning):
    """A setting is valid, but may cost more or do less than its name suggests."""


class DensifiedWarning(UserWarning):
    """The model turns a sparse input into a dense tensor."""


def require(module: str, extra: str, feature: str) -> Any:
    """Imports and returns a module of one of the extras, or raises an error that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f'{feature} needs {module.split(".")[0]}. Install the extra "{extra}": pip install ".[{extra}]"'
        ) from error


def suggestion(word: object, choices: Iterable[object]) -> str:
    """Returns a sentence that offers the choice nearest to a misspelt word, or "" if none is near."""
    near = difflib.get_close_matches(str(word), [str(choice) for choice in choices], n=1)
    return f" Did you mean {near[0]!r}?" if near else ""


def gist(error: BaseException) -> str:
    """Returns the part of a Keras or TensorFlow error that states the cause, without the stack trace around it."""
    text = str(error).replace("\x1b[1m", "").replace("\x1b[0m", "").split("Arguments received by")[0]
    lines = [line for line in text.split("Call arguments received")[0].splitlines() if line.strip()]
    noise = ("Exception encountered when", "Graph execution error", "Detected at node", "Traceback", "in user code")
    said = [line.strip() for line in lines if not line.startswith("  ") and not any(word in line for word in noise)]
    said = [line for line in said if not line.startswith("[[")] or [line.strip() for line in lines[-1:]]
    return f"{type(error).__name__}: {' '.join(said)[:600]}".rstrip(". ")
