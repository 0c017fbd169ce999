"""One secure sum, with no model and no transport."""

import fractions
import hashlib
import hmac

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_fed.core.rows import Rows
from keras_fed.core.task import Sampling
from keras_fed.engines.secure import crypto, protocol, vectors
from keras_fed.engines.secure.groups import GroupCohorts, Groups
from keras_fed.engines.secure.protocol import (
    STAGES,
    GroupLost,
    SumCollector,
    SumMember,
    Terms,
    Violation,
)
from keras_fed.engines.secure.vectors import (
    VectorLayout,
    VectorPart,
)
from keras_fed.privacy import SecureAggregation, row_selection

H = bytes.fromhex


def test_x25519_agrees_with_rfc_7748():
    alice = crypto.KeyPair(H("77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a"))
    bob = crypto.KeyPair(H("5dab087e624a8a4b79e17f8b83800ee66f3bb1292618b6fd1c2f8b27ff88e0eb"))
    assert alice.public == H("8520f0098930a754748b7ddcb43ef75a0dbf3a0d26381af4eba4a98eaa9b4e6a")
    shared = H("4a5d9d5ba4ce2de1728e3bf480350f25e07e21c947d19e3376f09b3c1e161742")
    assert alice.agree(bob.public) == bob.agree(alice.public) == shared


def test_hkdf_agrees_with_rfc_5869():
    derived = crypto.derive(b"\x0b" * 22, H("f0f1f2f3f4f5f6f7f8f9"), salt=H("000102030405060708090a0b0c"))
    assert derived == H("3cb25f25faacd57a90434f64d0362f2a2d2d0a90cf1a5a4c5db02d56ecc4c5bf")
    assert crypto.derive(b"k", b"i") == hmac.digest(hmac.digest(bytes(32), b"k", "sha256"), b"i\1", "sha256")


def test_aes_ctr_agrees_with_rfc_3686():
    key = H("776beff2851db06f4c8a0542c8696f6c6a81af1eec96b4d37fc1d689e6c1c104")
    stream = crypto.key_stream(key, H("00000060db5672c97aa8f0b200000001"))
    assert stream.update(b"Single block msg") == H("145ad01dbf824ec7560863dc71e3e0c0")


def test_aes_gcm_agrees_with_its_test_case_14_and_notices_a_change():
    sealed = crypto.seal(bytes(32), bytes(16))
    assert sealed == H("cea7403d4d606b6e074ec5d3baf39d18" + "d0d1c8a799996bf0265b98b5d48ab919")
    assert crypto.unseal(bytes(32), sealed) == bytes(16)
    with pytest.raises(ValueError, match="not authentic"):
        crypto.unseal(bytes(32), b"\0" + sealed[1:])


def test_a_mask_is_one_key_stream_however_long():
    key, vector = hashlib.sha256(b"key").digest(), np.zeros(50_001, np.uint64)
    crypto.apply_masks(vector, [key], [])
    assert vector.astype("<u8").tobytes() == crypto.key_stream(key).update(bytes(vector.nbytes))


def test_shamir_needs_its_threshold_and_no_more():
    assert all(pow(base, crypto.PRIME - 1, crypto.PRIME) == 1 for base in (2, 3, 5, 7, 11))
    by_hand = [(1234 + 166 * x + 94 * x * x).to_bytes(33, "big") for x in (2, 4, 5)]
    assert int.from_bytes(crypto.combine_shares(by_hand, crypto.lagrange_factors([1, 3, 4])), "big") == 1234
    shares = crypto.split_secret(secret := b"\xff" * 32, range(6), 4)
    for holders, enough in ([0, 1, 2, 3], True), ([1, 2, 4, 5], True), ([0, 1, 2], False):
        assert (
            crypto.combine_shares([shares[i] for i in holders], crypto.lagrange_factors(holders)) == secret
        ) == enough


def terms_of(count, threshold, size=5, word_bytes=8):
    return Terms("round 0", tuple(map(str, range(count))), threshold, size, word_bytes)


def played(agreed, vectors, leaves_at=None, until=None, log=None):
    """`leaves_at` has, by member, the number of the first stage that it does not answer."""
    members = [SumMember(agreed, number, vector) for number, vector in enumerate(vectors)]
    collector = SumCollector(agreed, range(len(members)))
    for at, stage in enumerate(STAGES):
        requests = collector.requests(stage)
        if stage == until:
            return members, collector, requests
        for number, request in requests.items():
            if leaves_at is None or at < leaves_at[number]:
                collector.take(number, answer := members[number].answer(stage, request))
                ([] if log is None else log).append((stage, number, request, answer))
    return collector.total()


