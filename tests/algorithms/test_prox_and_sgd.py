import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.algorithms import FedAvg, FedProx, FedSGD
from keras_fed.keras_internals import ops
from tests import reference
from tests.models import QUIET, first_weight, id_clients, keras3_only, pooled, scalar, sgd, towards


@pytest.mark.parametrize("run_eagerly", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("algorithm, reached", [(FedAvg(), 0.36), (FedProx(1.0), 0.34), (FedSGD(), 0.2)])
def test_two_batches_from_zero_towards_one(algorithm, reached, run_eagerly):
    fed = kf.FederatedModel.from_keras(scalar(sgd(0.1), run_eagerly=run_eagerly), algorithm=algorithm)
    fed.fit([towards(1, 1)] * 2, batch_size=1, verbose=0)
    assert first_weight(fed.model) == pytest.approx([reached])


@keras3_only
@pytest.mark.parametrize(
    "algorithm, reached", [pytest.param(FedProx(1.0), 0.34, marks=pytest.mark.slow), (FedSGD(), 0.2)]
)
def test_loss_scaling_changes_nothing(algorithm, reached):
    fed = kf.FederatedModel.from_keras(scalar(keras.optimizers.LossScaleOptimizer(sgd(0.1))), algorithm=algorithm)
    fed.fit([towards(1, 1)], batch_size=1, verbose=0)
    assert first_weight(fed.model) == pytest.approx([reached])


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: keras.optimizers.Adam(0.01),
        pytest.param(lambda: sgd(weight_decay=1.0, clipnorm=0.05), marks=pytest.mark.slow),
    ],
)
def test_fedprox_equals_keras_with_the_term_in_the_loss_and_keeps_tables_sparse(optimizer):
    model = pooled(optimizer=optimizer())
    start = model.get_weights()

    class Proximal(keras.Model):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            term = sum(ops.sum(ops.square(w - w0)) for w, w0 in zip(self.weights, start, strict=True))
            return super().compute_loss(x, y, y_pred, sample_weight) + 0.7 / 2 * term

    fed = kf.FederatedModel.from_keras(model, algorithm=FedProx(0.7))
    fed.fit(id_clients(), batch_size=4, **QUIET)
    ours, twin = model.get_weights(), Proximal(model.inputs[0], model.outputs[0])
    twin.compile(loss="mse")
    twin.set_weights(start)
    reference.assert_close(ours, reference.fedavg(twin, id_clients(), optimizer, batch_size=4))
    assert fed.plan[0].sparse


def test_fedsgd_is_one_plain_step_on_the_pooled_data():
    model = pooled(
        table=keras.layers.Embedding(30, 4, embeddings_regularizer="l2"), optimizer=keras.optimizers.Adam(0.1)
    )
    start, fed = model.get_weights(), kf.FederatedModel.from_keras(model, algorithm=FedSGD())
    fed.fit(id_clients(), batch_size=4, verbose=0)
    ours, sparse = model.get_weights(), fed.plan[0].sparse
    with pytest.raises(kf.Error, match="local_epochs"):
        fed.fit(id_clients(), local_epochs=2)
    model.set_weights(start)
    everything = tuple(map(np.concatenate, zip(*id_clients(), strict=True)))
    reference.assert_close(ours, reference.fedavg(model, [everything], sgd, batch_size=99), 1e-6)
    assert sparse


@pytest.mark.parametrize(
    "server, reached",
    [
        pytest.param(lambda: sgd(1.0, momentum=0.5), [4, 4 + 0.5 * 4], marks=pytest.mark.slow),
        pytest.param(
            lambda: keras.optimizers.Adagrad(1.0, initial_accumulator_value=9.0),
            [0.8, 0.8 + 3.2 / (25 + 3.2**2) ** 0.5],
            marks=pytest.mark.slow,
        ),
        # The moments are 2 and 8, then 2.5 and 8.5.
        (lambda: keras.optimizers.Adam(1.0, 0.5, 0.5), [1, 1 + 2.5 / 0.75 / (8.5 / 0.75) ** 0.5]),
        # 2 and 18 - 8, then, with a change of 4 - 0.8 ** 0.5 whose square is below 10, as follows.
        (
            lambda: kf.optimizers.Yogi(1.0, 0.5, 0.5, epsilon=0.0, initial_accumulator_value=18.0),
            [0.8**0.5, 0.8**0.5 + (3 - 0.2**0.5) / 0.75 / ((10 - (4 - 0.8**0.5) ** 2 / 2) / 0.75) ** 0.5],
        ),
    ],
)
def test_server_optimizers_by_hand(server, reached):
    """The client always ends at 4."""
    fed = kf.FederatedModel.from_keras(scalar(), server_optimizer=server())
    for value in reached:
        fed.fit([towards(4)], verbose=0)
        assert first_weight(fed.model) == pytest.approx([value], rel=1e-5)
