"""Reading, setting and predicting with one client's local weights."""

import cProfile
import dataclasses
import pstats

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed import backends
from keras_fed.client.state import ClientState
from keras_fed.errors import ArgumentError
from keras_fed.server import personal
from tests.frameworks import only_on
from tests.models import QUIET, first_weight, id_clients, lookup, pair, pooled, scalar, sgd, towards

CLIENTS = {"ann": pair([1, 2], [4, 6]), "bob": pair([1], [-2])}


def trained():
    fed = kf.FederatedModel.from_keras(lookup(), local_weights=["table"])
    fed.fit(CLIENTS, batch_size=1, **QUIET)
    return fed


def test_a_prediction_uses_the_clients_own_rows_and_leaves_the_model_as_it_was():
    fed = trained()
    assert fed.predict(np.array([1, 2, 3]), client="ann").ravel().tolist() == [4, 6, 0]
    assert fed.predict(np.array([1, 2, 3]), client="bob").ravel().tolist() == [-2, 0, 0]
    with pytest.raises(Exception, match="99"):
        fed.predict(np.array([99]), client="ann")
    assert not first_weight(fed.model).any()


def test_untrained_local_weights_are_refused_or_counted():
    fed, stranger = trained(), {"cy": pair([1], [3])}
    with pytest.raises(ArgumentError, match=r"initial values.*client=id"):
        fed.predict(np.array([1]))
    for call in fed.evaluate, fed.evaluate_clients, lambda held_out: fed.fit(CLIENTS, validation_data=held_out):
        with pytest.raises(ArgumentError, match=r"No client of .* 'cy', has local weights.*reconstruct"):
            call(stranger)
    assert fed.evaluate_clients(CLIENTS | stranger)["untrained"].tolist() == [False, False, True]
    history = fed.fit(CLIENTS | stranger, client_sampler=lambda *_: ["bob"], validation_data=stranger, **QUIET).history
    assert history["val_num_untrained"] == [1] and history["val_loss"] == [9]


def test_an_id_of_another_type_is_not_taken_for_a_new_client():
    fed, data = kf.FederatedModel.from_keras(lookup(), local_weights="table"), pair([1], [2])
    fed.fit({np.int64(7): data, 8: data}, **QUIET)
    assert fed.evaluate({7: data, np.int32(8): data}, verbose=0)["loss"] == 0
    for call in fed.fit, fed.evaluate, fed.reconstruct:
        with pytest.raises(ArgumentError, match="has the client '7', but the run knows it as 7"):
            call({"7": data, 8: data})


def test_local_weights_on_workers_are_not_replaced_by_initial_ones():
    fed = trained()
    states = fed._server.state.clients.updated({"ann": ClientState(version="on its worker")})
    fed._server.state = dataclasses.replace(fed._server.state, clients=states)
    for call in fed.fit, fed.evaluate, lambda _: fed.get_local_weights("ann"):
        with pytest.raises(ArgumentError, match=r"'ann' are on its worker.*reconstruct"):
            call(CLIENTS)
    fed.reconstruct({"ann": CLIENTS["ann"]}, batch_size=1, verbose=0)
    assert fed.evaluate(CLIENTS, verbose=0)["loss"] == 0


def test_the_clients_of_a_list_are_recognised_by_their_data(tmp_path):
    def script(*labels):
        fed = kf.FederatedModel.from_keras(lookup(), local_weights="table", jit_compile=False)
        fed.fit([pair([1], [label]) for label in labels], callbacks=[kf.callbacks.Checkpoint(tmp_path)], **QUIET)
        return fed

    a, b, c = (pair([1], [label]) for label in (2, 4, 6))
    fed = script(2, 4)
    for run in fed, kf.FederatedModel.load(tmp_path):
        assert run.evaluate_clients(kf.Clients([b, a]).filter(lambda *_: True))["loss"].to_dict() == {1: 0, 0: 0}
        with pytest.raises(ArgumentError, match=r"new data at position 1.*client 1 trained.*dict\(enumerate"):
            run.evaluate([a, c])
    assert script(4, 2).get_local_weights(0)[0][1] == 4
    assert fed.fit([c, b, a], validation_data=[a, c, b], **QUIET).history["val_loss"] == [0]
    assert [fed.get_local_weights(i)[0][1] for i in range(3)] == [2, 4, 6]


