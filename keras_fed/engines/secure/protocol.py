"""One secure sum, with no transport and no model in it: its terms, a member's side and the server's side.

This is the protocol of Bonawitz et al. (2017), "Practical Secure Aggregation for Privacy-Preserving Machine Learning",
Figure 4, without the parts that only guard against an active adversary.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from keras_fed.engines.secure import crypto
from keras_fed.engines.secure.vectors import (
    SumRequest,
)

Arrays = Mapping[str, np.ndarray]

STAGES = ("keys", "shares", "masked", "unmask")  # rounds 0, 1, 2 and 4 of the paper
END = "end"  # the stage of a task's last order, which a worker answers with its result
SEALED_BYTES = 2 * crypto.SHARE_BYTES + crypto.TAG_BYTES
CHECK_BYTES = 8  # zeros after each vector. They add up to zero only if all masks have cancelled


class Violation(Exception):
    """A message that the protocol does not allow at this point."""


@dataclasses.dataclass(frozen=True)
class Terms:
    """The parameters of one sum. A member's number is its position in `members`.

    Attributes:
        label: Identifies the sum by the task's kind, the round and the request's name.
        threshold: How many shares give a secret. With fewer members left, the sum is abandoned.
        size: The length of each member's vector.
        word_bytes: The bytes of each of its entries. Sums wrap around.
    """

    label: str
    members: tuple[str, ...]
    threshold: int
    size: int
    word_bytes: int

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"u{self.word_bytes}")

    @property
    def masked_size(self) -> int:
        return self.size + CHECK_BYTES // self.word_bytes

    def key(self, secret: bytes, use: str, *members: int) -> bytes:
        """Derives a key that is bound to these terms, to one use, and to the names of the given members."""
        names = [self.members[number] for number in members]
        return crypto.derive(secret, json.dumps([use, *names]).encode(), salt=self._digest)

    def pair_key(self, pair: crypto.KeyPair, number: int, other: int, public: bytes) -> bytes:
        """Derives the key of the mask that the lower of two members adds, and the higher subtracts."""
        return self.key(pair.agree(public), "pairwise mask", min(number, other), max(number, other))

    @functools.cached_property
    def _digest(self) -> bytes:
        return hashlib.sha256(json.dumps(["keras_fed secure sum 1", *dataclasses.astuple(self)]).encode()).digest()


def terms_of(task: Mapping[str, Any], step: SumRequest, threshold: int) -> Terms:
    """Returns the terms of one sum of a task. The store and each worker compute the same from the task's fields."""
    label = json.dumps([task["kind"], task["round"], step.name])
    return Terms(label, tuple(task["secure"]["members"]), threshold, step.size, step.word_bytes)


def traffic(members: int, size: int, word_bytes: int) -> tuple[int, int]:
    """Returns the bytes of the arrays that a member downloads and uploads in one sum, if nobody drops out."""
    keys, sealed, numbers = 2 * crypto.KEY_BYTES, (members - 1) * SEALED_BYTES, 4 * (3 * members - 1)
    down = members * keys + sealed + numbers
    return down, keys + sealed + size * word_bytes + CHECK_BYTES + members * crypto.SHARE_BYTES


def read(message: Arrays, name: str, dtype: np.dtype | type, *shape: int | None) -> np.ndarray:
    """Returns one array of a message. Raises a `Violation` unless it has this type and shape."""
    array = message.get(name)
    fits = array is not None and array.ndim == len(shape) and array.dtype == dtype
    if array is None or not fits or any(n not in (None, size) for n, size in zip(shape, array.shape, strict=True)):
        raise Violation(f"{name!r} must be {np.dtype(dtype)} of shape {shape}")
    return array


def read_numbers(message: Arrays, name: str) -> list[int]:
    """Returns a list of member numbers from a message. Raises a `Violation` unless they rise."""
    numbers = read(message, name, np.int32, None).tolist()
    if numbers != sorted(set(numbers)):
        raise Violation(f"{name!r} must be rising numbers of members")
    return numbers


def as_array(pieces: list[bytes], width: int) -> np.ndarray:
    return np.frombuffer(b"".join(pieces), np.uint8).reshape(len(pieces), width)


