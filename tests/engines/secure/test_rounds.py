"""Secure aggregation as the local engine simulates it."""

import importlib.util

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.engines.secure.sums import GroupSums
from keras_fed.errors import ArgumentError, ClientWarning, ModelError, RoundError
from keras_fed.privacy import AdaptiveClip, GaussianDP, RowSelection, SecureAggregation, accountant
from tests import reference
from tests.frameworks import BACKEND
from tests.models import QUIET, compiled, first_weight, id_clients, lookup, pair, pooled, scalar, sgd, towards

SIZES = (3, 8, 9, 0, 5, 4, 6, 7)
UNIFORM = kf.aggregation.RowMean(weighting="uniform")


def secure(model, group_size=100, min_survivors=None, min_readers=1, **options):
    settings = SecureAggregation(group_size, min_survivors, min_readers)
    return kf.FederatedModel.from_keras(model, secure=settings, **options)


def decaying():
    return pooled(table=keras.layers.Embedding(30, 4, embeddings_regularizer="l2", name="table"), metrics=["mae"])


def of_sequences():
    return pooled(length=None)


def equals_plain(make, clients, options=dict, group_size=4, **fit):
    runs = []
    for settings in None, SecureAggregation(group_size, min_readers=1):
        keras.utils.set_random_seed(0)
        fed = kf.FederatedModel.from_keras(make(), secure=settings, **options())
        history = fed.fit(clients, rounds=2, batch_size=4, validation_data=clients, verbose=0, **fit).history
        runs.append((reference.weights(fed.model), history))
    (expected, plain), (weights, history) = runs
    reference.assert_close(weights, expected, 1e-5)
    assert list(history) == list(plain)
    for name in plain.keys() - {"download_bytes", "upload_bytes"}:
        assert history[name] == pytest.approx(plain[name], rel=1e-6, abs=1e-6), name
    return fed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (decaying, lambda: {"aggregation": kf.aggregation.Clipped("sum", 0.05), "server_optimizer": "adam"}),
        (pooled, lambda: {"algorithm": kf.algorithms.Scaffold(), "local_weights": "head"}),
        (pooled, lambda: {"aggregation": kf.aggregation.HeatCorrected("uniform")}),
        (lambda: pooled(keras.layers.BatchNormalization()), lambda: {"local_weights": "table"}),
    ],
)
def test_a_secure_run_equals_the_plain_one(make, options):
    equals_plain(make, id_clients(SIZES), options)


def test_padding_is_in_the_union_but_is_no_reader():
    clients = [([row[: 1 + i % 3] + 1 for i, row in enumerate(x)], y) for x, y in id_clients((3, 8, 9, 5))]
    equals_plain(of_sequences, clients, lambda: {"aggregation": UNIFORM}, group_size=2)


@pytest.mark.parametrize("scale", [1e-15, pytest.param(1e12, marks=pytest.mark.slow)])
def test_no_scale_needs_tuning(scale):
    fed = secure(scalar())
    history = fed.fit([towards(scale), towards(2 * scale, 4 * scale, 6 * scale)], **QUIET).history
    assert first_weight(fed.model) == pytest.approx([3.25 * scale], rel=1e-6, abs=0)
    assert history["loss"] == pytest.approx([14.25 * scale**2], rel=1e-6, abs=0)


@pytest.mark.parametrize(
    "aggregation",
    [
        "mean",
        pytest.param("dense", marks=pytest.mark.slow),
        pytest.param(kf.aggregation.Clipped("sum", 1e-4), marks=pytest.mark.slow),
    ],
)
def test_lone_rows_do_not_show_their_readers_example_count_or_clipping_factor(aggregation, monkeypatch):
    seen, values, rng = [], GroupSums.values, np.random.default_rng(0)
    monkeypatch.setattr(GroupSums, "values", lambda *arguments: seen.append(values(*arguments)) or seen[-1])
    table = keras.layers.Embedding(138, 64, embeddings_initializer="ones")
    clients = [(ids[:, None], -np.ones(len(ids))) for ids in np.split(np.arange(138), [37])]
    fed = secure(pooled(table=table, length=1), aggregation=aggregation)
    fed.model.layers[-1].kernel.assign(rng.uniform(4e-3, 8e-3, (64, 1)).astype("float32"))
    fed.fit(clients, batch_size=128, verbose=0)
    for row in np.abs(seen[0]["0"][[0, -1]]):  # no number divides all of a row's entries
        multiples = np.arange(1, 5000)[:, None] * row / row.min()
        assert row.min() > 0 and np.abs(multiples - multiples.round()).max(axis=1).min() > 0.1


THREE = [pair([1, 2], [2, 4]), pair([2, 3], [8, 6]), pair([2, 3], [12, 10])]  # each moves a row by half its label