@settings(max_examples=120)
@given(st.lists(st.sampled_from([0, 1, 2, 3, *[4] * 8]), min_size=2, max_size=9), st.sampled_from([1, 2, 8]))
def test_the_sum_is_that_of_those_who_count_under_any_drop_outs(leaves_at, word_bytes):
    count, log = len(leaves_at), []
    agreed = terms_of(count, SecureAggregation()._threshold(count), word_bytes=word_bytes)
    vectors = np.random.default_rng(count).integers(0, 256**word_bytes, (count, 5), agreed.dtype)
    if sum(at < 4 for at in leaves_at) <= count // 3:
        expected = vectors[np.array(leaves_at) > 2].sum(axis=0, dtype=agreed.dtype)
        assert played(agreed, vectors, leaves_at).tolist() == expected.tolist()
        return
    with pytest.raises(GroupLost, match="secure sum needs"):
        played(agreed, vectors, leaves_at, log=log)
    assert sum(stage == "unmask" for stage, *_ in log) < agreed.threshold


def test_the_byte_counts_are_those_of_the_messages():
    played(terms_of(7, 5, 11, 2), np.ones((7, 11), np.uint16), log=(log := []))
    sizes = [[sum(a.nbytes for a in message.values()) for message in pair] for _, n, *pair in log if n == 3]
    assert tuple(np.sum(sizes, axis=0)) == protocol.traffic(7, 11, 2)


def test_masks_are_fresh_and_uniform_and_keys_are_bound_to_their_use():
    masked = []
    for _ in range(2):
        played(terms_of(3, 2, 4096), np.zeros((3, 4096), np.uint64), log=(log := []))
        masked += [answer["masked"] for stage, *_, answer in log if stage == "masked"]
    assert len(np.unique(masked)) == np.size(masked)
    assert np.unpackbits(np.array(masked).view(np.uint8)).mean() == pytest.approx(0.5, abs=0.005)
    one, other_round, other_group = terms_of(3, 2), Terms("round 1", tuple("012"), 2, 5, 8), terms_of(4, 3)
    uses = [(one, "a", 0, 1), (one, "a", 1, 0), (one, "a", 0, 2), (one, "b", 0, 1), (other_round, "a", 0, 1)]
    assert len({agreed.key(b"s", *use) for agreed, *use in [*uses, (other_group, "a", 0, 1)]}) == 6


def numbers(**lists):
    return {name: np.array(values, np.int32) for name, values in lists.items()}


@pytest.mark.parametrize(
    ("lists", "why"),
    [
        (numbers(survivors=[0, 1, 2, 3], dropped=[3, 4]), "both kinds of share"),
        (numbers(survivors=[0, 1], dropped=[2, 3, 4]), "below the floor of 3"),
        (numbers(survivors=[1, 2, 3], dropped=[0, 4]), "leaves this member out"),
        (numbers(survivors=[0, 1, 2, 7], dropped=[3, 4]), "not in the stage before"),
        (numbers(survivors=[0, 1, 1], dropped=[2, 3, 4]), "rising numbers"),
        (numbers(survivors=[0, 1, 2], dropped=[3]), "not the members whose shares came"),
    ],
)
def test_a_member_refuses_to_unmask_and_then_stays_silent(lists, why):
    members, _, requests = played(terms_of(5, 3), np.ones((5, 5), np.uint64), until="unmask")
    with pytest.raises(Violation, match=why):
        members[0].answer("unmask", lists)
    with pytest.raises(Violation, match="twice or out of turn"):
        members[0].answer("unmask", requests[0])


@pytest.mark.parametrize("stage", STAGES)
def test_a_member_answers_once(stage):
    members, _, requests = played(terms_of(3, 2), np.ones((3, 5), np.uint64), until=stage)
    members[0].answer(stage, requests[0])
    with pytest.raises(Violation, match="twice"):
        members[0].answer(stage, requests[0])


def test_a_member_refuses_a_low_threshold_repeated_keys_and_altered_shares():
    vectors = np.ones((4, 5), np.uint64)
    for agreed, floor, why in (terms_of(4, 2), 2, "above half"), (terms_of(4, 3), 4, "floor here is 4"):
        with pytest.raises(Violation, match=why):
            SumMember(agreed, 0, vectors[0], floor)
    with pytest.raises(Violation, match="floor here is 2"):
        SumMember(terms_of(1, 1), 0, vectors[0])
    members, _, requests = played(terms_of(4, 3), vectors, until="shares")
    with pytest.raises(Violation, match="two public keys are the same"):
        members[0].answer("shares", {**requests[0], "keys": requests[0]["keys"][[0, 1, 1, 3]]})
    members, _, requests = played(terms_of(4, 3), vectors, until="masked")
    with pytest.raises(Violation, match="not authentic"):
        members[0].answer("masked", {**requests[0], "sealed": requests[0]["sealed"][::-1]})


