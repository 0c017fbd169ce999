"""No secure sum shows one member: not by a row that it alone reads, and not as the difference of two sums."""

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.engines.secure import record
from keras_fed.engines.secure.groups import Groups
from keras_fed.engines.secure.sums import GroupSums
from keras_fed.errors import ArgumentError, ClientWarning, RoundError
from keras_fed.privacy import GaussianDP, SecureAggregation
from tests.models import QUIET, compiled, first_weight, lookup, pair, scalar, sgd, towards

FOUR = {name: towards(label) for name, label in zip("abcd", (1, 2, 3, 10), strict=True)}
CRASH = kf.callbacks.MetricsTransform(lambda _: 1 / 0)


def secure(model, settings=None, **options):
    return kf.FederatedModel.from_keras(model, secure=settings or SecureAggregation(), jit_compile=False, **options)


def without(clients, *names):
    return {name: data for name, data in clients.items() if name not in names}


@pytest.mark.parametrize(
    "earlier, new, shows",
    [
        ("abcd", "abcd", False),
        ("abcd", "abc", True),
        ("abcd", "ab", False),
        ("abcd", "abce", True),
        ("abcd", "efg", False),
        ("abcdef abc", "de", True),
        ("abcdef abc", "def", False),
    ],
)
def test_which_sums_single_a_member_out(earlier, new, shows):
    assert record.singles_out(set(map(frozenset, earlier.split())), frozenset(new)) == shows


def test_a_row_is_held_back_if_it_may_have_one_reader_left():
    """Each moves a row by half its label. Row 1 has three readers, row 2 has two, and row 3 one."""
    clients = {"a": pair([1, 2], [2, 4]), "b": pair([1, 2], [2, 8]), "c": pair([1, 3], [2, 6]), "d": pair([4], [1])}
    fed = secure(lookup(), aggregation="sum")
    fed.fit(clients, **QUIET)
    assert first_weight(fed.model)[:5].tolist() == [0, 3, 6, 0, 0]
    fed.fit(without(clients, "b"), **QUIET)
    assert first_weight(fed.model)[:5].tolist() == [0, 2, 6, 0, 0]


def test_lone_rows_are_held_back_of_a_table_that_travels_whole():
    ids = keras.Input((), dtype="int32")
    table = keras.layers.Embedding(
        4, 1, embeddings_initializer="ones", embeddings_regularizer=keras.regularizers.L1(0.5)
    )
    fed = secure(compiled(keras.Model(ids, table(ids)), sgd(0.5)))
    fed.fit([pair([1, 2], [3, 9]), pair([1, 1], [2, 2])], **QUIET)
    assert first_weight(fed.model)[:3].tolist() == [0.75, 1.75, 1]


def test_one_late_member_trains_the_counted_rows_and_two_are_counted():
    clients = {i: pair([0, i], [2, 2]) for i in (1, 2, 3)}
    fed = secure(lookup(), SecureAggregation(min_readers=1), aggregation="sum")
    fed.fit(clients, **QUIET)
    clients[4] = pair([0, 8], [6, 2])
    assert fed.fit(clients, **QUIET).history["num_clients"] == [4]
    assert first_weight(fed.model)[[0, 8]].tolist() == [3, 0]
    fed.fit(clients | {5: pair([9], [4])}, **QUIET)
    assert first_weight(fed.model)[8:].tolist() == [1, 4]


