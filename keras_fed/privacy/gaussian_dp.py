"""The settings of a private run."""

import dataclasses
from typing import Any

from keras_fed.core import settings
from keras_fed.errors import ArgumentError
from keras_fed.plumbing import checks
from keras_fed.privacy import accountant, row_selection, secret_random
from keras_fed.privacy.adaptive_clip import AdaptiveClip
from keras_fed.privacy.row_selection import RowSelection


@settings.stores(
    clip_norm="clip_norm", noise_multiplier="noise_multiplier", delta="delta", select_rows="select_rows", key="key"
)
@dataclasses.dataclass(frozen=True)
class GaussianDP:
    """Clips each client's update, samples clients independently, and adds Gaussian noise to their sum.

    The history then has `epsilon`. With `delta`, it bounds how well the weights so far tell a population from the same
    population with one client's data taken away. The number of clients is public.

    Args:
        clip_norm: The largest L2 norm of a client's whole update, or an `AdaptiveClip` that finds it.
        noise_multiplier: The noise's standard deviation, as a multiple of `clip_norm`.
        delta: Usually well below one over the number of clients.
        select_rows: A `RowSelection`, so that only some rows of the embedding tables are trained and get noise.
        key: By default the noise and the choice of clients come from the operating system's randomness, and never
            repeat. Pass a key of at least 16 random bytes, such as `secrets.token_bytes(32)`, only to repeat a run:
            whoever knows it can take the noise out.
    """

    clip_norm: float | AdaptiveClip
    noise_multiplier: float
    delta: float
    select_rows: RowSelection | None = dataclasses.field(default=None, kw_only=True)
    key: bytes | str | int | None = dataclasses.field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.clip_norm, AdaptiveClip):
            checks.number("clip_norm", self.clip_norm, 0)
        row_selection.check_argument(self.select_rows)
        checks.number("noise_multiplier", self.noise_multiplier, 0, ends="[)")
        checks.number("delta", self.delta, 0, 1)
        if self.key is not None:
            _check_key(self.key)
        accountant.library()
        secret_random.library()


def with_stored_key(key: Any, **arguments: Any) -> GaussianDP:
    """Returns the settings from a checkpoint, whose key may be shorter than a new run's may be."""
    privacy = GaussianDP(**arguments)
    object.__setattr__(privacy, "key", key)
    return privacy


def _check_key(key: Any) -> None:
    """Refuses a key with too few symbols, or too few different ones, to have been drawn from about 100 random bits."""
    fix = "Leave `key` out, or to repeat a run, make one with secrets.token_bytes(32) and keep it secret."
    if not isinstance(key, bytes | str | int):
        raise ArgumentError(f"`key` must be bytes. Received a {type(key).__name__}. {fix}")
    symbols = f"{key:x}" if isinstance(key, int) else key
    if len(symbols) < (16 if isinstance(key, bytes) else 22) or len(set(symbols)) < 8:
        raise ArgumentError(
            "`key` must be at least 16 random bytes. This one is so short or so regular that it can be guessed, and "
            f"whoever guesses it can subtract the noise. {fix}"
        )