class SumMember:
    """A member's side of one sum. Its secrets are fresh, and live only in this object.

    Each stage is answered once and in order. After a `Violation`, none is.

    Args:
        number: Which of `terms.members` this is.
        floor: The fewest members in a sum that this one will be part of, whatever the server asks for.
    """

    def __init__(self, terms: Terms, number: int, vector: np.ndarray, floor: int = 2) -> None:
        count = len(terms.members)
        if len(set(terms.members)) < count or not count / 2 < terms.threshold <= count:
            raise Violation(f"a group of {count} different members needs a threshold above half, not {terms.threshold}")
        # This must be refused now: later, the others can unmask this member without its help.
        if terms.threshold < max(floor, 2):
            raise Violation(
                f"its sum could be of only {terms.threshold} members, and the floor here is {max(floor, 2)}"
            )
        self._terms, self._number = terms, number
        self._vector = np.zeros(terms.masked_size, terms.dtype)
        self._vector[: terms.size] = vector
        self._stages_left = list(STAGES)
        self._sealing = crypto.KeyPair(crypto.new_secret())  # c_u in the paper
        self._masking = crypto.KeyPair(crypto.new_secret())  # s_u
        self._seed = crypto.new_secret()  # b_u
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
        return {"keys": as_array([self._sealing.public, self._masking.public], crypto.KEY_BYTES)}

    def _shares(self, request: Arrays) -> Arrays:
        """Returns a share of both secrets for each other member, sealed so that the server cannot read it."""
        terms, me = self._terms, self._number
        roster = read_numbers(request, "members")
        self._require(roster, range(len(terms.members)))
        keys = read(request, "keys", np.uint8, len(roster), 2, crypto.KEY_BYTES)
        public = {number: (pair[0].tobytes(), pair[1].tobytes()) for number, pair in zip(roster, keys, strict=True)}
        if len({key for pair in public.values() for key in pair}) < 2 * len(roster):
            raise Violation("two public keys are the same")
        if public.pop(me) != (self._sealing.public, self._masking.public):
            raise Violation("it lists other keys for this member than its own")
        self._peers = {number: (self._sealing.agree(sealing), masking) for number, (sealing, masking) in public.items()}

        of_key, of_seed = (crypto.split_secret(s, roster, terms.threshold) for s in (self._masking.secret, self._seed))
        sealed = []
        for number, key_share, seed_share in zip(roster, of_key, of_seed, strict=True):
            if number == me:
                self._held[me] = key_share, seed_share
            else:
                key = terms.key(self._peers[number][0], "shares", me, number)
                sealed.append(crypto.seal(key, key_share + seed_share))
        return {"sealed": as_array(sealed, SEALED_BYTES)}

    def _masked(self, request: Arrays) -> Arrays:
        """Returns the vector with a mask of the member's own, and one for each member whose shares came."""
        terms, me = self._terms, self._number
        senders = read_numbers(request, "senders")
        if me in senders:
            raise Violation("it lists this member among the others")
        self._require([me, *senders], [me, *self._peers])
        added, subtracted = [terms.key(self._seed, "self mask", me)], list[bytes]()
        for number, sealed in zip(senders, read(request, "sealed", np.uint8, len(senders), SEALED_BYTES), strict=True):
            agreed, public = self._peers[number]
            shares = crypto.unseal(terms.key(agreed, "shares", number, me), sealed.tobytes())
            self._held[number] = shares[: crypto.SHARE_BYTES], shares[crypto.SHARE_BYTES :]
            (added if me < number else subtracted).append(terms.pair_key(self._masking, me, number, public))
        crypto.apply_masks(self._vector, added, subtracted)
        return {"masked": self._vector}

    def _unmask(self, request: Arrays) -> Arrays:
        """Returns shares of the survivors' seeds and the drop-outs' keys. Both for one member would unmask it."""
        survivors, dropped = read_numbers(request, "survivors"), read_numbers(request, "dropped")
        if set(survivors) & set(dropped):
            raise Violation("it asks for both kinds of share of one member")
        self._require(survivors, self._held)
        if {*survivors, *dropped} != set(self._held):
            raise Violation("its survivors and drop-outs are not the members whose shares came")
        shares = [self._held[number][1] for number in survivors] + [self._held[number][0] for number in dropped]
        self._held.clear()
        return {"shares": as_array(shares, crypto.SHARE_BYTES)}

    def _require(self, members: list[int], before: Iterable[int]) -> None:
        """Raises unless `members` include this one, were all in the stage before, and meet the threshold."""
        if self._number not in members or not set(members) <= set(before):
            raise Violation("it leaves this member out, or lists one that was not in the stage before")
        if len(members) < self._terms.threshold:
            raise Violation(f"it goes on with {len(members)} members, below the floor of {self._terms.threshold}")


class GroupLost(Exception):
    """A group cannot give its sum, and is left out of the task."""


def too_few(left: int, threshold: int) -> GroupLost:
    return GroupLost(f"only {left} of its group were left, and a secure sum needs {threshold} (`min_survivors`)")