@pytest.mark.slow
def test_a_list_of_validation_data_goes_with_the_list_that_trains():
    fed = kf.FederatedModel.from_keras(lookup(), local_weights="table", jit_compile=False)
    a, b, held_a, held_b = (pair([1], [label]) for label in (2, 6, 3, 9))
    assert fed.fit([a, b], validation_data=[held_a, held_b], **QUIET).history["val_loss"] == [(1 + 9) / 2]
    assert fed.fit([b, a], validation_data=[held_b, held_a], **QUIET).history["val_loss"] == [(9 + 1) / 2]
    assert fed.evaluate_clients([held_a, held_b])["loss"].to_dict() == {0: 1, 1: 9}


@pytest.mark.slow
def test_a_list_in_another_order_gets_its_own_state_under_scaffold():
    def weight(order):
        fed, clients = kf.FederatedModel.from_keras(scalar(sgd()), algorithm=kf.algorithms.Scaffold()), [a, b]
        fed.fit(clients, local_epochs=2, **QUIET)
        fed.fit(clients[::order], local_epochs=2, **QUIET)
        return first_weight(fed.model)

    a, b = towards(1), (np.full((1, 1), 2.0), np.full((1, 1), -3.0))
    assert weight(1) == weight(-1)


def test_weights_that_a_sampler_sets_are_kept():
    def sampler(round_index, ids):
        for client in "ann", "bob":
            fed.set_local_weights(client, [np.full((10, 1), 9)])
        return ["bob"]

    fed = trained()
    fed.fit(CLIENTS, client_sampler=sampler, **QUIET)
    assert [fed.get_local_weights(client)[0][1:3].ravel().tolist() for client in CLIENTS] == [[9, 9], [-2, 9]]


@pytest.mark.slow
@pytest.mark.skipif(keras.__version__.startswith("2"), reason="Keras 2 walks a vocabulary to list its layers")
@only_on("tensorflow")  # Keras has this layer only there
def test_the_cost_of_a_prediction_does_not_follow_the_vocabulary():
    def calls(size):
        ids = keras.layers.StringLookup(vocabulary=list(map(str, range(size))))(word := keras.Input((), dtype="string"))
        model = keras.Model(word, keras.layers.Embedding(size + 1, 1, name="table")(ids))
        fed, x = kf.FederatedModel.from_keras(model, loss="mse", local_weights="table"), np.array(["1"], object)
        fed.fit({"a": (x, np.ones(1))}, **QUIET)
        fed.predict(x, client="a")
        (profile := cProfile.Profile()).runcall(fed.predict, x, client="a")
        return pstats.Stats(profile).total_calls

    assert calls(20_000) < calls(10) + 10_000


@pytest.mark.parametrize("decay", [pytest.param(None, marks=pytest.mark.slow), 0.5])
def test_a_prediction_writes_only_a_few_rows_and_equals_a_model_with_those_weights(decay, monkeypatch):
    """Weight decay moves all rows of the local table, also row 25, which the client has never read."""
    model, x = pooled(rows=1000, optimizer=sgd(weight_decay=decay)), np.array([[0, 1, 25], [2, 2, 25]])
    fed = kf.FederatedModel.from_keras(model, local_weights=["table", "head"])
    fed.fit(dict(enumerate(id_clients())), **QUIET)
    variables = backends.active().variables
    written, write_rows = [], variables.write_rows
    monkeypatch.setattr(personal, "_SMALL_BYTES", 0)
    monkeypatch.setattr(variables, "write_rows", lambda *a: written.append(len(a[1])) or write_rows(*a))
    ours, plain = fed.predict(x, client=0), pooled(rows=1000)
    plain.set_weights(fed.get_local_weights(0))
    np.testing.assert_allclose(ours, plain.predict(x, verbose=0), atol=1e-7)
    assert len(written) == 2 and max(written) <= 7


