"""A member's side of one secure sum."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from keras_fed.engines.secure.protocol import primitives, shamir
from keras_fed.engines.secure.protocol.terms import (
    SEALED_BYTES,
    STAGES,
    Arrays,
    Terms,
    Violation,
    as_array,
    read,
    read_numbers,
)


class SumMember:
    """Takes one vector through the four stages of one sum. Its secrets are fresh, and live only in this object.

    Each stage is answered once and in order. After a `Violation`, none is.

    Args:
        number: Which of `terms.members` this is.
        floor: The fewest members in a sum that this one will be part of, whatever the server asks for.
    """

    def __init__(self, terms: Terms, number: int, vector: np.ndarray, floor: int = 2) -> None:
        count = len(terms.members)
        if len(set(terms.members)) < count or not count / 2 < terms.threshold <= count:
            raise Violation(f"a group of {count} different members needs a threshold above half, not {terms.threshold}")
        # It would not do to refuse only at the end, since the others can unmask this member without its help.
        if terms.threshold < max(floor, 2):
            raise Violation(
                f"its sum could be of only {terms.threshold} members, and the floor here is {max(floor, 2)}"
            )
        self._terms, self._number = terms, number
        self._vector = np.zeros(terms.masked_size, terms.dtype)
        self._vector[: terms.size] = vector
        self._stages_left = list(STAGES)
        self._sealing = primitives.KeyPair(primitives.new_secret())  # c_u in the paper
        self._masking = primitives.KeyPair(primitives.new_secret())  # s_u
        self._seed = primitives.new_secret()  # b_u
        self._peers: dict[int, tuple[bytes, bytes]] = {}  # the secret agreed for sealing, and the public masking key
        self._held: dict[int, tuple[bytes, bytes]] = {}  # by member: a share of its masking key, and one of its seed

    def answer(self, stage: str, request: Arrays) -> Arrays:
        left, self._stages_left = self._stages_left, []
        if not left or stage != left[0]:
            raise Violation(f"it asks for the stage {stage!r:.40} twice or out of turn")
        try:
            answer = (self._keys, self._shares, self._masked, self._unmask)[STAGES.index(stage)](request)
        except ValueError as error:
            raise Violation(f"a key or a share of another member cannot be used: {error}") from None
        self._stages_left = left[1:]
        return answer

    def _keys(self, request: Arrays) -> Arrays:
        return {"keys": as_array([self._sealing.public, self._masking.public], primitives.KEY_BYTES)}

    def _shares(self, request: Arrays) -> Arrays:
        """Gives each other member a share of both secrets, sealed so that the server cannot read them."""
        terms, me = self._terms, self._number
        roster = read_numbers(request, "members")
        self._require(roster, range(len(terms.members)))
        keys = read(request, "keys", np.uint8, len(roster), 2, primitives.KEY_BYTES)
        public = {number: (pair[0].tobytes(), pair[1].tobytes()) for number, pair in zip(roster, keys, strict=True)}
        if len({key for pair in public.values() for key in pair}) < 2 * len(roster):
            raise Violation("two public keys are the same")
        if public.pop(me) != (self._sealing.public, self._masking.public):
            raise Violation("it lists other keys for this member than its own")
        self._peers = {number: (self._sealing.agree(sealing), masking) for number, (sealing, masking) in public.items()}

        of_key, of_seed = (shamir.split(s, roster, terms.threshold) for s in (self._masking.secret, self._seed))
        sealed = []
        for number, key_share, seed_share in zip(roster, of_key, of_seed, strict=True):
            if number == me:
                self._held[me] = key_share, seed_share
            else:
                key = terms.key(self._peers[number][0], "shares", me, number)
                sealed.append(primitives.seal(key, key_share + seed_share))
        return {"sealed": as_array(sealed, SEALED_BYTES)}

    def _masked(self, request: Arrays) -> Arrays:
        """Adds a mask of its own, and one for each member whose shares have come."""
        terms, me = self._terms, self._number
        senders = read_numbers(request, "senders")
        if me in senders:
            raise Violation("it lists this member among the others")
        self._require([me, *senders], [me, *self._peers])
        added, subtracted = [terms.key(self._seed, "self mask", me)], list[bytes]()
        for number, sealed in zip(senders, read(request, "sealed", np.uint8, len(senders), SEALED_BYTES), strict=True):
            agreed, public = self._peers[number]
            shares = primitives.unseal(terms.key(agreed, "shares", number, me), sealed.tobytes())
            self._held[number] = shares[: shamir.SHARE_BYTES], shares[shamir.SHARE_BYTES :]
            (added if me < number else subtracted).append(terms.pair_key(self._masking, me, number, public))
        primitives.apply_masks(self._vector, added, subtracted)
        return {"masked": self._vector}

    def _unmask(self, request: Arrays) -> Arrays:
        """Gives a share of each survivor's seed, and of each drop-out's key. Both of one member would unmask it."""
        survivors, dropped = read_numbers(request, "survivors"), read_numbers(request, "dropped")
        if set(survivors) & set(dropped):
            raise Violation("it asks for both kinds of share of one member")
        self._require(survivors, self._held)
        if {*survivors, *dropped} != set(self._held):
            raise Violation("its survivors and drop-outs are not the members whose shares came")
        shares = [self._held[number][1] for number in survivors] + [self._held[number][0] for number in dropped]
        self._held.clear()
        return {"shares": as_array(shares, shamir.SHARE_BYTES)}

    def _require(self, members: list[int], before: Iterable[int]) -> None:
        if self._number not in members or not set(members) <= set(before):
            raise Violation("it leaves this member out, or lists one that was not in the stage before")
        if len(members) < self._terms.threshold:
            raise Violation(f"it goes on with {len(members)} members, below the floor of {self._terms.threshold}")