def test_a_round_that_is_resumed_without_one_member_keeps_its_first_sum(tmp_path):
    with pytest.raises(ZeroDivisionError):
        secure(scalar()).fit(FOUR, callbacks=[CRASH, kf.callbacks.Checkpoint(tmp_path)], **QUIET)
    fed = secure(scalar())
    with pytest.warns(ClientWarning, match="keeps its first sum"):
        history = fed.fit(without(FOUR, "d"), rounds=2, callbacks=[kf.callbacks.Checkpoint(tmp_path)], **QUIET).history
    assert history["num_clients"] == [4, 3] and history["loss"] == pytest.approx([114 / 4, 14 / 3])
    fed.evaluate(FOUR, verbose=0)
    fed.evaluate([towards(label) for label in (4, 5, 6)], verbose=0)
    with pytest.raises(RoundError, match="would show a single member"):
        fed.evaluate(list(FOUR.values())[1:], verbose=0)
    fed.fit(FOUR, **QUIET)
    with pytest.raises(ArgumentError, match=r"at least 3 clients, but only 2 are left.*min_survivors=2"):
        fed.fit(without(FOUR, "c", "d"), **QUIET)


def test_without_the_first_sum_a_second_member_is_left_out():
    clients, fed = [towards(i) for i in range(6)], secure(scalar(), privacy=GaussianDP(9.0, 0.0, 1e-5))
    with pytest.raises(ZeroDivisionError):
        fed.fit(clients, callbacks=[CRASH], **QUIET)
    with pytest.warns(ClientWarning, match="it is left out, since"):
        assert fed.fit(clients[:5], **QUIET).history["num_clients"] == [4]


def test_what_is_left_of_a_group_joins_another_and_keeps_its_threshold():
    groups = Groups(SecureAggregation(10), seed=0)
    one, other = groups.for_training(range(20))
    (merged,) = groups.for_training([*one.members[:3], *other.members])
    assert (len(merged.members), merged.threshold) == (13, 9)
    groups = Groups(SecureAggregation(10), seed=0)
    groups.for_training(range(20))
    assert [(len(g.members), g.threshold) for g in groups.for_training([*one.members[:6], *other.members])] == [
        (8, 7)
    ] * 2


def test_under_privacy_members_add_the_noise_of_their_rows_and_the_server_the_rest(monkeypatch):
    seen, values = [], GroupSums.values
    monkeypatch.setattr(GroupSums, "values", lambda *arguments: seen.append(values(*arguments)) or seen[-1])
    fed = secure(lookup(6000), SecureAggregation(2), privacy=GaussianDP(1.0, 4.0, 1e-5))
    fed.fit([pair(range(1000 * i, 1000 * i + 1000), [0] * 1000) for i in range(4)], batch_size="all", **QUIET)
    assert [totals["0"].std() for totals in seen] == pytest.approx([4 / 2**0.5] * 2, rel=0.1)
    assert first_weight(fed.model).reshape(3, -1).std(axis=1) == pytest.approx([4 / 4] * 3, rel=0.1)


@pytest.mark.slow
def test_a_first_sum_does_not_stand_in_for_a_round_with_another_rate():
    model, clients = scalar(), {name: towards(2) for name in "abcdef"}
    secure(model).fit(clients, **QUIET)
    model.set_weights([0 * weight for weight in model.get_weights()])
    with pytest.warns(ClientWarning, match="left out"):
        secure(model, client_optimizer=sgd(0.125)).fit(without(clients, "f"), **QUIET)
    assert first_weight(model).item() == pytest.approx(0.5)


def test_the_checksum_of_a_large_table_is_that_of_all_rows_but_reads_few(monkeypatch):
    fed = secure(lookup(2**20), server_optimizer=sgd(1.0, momentum=0.5))
    kept = fed._server.records.sums.checksum
    fed.fit([pair([1], [2])] * 2, rounds=2, **QUIET)
    sizes, total = [], record._sum
    monkeypatch.setattr(record, "_sum", lambda words: sizes.append(words.size) or total(words))
    fed.fit([pair([70_001], [2])] * 2, rounds=2, **QUIET)
    assert max(sizes) == 2 and kept.of(fed.model) == record.Checksum(np.array).of(fed.model)
    fed.model.set_weights([first_weight(fed.model)[:, None] + 1])
    assert kept.of(fed.model) == record.Checksum(np.array).of(fed.model)