def test_weights_that_were_set_are_used_trained_and_saved(tmp_path):
    fed = trained()
    (table,) = fed.get_local_weights("ann")
    assert table.ravel().tolist() == [0, 4, 6, *[0] * 7]
    table[3] = 8
    fed.set_local_weights("cy", [table])
    table[3] = 9
    assert fed.evaluate({"cy": pair([3], [5])}, verbose=0)["loss"] == 9
    fed.fit({"cy": pair([1], [7])}, **QUIET)
    fed.save(tmp_path / "run.kfed")
    again = kf.FederatedModel.load(tmp_path / "run.kfed")
    assert again.get_local_weights("cy")[0].ravel().tolist() == [0, 7, 6, 8, *[0] * 6]
    assert again.get_local_weights("ann")[0][3] == 0


@pytest.mark.parametrize("run_eagerly", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_local_normalization_is_the_same_in_fit_evaluate_and_predict(run_eagerly):
    head = keras.layers.Dense(1, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((1,)), keras.layers.Normalization(name="scale"), head])
    model.compile(sgd(0.0), "mse", run_eagerly=run_eagerly)
    fed = kf.FederatedModel.from_keras(model, local_weights=["scale"])
    for client, mean in ("a", 1), ("b", 3):
        fed.set_local_weights(client, [np.array([mean]), np.array([4.0]), np.array(0)])
    assert [fed.predict(np.array([[5.0]]), client=client).item() for client in "ab"] == [2, 1]
    clients = dict.fromkeys("ab", (np.array([[5.0]]), np.zeros(1)))
    assert fed.evaluate_clients(clients)["loss"].tolist() == [4, 1]
    assert fed.fit(clients, **QUIET).history["loss"] == [2.5]


def test_mistakes_are_named():
    fed = trained()
    with pytest.raises(ArgumentError, match=r"'anne' has no local weights here. Did you mean 'ann'"):
        fed.predict(np.array([1]), client="anne")
    with pytest.raises(ArgumentError, match=r"shapes \[\(10, 1\)\].*Received: \[\(10,\)\]"):
        fed.set_local_weights("ann", [np.zeros(10)])
    with pytest.raises(ArgumentError, match="NaN"):
        fed.set_local_weights("ann", [np.full((10, 1), np.nan)])
    with pytest.raises(ArgumentError, match="no `local_weights`"):
        kf.FederatedModel.from_keras(lookup()).get_local_weights("ann")
    assert fed.get_local_weights("ann")[0][1] == 4


def test_restoring_the_best_weights_takes_local_weights_back_too_also_after_a_resume(tmp_path):
    def run(rounds, targets):
        model = scalar(sgd(0.25))  # which halves the distance in each round
        fed = kf.FederatedModel.from_keras(model, local_weights=model.layers, jit_compile=False)
        stop = keras.callbacks.EarlyStopping("loss", mode="max", patience=3, restore_best_weights=True)
        callbacks = [stop, kf.callbacks.Checkpoint(tmp_path)]
        crash = keras.callbacks.LambdaCallback(on_epoch_begin=lambda index, _: 1 / (rounds - index))
        fed.fit([towards(target) for target in targets], rounds=9, callbacks=[*callbacks, crash], **QUIET)
        return fed

    with pytest.raises(ZeroDivisionError):
        run(2, [8, 16])
    for fed in run(9, [16, 8]), kf.FederatedModel.load(tmp_path):
        assert fed.round == 4 and [fed.get_local_weights(client)[0].item() for client in (0, 1)] == [8, 4]