def test_a_wrong_share_loses_the_group_and_a_useless_key_only_its_member():
    members, collector, requests = played(terms_of(3, 2), np.ones((3, 5), np.uint64), until="unmask")
    for number, request in requests.items():
        collector.take(number, {"shares": members[number].answer("unmask", request)["shares"] ^ np.uint8(number == 0)})
    with pytest.raises(GroupLost, match="did not cancel"):
        collector.total()
    _, collector, _ = played(terms_of(3, 2), np.ones((3, 5), np.uint64), until="keys")
    with pytest.raises(Violation, match="X25519"):
        collector.take(0, {"keys": np.uint8([[0] * 32, [9] * 32])})


def summed(parts, each):
    layout = VectorLayout(parts, len(each))
    levels = vectors.highest(np.sum([vectors.votes(layout.levels(values)) for values in each], axis=0))
    total = np.zeros(layout.size, np.uint64)
    for values in each:
        layout.add(total, values, levels)
    return layout.read(total, levels)


@settings(max_examples=100)
@given(st.lists(st.floats(-1, 1), min_size=2, max_size=128), st.integers(-200, 250))
def test_fixed_point_needs_no_tuning(values, exponent):
    values = np.ldexp([*values[1:], 0.5], exponent)
    total = summed([VectorPart("x", ())], [{"x": value} for value in values])["x"]
    assert abs(total - float(sum(map(fractions.Fraction, values)))) <= len(values) * 2**-50 * np.abs(values).max()


def test_the_largest_values_do_not_overflow_and_what_cannot_be_summed_is_nan():
    most = np.nextafter(16.0, 0)
    assert summed([VectorPart("x", (2,))], [{"x": np.array([most, -most])}] * 128)["x"].tolist() == [
        128 * most,
        -128 * most,
    ]
    each = [{"x": np.array([1e60, 3e-60, np.nan, 1e200, 7])}, {"x": np.array([1e60, 1e-60, 1, 1, 2**40])}, {}]
    total = summed([VectorPart("x", (5,), scale_each=True)], each)["x"]
    np.testing.assert_allclose(total, [2e60, 4e-60, np.nan, np.nan, 2**40 + 7], 1e-14)


def test_rows_are_laid_out_over_the_union():
    each = [{"t": Rows([2, 9], [[1.0], [2.0]])}, {"t": Rows([5, 9], [[4.0], [8.0]])}]
    assert summed([VectorPart("t", (10, 1), np.array([2, 5, 7, 9]))], each)["t"].tolist() == [[1], [4], [0], [10]]


def test_a_coarse_score_keeps_the_norm_within_one():
    assert [row_selection.coarse_score(n) for n in (1, 2, 4, 5, 16, 17)] == [1, 0.5, 0.5, 0.25, 0.25, 0.125]


def test_groups_are_even_and_stay_as_they_are():
    groups = Groups(SecureAggregation(10), seed=0)
    first = [group.members for group in groups.for_training(range(26))]
    assert sorted(map(len, first)) == [8, 9, 9] and sorted(sum(first, ())) == list(range(26))
    assert [g.members for g in Groups(SecureAggregation(10), 0).of(range(25, -1, -1))] == first
    assert [g.members for g in groups.for_training(range(1, 26))] == [tuple(c for c in g if c) for g in first]
    assert [g.members for g in groups.for_training(range(32))] == [*first, tuple(range(26, 32))]
    assert [g.members for g in groups.for_training(range(33))] == [*first, tuple(range(26, 33))]


def test_clients_per_round_is_met_in_whole_groups():
    groups, ids = Groups(SecureAggregation(10), seed=0), range(26)
    for wanted, count in (1, 1), (8, 1), (9, 2), (0.5, 2), (None, 3):
        sampler = GroupCohorts(groups, False).start_fit(Sampling(ids, wanted)).client_sampler
        cohorts = {frozenset(sampler(index, ids)) for index in range(30)}
        assert len(cohorts) == (1 if count == 3 else 3)
        for cohort in cohorts:
            shares = [len(cohort & set(group.members)) / len(group.members) for group in groups.of(ids)]
            assert sorted(shares) == [0] * (3 - count) + [1] * count
