import dp_accounting
import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.privacy import GaussianDP
from tests.models import first_weight, id_clients, lookup, pair, pooled, scalar, towards


def accounted(multiplier, *rates_and_rounds):
    accountant = dp_accounting.rdp.RdpAccountant()
    for rate, rounds in rates_and_rounds:
        accountant.compose(dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(multiplier)), rounds)
    return accountant.get_epsilon(1e-5)


def test_epsilon_is_that_of_the_poisson_sampling_that_ran():
    fed, clients = (
        kf.FederatedModel.from_keras(scalar(), privacy=GaussianDP(1.0, 1.1, 1e-5, key=1)),
        [towards(1, 1, 1)] * 100,
    )
    first = fed.fit(clients, rounds=25, clients_per_round=10, batch_size=2, verbose=0).history
    second = fed.fit(clients, rounds=25, client_sampler=kf.samplers.PoissonClients(0.1), verbose=0).history
    assert second["epsilon"][-1] == pytest.approx(accounted(1.1, (0.1, 50))) and (np.diff(first["epsilon"]) > 0).all()
    sizes = np.array(first["num_clients"] + second["num_clients"])
    assert 8.5 < sizes.mean() < 11.5 and 4 < sizes.var() < 16
    assert fed.fit(clients, verbose=0).history["epsilon"] == pytest.approx([accounted(1.1, (0.1, 50), (1.0, 1))])


def test_updates_are_clipped_and_uniform_over_a_fixed_denominator():
    """Of the four clients that are expected, one is empty."""
    fed = kf.FederatedModel.from_keras(scalar(), privacy=GaussianDP(2.0, 0.0, 1e-5))
    history = fed.fit([towards(*[1] * 9), towards(100), towards(-0.5), towards()], verbose=0).history
    assert first_weight(fed.model) == pytest.approx([(1 + 2 - 0.5) / 4]) and history["epsilon"] == [np.inf]


def noised(key, rate=1.0, seed=0):
    fed = kf.FederatedModel.from_keras(lookup(1000), privacy=GaussianDP(0.5, 4.0, 1e-5, key=key), seed=seed)
    return fed.fit([pair([1, 2], [0, 0]), pair([3], [0])], clients_per_round=rate, verbose=0).history, first_weight(
        fed.model
    )


def test_noise_reaches_every_row_even_in_a_round_without_clients():
    _, table = noised(b"k")
    assert table.all() and table.std() == pytest.approx(0.5 * 4 / 2, rel=0.1)
    history, table = noised(b"k", rate=1e-4)
    assert (
        history["num_clients"] == [0] and np.isnan(history["loss"]) and table.std() == pytest.approx(2 / 2e-4, rel=0.1)
    )


def test_noise_comes_from_the_key_and_not_from_the_seed():
    assert (noised("k")[1] == noised("k", seed=5)[1]).all() and (noised(None)[1] != noised(None)[1]).all()
    assert "secret" not in repr(GaussianDP(1.0, 1.0, 1e-5, key="secret"))


def test_the_multiplier_for_a_target_epsilon():
    assert accounted(kf.privacy.noise_multiplier_for(3.0, 1e-5, rate=0.1, rounds=50), (0.1, 50)) == pytest.approx(
        3.0, abs=1e-3
    )


@pytest.mark.parametrize(
    "options, fit, message",
    [
        ({"aggregation": {"table": "row_mean"}}, {}, "'row_mean' would void"),
        ({"aggregation": "median"}, {}, "'median' would void"),
        ({"local_weights": "table"}, {}, "local_weights"),
        ({}, {"client_sampler": kf.samplers.RoundRobinClients(2)}, "`client_sampler` would void"),
        ({}, {"min_clients": 2}, "`min_clients` would void"),
        ({}, {}, "moving_mean.*LayerNormalization"),
    ],
)
def test_what_would_void_the_guarantee_is_refused(options, fit, message):
    with pytest.raises(kf.Error, match=message):
        model = pooled(keras.layers.BatchNormalization())
        kf.FederatedModel.from_keras(model, privacy=GaussianDP(1.0, 1.0, 1e-5), **options).fit(id_clients(), **fit)
