"""The settings of secure aggregation."""

import dataclasses

from keras_fed.core import settings
from keras_fed.errors import ArgumentError, require
from keras_fed.plumbing import checks
from keras_fed.privacy.gaussian_dp import GaussianDP

_LARGEST_GROUP = 2**16 - 1  # so that a row's count of readers fits into two bytes


@settings.stores(group_size="group_size", min_survivors="min_survivors", min_readers="min_readers")
@dataclasses.dataclass(frozen=True)
class SecureAggregation:
    """Lets the server see only sums over fixed groups of clients, for `from_keras(secure=)`.

    With a task store, this is the protocol of Bonawitz et al. (2017). The local engine and Ray simulate it: they have
    the same groups, rounding and byte counts, and hide nothing. The privacy page says what still shows.

    Args:
        group_size: The most clients in a group. Clients are dealt into as few groups as that allows, of equal size.
        min_survivors: A group of which fewer members finish is left out. It must be above half of each group. By
            default, a third of a group may drop out.
        min_readers: Only rows of an embedding table that so many members of a group read are trained by that group.
            By default that is 2, so that no row shows one client's change. With `privacy`, the default trains all rows
            and has the members add the noise to them.
    """

    group_size: int = 100
    min_survivors: int | None = None
    min_readers: int | None = None

    def __post_init__(self) -> None:
        if checks.whole_number("group_size", self.group_size, 2) > _LARGEST_GROUP:
            raise ArgumentError(f"`group_size` must be at most {_LARGEST_GROUP}. Received: {self.group_size!r}.")
        for name, value, least in ("min_survivors", self.min_survivors, 2), ("min_readers", self.min_readers, 1):
            if value is not None and checks.whole_number(name, value, least) > self.group_size:
                raise ArgumentError(f"`{name}` must be at most `group_size`, {self.group_size}. Received: {value!r}.")
        require("cryptography.hazmat.primitives.ciphers", "privacy", "Secure aggregation")

    def _readers(self, privacy: GaussianDP | None) -> int:
        """Returns how many readers a row needs to be trained.

        With noise the default is 1, since differential privacy forbids that one client decides what others send.
        """
        return int(self.min_readers or (1 if privacy is not None and privacy.noise_multiplier else 2))

    def _threshold(self, members: int) -> int:
        """Returns how many of these members must finish: always above half, even if a group grows in a fit."""
        return max(int(self.min_survivors or members - members // 3), members // 2 + 1, 2)
