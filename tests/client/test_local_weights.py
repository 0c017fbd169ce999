import keras
import pytest

import keras_fed as kf
from keras_fed.errors import ClientWarning
from tests import reference
from tests.models import QUIET, first_weight, id_clients, lookup, pair, pooled, sgd
from tests.tiers import slow


@pytest.mark.parametrize("run_eagerly", [False, slow(True)])
@pytest.mark.parametrize(
    "name, positions, l2", [("table", [0], None), slow("table", [0], "l2"), slow("head", [1, 2], None)]
)
def test_rounds_evaluation_and_reconstruction_equal_plain_keras(name, positions, l2, run_eagerly):
    l2 = l2 and keras.regularizers.L2(0.3)
    model = pooled(
        table=keras.layers.Embedding(30, 4, embeddings_regularizer=l2, name="table"), run_eagerly=run_eagerly
    )
    *clients, unseen = id_clients((3, 9, 6))
    rounds = [clients, [clients[0], (clients[1][0] + 5, clients[1][1])]]
    start, fed = model.get_weights(), kf.FederatedModel.from_keras(model, local_weights=[model.get_layer(name)])
    for data in rounds:
        fed.fit(dict(enumerate(data)), batch_size=4, **QUIET)
    fed.reconstruct({2: unseen}, batch_size=4, local_epochs=2, **QUIET)
    ours, losses = model.get_weights(), fed.evaluate_clients(dict(enumerate([*clients, unseen, unseen])))["loss"]

    def with_own(shared, own):
        return [own[i] if i in positions else shared[i] for i in range(3)]

    shared, owns = start, [start] * 4
    for data in rounds:
        for client in range(2):
            model.set_weights(with_own(shared, owns[client]))
            model.fit(*data[client], batch_size=4, **QUIET)
            owns[client] = model.get_weights()
        shared = with_own([(3 * a + 9 * b) / 12 for a, b in zip(*owns[:2], strict=True)], start)
    reference.assert_close(ours, shared, 1e-6)
    reference.assert_same_bits([ours[i] for i in positions], [start[i] for i in positions])

    model.set_weights(shared)
    model.get_layer("head" if name == "table" else "table").trainable = False
    model.compile(sgd(), "mse")
    model.fit(*unseen, batch_size=4, epochs=2, **QUIET)
    owns[2] = model.get_weights()
    for loss, own, data in zip(losses, owns, [*clients, unseen, unseen], strict=True):
        model.set_weights(with_own(shared, own))
        assert loss == pytest.approx(model.evaluate(*data, verbose=0), rel=1e-4)


def test_they_never_travel_and_take_memory_only_for_the_rows_read():
    fed = kf.FederatedModel.from_keras(lookup(10**6), local_weights="table")
    history = fed.fit({"a": pair([5, 7], [1, 1]), "b": pair([5], [3])}, verbose=0).history
    assert history["download_bytes"] == history["upload_bytes"] == [0] and fed.plan[0].rule == "local"
    assert [table.values.size for client in "ab" for table in fed._server.state.clients[client].weights.values()] == [
        2,
        1,
    ]
    assert not first_weight(fed.model).any()


def test_a_failed_client_or_round_leaves_them_as_they_were():
    fed = kf.FederatedModel.from_keras(lookup(), local_weights="table")
    fed.fit({0: pair([1], [2])}, verbose=0)
    with pytest.warns(ClientWarning):
        fed.fit({0: pair([1], [3e38]), 1: pair([1], [1])}, verbose=0)
    with pytest.raises(kf.Error):
        fed.fit({0: pair([1], [9])}, callbacks=[kf.callbacks.MetricsTransform(lambda _: 0)], verbose=0)
    assert fed.evaluate({0: pair([1], [2])}, verbose=0)["loss"] == 0


def test_what_is_no_part_of_the_model_is_refused():
    for given, message in (
        ("tabel", "Did you mean 'table'"),
        (lookup().weights, "none of this model's"),
        (3, "must hold"),
    ):
        with pytest.raises(kf.Error, match=message):
            kf.FederatedModel.from_keras(lookup(), local_weights=given)
    with pytest.raises(kf.Error, match="local_weights="):
        kf.FederatedModel.from_keras(lookup()).reconstruct([pair([1], [1])])