class SumCollector:
    """The server's side of one sum.

    For each of `STAGES` in turn, call `requests`, and `take` each answer that arrives. Then call `total`. A member that
    does not answer is a drop-out from there on.

    Args:
        present: The numbers of the members that are asked in the first stage.
    """

    def __init__(self, terms: Terms, present: Collection[int]) -> None:
        self._terms, self._stage, self._asked = terms, "", sorted(present)
        self._answers: dict[str, dict[int, np.ndarray]] = {stage: {} for stage in STAGES}
        self._total = np.zeros(terms.masked_size, terms.dtype)

    @property
    def survivors(self) -> list[int]:
        """The members whose vectors are in the sum, even if they have dropped out since."""
        return sorted(self._answers["masked"])

    @property
    def _dropped(self) -> list[int]:
        """The members whose pairwise masks are in the sum, but not their vectors."""
        return sorted(self._answers["shares"].keys() - self._answers["masked"].keys())

    def requests(self, stage: str) -> dict[int, Arrays]:
        """Starts a stage, and returns each member's request.

        Raises `GroupLost` if too few members are left, so that nobody is then asked to unmask.
        """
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
        """Stores a member's answer. Raises a `Violation`, and changes nothing, if it has the wrong form."""
        stage, answers = self._stage, self._answers[self._stage]
        if number not in self._asked or number in answers or len(answer) != 1:
            raise Violation("it must be one array, sent once and when it is asked for")
        if stage == "keys":
            answers[number] = self._usable(read(answer, "keys", np.uint8, 2, crypto.KEY_BYTES))
        elif stage == "shares":
            answers[number] = read(answer, "sealed", np.uint8, len(self._asked) - 1, SEALED_BYTES)
        elif stage == "masked":
            self._total += read(answer, "masked", self._terms.dtype, self._terms.masked_size)
            answers[number] = np.zeros(0)  # only the sum is kept
        else:
            answers[number] = read(answer, "shares", np.uint8, len(self._answers["shares"]), crypto.SHARE_BYTES)

    def total(self) -> np.ndarray:
        """Removes the masks, and returns the sum of the survivors' vectors."""
        terms, survivors, holders = self._terms, self.survivors, self._left()[: self._terms.threshold]
        lagrange, shares = crypto.lagrange_factors(holders), [self._answers["unmask"][holder] for holder in holders]
        secrets = [
            crypto.combine_shares([held[i].tobytes() for held in shares], lagrange) for i in range(len(shares[0]))
        ]

        added: list[bytes] = []
        subtracted = [terms.key(seed, "self mask", number) for number, seed in zip(survivors, secrets, strict=False)]
        for gone, secret in zip(self._dropped, secrets[len(survivors) :], strict=True):
            pair = crypto.KeyPair(secret)
            for number in survivors:  # the mask that the drop-out would have brought cancels the survivor's
                key = terms.pair_key(pair, gone, number, self._answers["keys"][number][1].tobytes())
                (added if gone < number else subtracted).append(key)
        crypto.apply_masks(self._total, added, subtracted)
        if self._total[terms.size :].any():
            raise GroupLost("the masks of its group did not cancel, so a member has sent a wrong vector or share")
        return self._total[: terms.size]

    def _left(self) -> list[int]:
        left = sorted(self._answers[self._stage]) if self._stage else self._asked
        if len(left) < self._terms.threshold:
            raise too_few(len(left), self._terms.threshold)
        return left

    def _passed_on(self, senders: list[int]) -> dict[int, Arrays]:
        """Returns, for each sender, the shares that the others have sealed for it.

        A member's answer has one sealed share for each other member that sent keys, in the order of their numbers.
        """
        place = {number: i for i, number in enumerate(sorted(self._answers["keys"]))}
        requests: dict[int, Arrays] = {}
        for number in senders:
            others = [other for other in senders if other != number]
            sealed = [self._answers["shares"][other][place[number] - (other < number)] for other in others]
            requests[number] = {"senders": np.array(others, np.int32), "sealed": np.stack(sealed)}
        return requests

    def _usable(self, keys: np.ndarray) -> np.ndarray:
        """Returns a member's public keys. Refuses any that the others would refuse, so that only it drops out."""
        taken = {key.tobytes() for pair in self._answers["keys"].values() for key in pair}
        ours, probe = {key.tobytes() for key in keys}, crypto.KeyPair(bytes(crypto.KEY_BYTES))
        if len(ours - taken) < 2:
            raise Violation("'keys' must be two keys that no other member has")
        try:
            for key in ours:
                probe.agree(key)
        except ValueError:
            raise Violation("'keys' must be X25519 public keys") from None
        return keys
