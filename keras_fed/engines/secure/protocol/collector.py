"""The server's side of one secure sum."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from keras_fed.engines.secure.protocol import primitives, shamir
from keras_fed.engines.secure.protocol.terms import SEALED_BYTES, STAGES, Arrays, Terms, Violation, read


class GroupLost(Exception):
    """A group's sum cannot be had."""


def too_few(left: int, threshold: int) -> GroupLost:
    return GroupLost(f"only {left} of its group were left, and a secure sum needs {threshold} (`min_survivors`)")


class SumCollector:
    """For each of `STAGES` in turn, call `requests`, and `take` each answer that comes. Then call `total`.

    A member that does not answer is a drop-out from there on.

    Args:
        present: The numbers of the members that are asked at first.
    """

    def __init__(self, terms: Terms, present: Collection[int]) -> None:
        self._terms, self._stage, self._asked = terms, "", sorted(present)
        self._answers: dict[str, dict[int, np.ndarray]] = {stage: {} for stage in STAGES}
        self._total = np.zeros(terms.masked_size, terms.dtype)

    @property
    def survivors(self) -> list[int]:
        """Those whose vectors are in the sum, even if they have gone since."""
        return sorted(self._answers["masked"])

    @property
    def _dropped(self) -> list[int]:
        """Those whose masks are in the sum, but not their vectors."""
        return sorted(self._answers["shares"].keys() - self._answers["masked"].keys())

    def requests(self, stage: str) -> dict[int, Arrays]:
        """By member. Raises `GroupLost` if too few are left, so that nobody is then asked to unmask."""
        left = self._left()
        self._stage, self._asked = stage, left
        if stage == "keys":
            return {number: {} for number in left}
        if stage == "shares":
            keys = np.stack([self._answers["keys"][number] for number in left])
            everyones = {"members": np.array(left, np.int32), "keys": keys}
            return dict.fromkeys(left, everyones)
        if stage == "masked":
            return self._passed_on(left)
        lists = {"survivors": np.array(left, np.int32), "dropped": np.array(self._dropped, np.int32)}
        return dict.fromkeys(left, lists)

    def take(self, number: int, answer: Arrays) -> None:
        """Raises a `Violation`, and changes nothing, if the answer has the wrong form."""
        stage, answers = self._stage, self._answers[self._stage]
        if number not in self._asked or number in answers or len(answer) != 1:
            raise Violation("it must be one array, sent once and when it is asked for")
        if stage == "keys":
            answers[number] = self._usable(read(answer, "keys", np.uint8, 2, primitives.KEY_BYTES))
        elif stage == "shares":
            answers[number] = read(answer, "sealed", np.uint8, len(self._asked) - 1, SEALED_BYTES)
        elif stage == "masked":
            self._total += read(answer, "masked", self._terms.dtype, self._terms.masked_size)
            answers[number] = np.zeros(0)  # only the sum is kept
        else:
            answers[number] = read(answer, "shares", np.uint8, len(self._answers["shares"]), shamir.SHARE_BYTES)

    def total(self) -> np.ndarray:
        """The sum of the survivors' vectors."""
        terms, survivors, holders = self._terms, self.survivors, self._left()[: self._terms.threshold]
        lagrange, shares = shamir.factors(holders), [self._answers["unmask"][holder] for holder in holders]
        secrets = [shamir.combine([held[i].tobytes() for held in shares], lagrange) for i in range(len(shares[0]))]

        added: list[bytes] = []
        subtracted = [terms.key(seed, "self mask", number) for number, seed in zip(survivors, secrets, strict=False)]
        for gone, secret in zip(self._dropped, secrets[len(survivors) :], strict=True):
            pair = primitives.KeyPair(secret)
            for number in survivors:  # the mask that the drop-out would have brought cancels the survivor's
                key = terms.pair_key(pair, gone, number, self._answers["keys"][number][1].tobytes())
                (added if gone < number else subtracted).append(key)
        primitives.apply_masks(self._total, added, subtracted)
        if self._total[terms.size :].any():
            raise GroupLost("the masks of its group did not cancel, so a member has sent a wrong vector or share")
        return self._total[: terms.size]

    def _left(self) -> list[int]:
        left = sorted(self._answers[self._stage]) if self._stage else self._asked
        if len(left) < self._terms.threshold:
            raise too_few(len(left), self._terms.threshold)
        return left

    def _passed_on(self, senders: list[int]) -> dict[int, Arrays]:
        """Each member has sealed shares for all others that had sent keys, in their order."""
        place = {number: i for i, number in enumerate(sorted(self._answers["keys"]))}
        requests: dict[int, Arrays] = {}
        for number in senders:
            others = [other for other in senders if other != number]
            sealed = [self._answers["shares"][other][place[number] - (other < number)] for other in others]
            requests[number] = {"senders": np.array(others, np.int32), "sealed": np.stack(sealed)}
        return requests

    def _usable(self, keys: np.ndarray) -> np.ndarray:
        """A key that the others would refuse is refused here, so that it costs only its own member."""
        taken = {key.tobytes() for pair in self._answers["keys"].values() for key in pair}
        ours, probe = {key.tobytes() for key in keys}, primitives.KeyPair(bytes(primitives.KEY_BYTES))
        if len(ours - taken) < 2:
            raise Violation("'keys' must be two keys that no other member has")
        try:
            for key in ours:
                probe.agree(key)
        except ValueError:
            raise Violation("'keys' must be X25519 public keys") from None
        return keys
