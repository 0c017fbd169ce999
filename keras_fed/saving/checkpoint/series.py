"""Manages a folder of checkpoints, with one file for each saved round."""

import contextlib
import itertools
import os
import pathlib
import re
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from keras_fed.errors import CheckpointError, CheckpointWarning
from keras_fed.plumbing import atomic
from keras_fed.saving.checkpoint import archive

ENDS_BYTES = 2**30  # room for the checkpoints from the ends of a script's earlier calls of `fit`


def path(directory: pathlib.Path, round_index: int) -> pathlib.Path:
    return directory / f"round-{round_index:06}.kfed"


def home(file: pathlib.Path) -> pathlib.Path:
    """Returns the folder of a checkpoint that is one of a series, and any other path as it is."""
    return file.parent if re.fullmatch(r"round-\d+\.kfed", file.name) else file


def _newest_first(directory: pathlib.Path) -> list[tuple[int, pathlib.Path]]:
    matches = ((re.fullmatch(r"round-(\d+)\.kfed", file.name), file) for file in directory.glob("round-*.kfed"))
    return sorted(((int(match[1]), file) for match, file in matches if match), reverse=True)


def newest(directory: pathlib.Path) -> tuple[pathlib.Path, dict[str, Any]] | None:
    """Returns the path and the contents of the newest intact checkpoint, or None if the folder has no checkpoints."""
    damage = []
    for _, file in _newest_first(directory):
        try:
            state = archive.read(file)
        except (archive.Damaged, archive.Foreign) as error:
            damage.append(error)
            continue
        for problem in damage:
            warnings.warn(f"{problem} Going on from {file.name}.", CheckpointWarning, stacklevel=2)
        return file, state
    if damage:
        raise CheckpointError(
            f"No checkpoint in {str(directory)!r} is whole. {damage[0]} To start again, move them away."
        ) from damage[0]
    return None


@contextlib.contextmanager
def held(directory: pathlib.Path) -> Iterator[Callable[[], None]]:
    """Yields a function that locks the folder until the block ends. It raises if another run holds the lock."""
    with contextlib.ExitStack() as stack:

        def hold() -> None:
            if sys.platform == "win32":
                return
            import fcntl

            try:
                stack.callback(os.close, folder := os.open(directory, os.O_RDONLY))
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                stack.callback(fcntl.flock, folder, fcntl.LOCK_UN)  # a forked child would go on holding it
            except BlockingIOError:
                raise CheckpointError(
                    f"Another fit is saving into {str(directory)!r} right now, and each would replace the other's "
                    "checkpoints. Wait until it has ended, or give Checkpoint another directory."
                ) from None
            except OSError:  # some network file systems have no locks
                pass

        yield hold


def affordable(directory: pathlib.Path, rounds: Sequence[int]) -> list[int]:
    """Returns as many of these rounds, from the last one back, as have files that fit into `ENDS_BYTES` together."""
    files = {index: file for index in reversed(rounds) if (file := path(directory, index)).exists()}
    totals = itertools.accumulate(file.stat().st_size for file in files.values())
    return [index for index, total in zip(files, totals, strict=True) if total <= ENDS_BYTES]


def set_aside(directory: pathlib.Path, after: int) -> pathlib.Path:
    """Moves the checkpoints of later rounds into a new folder inside this one, and returns that."""
    aside = next(folder for n in itertools.count(1) if not (folder := directory / f"set-aside-{n}").exists())
    aside.mkdir()
    for index, file in reversed(_newest_first(directory)):  # the newest goes last, so that a kill changes no outcome
        if index > after:
            file.rename(aside / file.name)
    return aside


def prune(directory: pathlib.Path, round_index: int, keep: int, also: Collection[int]) -> None:
    """Deletes all but the `keep` newest checkpoints up to `round_index`, sparing the rounds in `also`.

    Files of later rounds are damaged ones. They are not counted, so that they cannot push intact files out.
    """
    for index, file in [pair for pair in _newest_first(directory) if pair[0] <= round_index][keep:]:
        if index not in also:
            file.unlink(missing_ok=True)
    atomic.remove_drafts(directory, "round-*.kfed")