@pytest.mark.parametrize("eager", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_lone_rows_stay_still_by_default(eager):
    fed = secure(lookup(run_eagerly=eager), min_readers=None, aggregation="sum")
    fed.fit(THREE, **QUIET)
    assert first_weight(fed.model)[:4].tolist() == [0, 0, 12, 8]


class SendsChange(kf.algorithms.Algorithm):
    moves_unread_rows = False

    def payloads(self):
        return {"copy": kf.algorithms.Payload("up")}

    def end(self, change, carry, payloads, client):
        return change, {"copy": change}


def test_a_payload_does_not_carry_the_lone_rows(monkeypatch):
    seen, values = [], GroupSums.values
    monkeypatch.setattr(GroupSums, "values", lambda *arguments: seen.append(values(*arguments)) or seen[-1])
    secure(lookup(), min_readers=None, algorithm=SendsChange()).fit(THREE, **QUIET)
    (payload,) = (total for name, total in seen[0].items() if name.startswith("payload"))
    assert np.flatnonzero(payload).tolist() == [2, 3]


@pytest.mark.slow
def test_reconstruction_equals_the_plain_one():
    plain, hidden = (
        kf.FederatedModel.from_keras(lookup(), secure=settings, local_weights="table")
        for settings in (None, SecureAggregation())
    )
    assert hidden.reconstruct(THREE, verbose=0)["loss"] == plain.reconstruct(THREE, verbose=0)["loss"]
    assert hidden.evaluate(THREE, verbose=0)["loss"] == pytest.approx(364 / 24)


def test_the_union_is_counted_once_and_again_when_data_changes(capsys):
    fed = secure(lookup(1000), aggregation=UNIFORM)
    uploads = fed.fit(THREE, rounds=3, **QUIET).history["upload_bytes"]
    assert uploads[0] - uploads[1] == 3 * (2 * 1000 - 4) and uploads[1] == uploads[2]
    fed.summary()
    text = " ".join(capsys.readouterr().out.split())
    assert "union had 3 rows of" in text and "33% of them had one reader" in text and "only simulates" in text
    assert "Sparse but not secure, it would be 216 B. All dense, it would be 72.0 kB" in text
    fed.model.set_weights([np.zeros((1000, 1))])
    fed.fit([THREE[0], pair([2, 3], [4, 6]), pair([1, 2], [6, 12])], **QUIET)  # no new row, but other counts
    assert first_weight(fed.model)[:4].tolist() == pytest.approx([0, 2, 10 / 3, 3])


def test_a_third_may_fail_and_below_that_the_group_is_named():
    fed, bad = secure(scalar()), towards(3e38)
    with pytest.warns(ClientWarning, match="client 2 "):
        history = fed.fit([towards(1), towards(3, 5), bad], **QUIET).history
    assert first_weight(fed.model).tolist() == [3] and history["num_examples"] == [3] and history["num_failed"] == [1]
    with pytest.raises(RoundError, match=r"client 0 .*only 1 of its group were left, and a secure sum needs 2"):
        fed.fit([towards(1), bad, bad], **QUIET)
    assert first_weight(fed.model).tolist() == [3]


def test_a_transform_that_moves_unread_rows_fails_its_client():
    def stray(update, context):
        return {0: update[0] + kf.updates.Rows([7], np.ones((1, 1), "float32"))} if context.client == 0 else update

    with pytest.warns(ClientWarning, match="client 0 .*moved rows that the client did not read"):
        secure(lookup(), update_transforms=[stray]).fit(THREE, **QUIET)


def test_groups_are_saved_with_the_run(tmp_path):
    clients, fed = id_clients((3, 4, 5, 6, 7, 8, 9)), secure(pooled(), 3)
    fed.fit(clients[:6], clients_per_round=2, **QUIET)
    fed.fit(clients, clients_per_round=2, **QUIET)
    fed.save(tmp_path / "run.kfed")
    loaded = kf.FederatedModel.load(tmp_path / "run.kfed")
    assert loaded._server.groups.standing == fed._server.groups.standing
    for run in fed, loaded:
        run.fit(clients, rounds=3, clients_per_round=2, **QUIET)
    reference.assert_close(reference.weights(loaded.model), reference.weights(fed.model), 0)


def test_privacy_gives_the_same_sums_and_gains_nothing_from_sampling():
    def options():
        privacy = GaussianDP(AdaptiveClip(initial=0.05), 0.0, 1e-5, select_rows=RowSelection(0.0))
        return {"privacy": privacy}

    equals_plain(decaying, id_clients(SIZES), options)
    fed = secure(scalar(), 2, privacy=GaussianDP(1.0, 2.0, 1e-5))
    history = fed.fit([towards(1)] * 8, rounds=3, clients_per_round=2, **QUIET).history
    assert history["num_clients"] == [2] * 3 and history["epsilon"][-1] == accountant.epsilon({(1.0, 2.0): 3}, 1e-5)


def test_under_privacy_one_clients_data_cannot_drop_its_group():
    fed = secure(scalar(), privacy=GaussianDP(1.0, 0.0, 1e-5))
    with pytest.warns(ClientWarning, match="client 2 "):
        fed.fit([towards(6), towards(), towards(3e38)], **QUIET)
    assert first_weight(fed.model) == pytest.approx([1 / 3])


def test_moments_are_adapted_and_a_vocabulary_is_refused():
    x = np.random.default_rng(0).normal([1e9, 0, 5], [1e3, 1e-9, 2], (40, 3)).astype("float32")
    layer = keras.layers.Normalization()
    secure(compiled(keras.Sequential([keras.Input((3,)), layer, keras.layers.Dense(1)])), 2).adapt(
        [(part, part[:, 0]) for part in np.split(x, 4)]
    )
    np.testing.assert_allclose(np.ravel(layer.mean), x.mean(axis=0, dtype=float), 1e-6)
    np.testing.assert_allclose(np.ravel(layer.variance), x.var(axis=0, dtype=float), 1e-6)
    kind = keras.layers.IntegerLookup if BACKEND == "tensorflow" else keras.layers.Discretization
    adaptable = kind(name="ids", **({} if BACKEND == "tensorflow" else {"num_bins": 3}))
    layers = [keras.Input((1,), dtype="int64"), adaptable, keras.layers.Embedding(9, 1)]
    with pytest.raises(ArgumentError, match=r"With `secure`, .*'ids'.* cannot be adapted"):
        secure(compiled(keras.Sequential(layers))).adapt([(np.ones((2, 1), "int64"), np.ones(2))] * 2)


class ReadsClients(kf.callbacks.Callback):
    def transform_metrics(self, metrics, context):
        metrics["worst"] = context.clients["loss"].max()


class ReadsThemElsewhere(kf.callbacks.Callback):
    def transform_metrics(self, metrics, context):
        ReadsClients.transform_metrics(self, metrics, context)


@pytest.mark.parametrize(
    ("settings", "options", "fit", "why"),
    [
        ((), {"aggregation": "median"}, {}, "the rule 'median' cannot be used"),
        ((), {"aggregation": kf.aggregation.Krum(1)}, {}, "(?i)the rule 'krum' cannot be used"),
        ((), {"aggregation": {"table": "row_mean"}}, {}, r'RowMean\(weighting="uniform"\)'),
        ((), {"update_transforms": [kf.updates.TopK(0.1)]}, {}, "TopK would save no bytes"),
        ((3, None, 2), {"privacy": GaussianDP(1.0, 1.0, 1e-5)}, {}, "`min_readers` above 1 would void"),
        ((), {}, {"client_sampler": lambda index, ids: ids}, "rounds take whole groups"),
        ((2,), {}, {}, "a group of 1, whose sum would hide nothing"),
        ((9, 4), {}, {}, "`min_survivors` must be from 2 to 3"),
        ((9, None, 4), {}, {}, "no row could have 4 readers"),
        ((), {}, {"validation_data": THREE[:1]}, "there is only one"),
        ((), {}, {"callbacks": [ReadsClients()]}, "`context.clients`, which ReadsClients reads"),
        ((1,), {}, {}, "`group_size` must be at least 2"),
    ],
)
def test_what_needs_single_clients_is_refused_before_any_round(settings, options, fit, why, monkeypatch):
    monkeypatch.delattr(kf.server.server.Server, "run")
    with pytest.raises(ArgumentError, match=why):
        secure(lookup(), *settings, **options).fit(THREE, **fit, **QUIET)


def test_nothing_of_single_clients_can_be_read_but_sums_and_the_servers_own_data_can(tmp_path):
    fed = secure(lookup())
    with pytest.raises(ArgumentError, match="`evaluate_clients`"):
        fed.evaluate_clients(THREE)
    with pytest.raises(ArgumentError, match=r"`context\.clients`"):
        fed.fit(THREE, callbacks=[ReadsThemElsewhere()], **QUIET)
    assert fed.round == 0 and not first_weight(fed.model).any()
    callbacks = [kf.callbacks.MetricsTransform(lambda metrics: metrics)]
    if any(map(importlib.util.find_spec, ("tensorflow", "tensorboardX"))):  # with one of which Keras writes
        callbacks.append(keras.callbacks.TensorBoard(tmp_path))
    history = fed.fit(THREE, validation_data=pair([0], [3]), callbacks=callbacks, **QUIET).history
    assert history["val_loss"] == [9]
    with pytest.raises(ModelError, match="`min_readers` is for embedding tables"):
        secure(scalar(sgd()), 3, None, 2).fit([towards(1)] * 3, **QUIET)
