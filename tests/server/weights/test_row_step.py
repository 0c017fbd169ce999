"""On a large table, the server's optimizer skips the rows that have never moved, and stays exact."""

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.keras_internals import ops
from keras_fed.server.weights import row_step
from tests import reference
from tests.models import QUIET, id_clients, lookup, pair, pooled, sgd

optimizers = keras.optimizers


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(row_step, "_MIN_BYTES", 0)
    monkeypatch.setattr(row_step, "_BLOCK_BYTES", 64)


@pytest.mark.parametrize(
    "server, client",
    [
        (lambda: optimizers.Adam(0.01, epsilon=1e-3, amsgrad=True), sgd),
        pytest.param(lambda: kf.optimizers.Yogi(0.01), sgd, marks=pytest.mark.slow),
        pytest.param(lambda: optimizers.Nadam(0.01, epsilon=1e-3), sgd, marks=pytest.mark.slow),
        pytest.param(lambda: sgd(1.0, momentum=0.9), lambda: sgd(weight_decay=0.3), marks=pytest.mark.slow),
        pytest.param(
            lambda: optimizers.AdamW(optimizers.schedules.CosineDecay(0.01, 4), weight_decay=0.5, epsilon=1e-3),
            sgd,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_equals_the_same_optimizer_on_dense_changes(server, client):
    """Each round has another client, so that momentum has to move rows that nobody reads."""
    model, clients = pooled(optimizer=client()), id_clients()
    start = model.get_weights()
    fed = kf.FederatedModel.from_keras(model, server_optimizer=server())
    for rounds in 2, 1:
        fed.fit(clients, rounds=rounds, client_sampler=lambda r, _: [r], batch_size=4, **QUIET)
    assert len(fed._server.optimizer._built.row_steps) == 1
    ours, optimizer = model.get_weights(), server()
    model.set_weights(start)
    for one in clients:
        (changes,) = reference.local_changes(model, [one], client, batch_size=4)
        gradients = [ops.convert_to_tensor(-change, "float32") for change in changes]
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
    reference.assert_close(ours, model.get_weights(), 1e-5)


def test_momentum_goes_on_after_loading_in_a_model_that_is_only_a_table(tmp_path):
    """Row 1 moves by 4, and then by half of that in each round."""
    fed = kf.FederatedModel.from_keras(lookup(), server_optimizer=sgd(1.0, momentum=0.5))
    fed.fit([pair([1], [4])], **QUIET)
    fed.save(tmp_path / "run.kfed")
    fed = kf.FederatedModel.load(tmp_path / "run.kfed")
    fed.fit([pair([2], [0])], rounds=2, **QUIET)
    assert fed.model.get_weights()[0].ravel().tolist() == [0, 7, *np.zeros(8)]
    assert int(fed._server.optimizer._built.optimizer.iterations) == 3
