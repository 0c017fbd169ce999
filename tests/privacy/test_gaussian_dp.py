import dp_accounting
import keras
import numpy as np
import pytest
import scipy.stats

import keras_fed as kf
from keras_fed.privacy import GaussianDP
from keras_fed.privacy.secret_random import SecretRandom
from tests.models import first_weight, id_clients, lookup, pair, pooled, scalar, towards

KEY = bytes(range(32))


def accounted(multiplier, *rates_and_rounds):
    accountant = dp_accounting.rdp.RdpAccountant()
    for rate, rounds in rates_and_rounds:
        accountant.compose(dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(multiplier)), rounds)
    return accountant.get_epsilon(1e-5)


def test_epsilon_is_that_of_the_poisson_sampling_that_ran():
    fed, clients = (
        kf.FederatedModel.from_keras(scalar(), privacy=GaussianDP(1.0, 1.1, 1e-5, key=KEY)),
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
    _, table = noised(KEY)
    assert table.all() and table.std() == pytest.approx(0.5 * 4 / 2, rel=0.1)
    history, table = noised(KEY, rate=1e-4)
    assert (
        history["num_clients"] == [0] and np.isnan(history["loss"]) and table.std() == pytest.approx(2 / 2e-4, rel=0.1)
    )


def test_noise_comes_from_the_key_and_not_from_the_seed():
    assert (noised(KEY)[1] == noised(KEY, seed=5)[1]).all() and (noised(None)[1] != noised(None)[1]).all()
    assert "secret" not in repr(GaussianDP(1.0, 1.0, 1e-5, key="a secret of some length"))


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
        ({"aggregation": kf.aggregation.Krum(0)}, {}, "'krum' would void"),
        ({"algorithm": kf.algorithms.FedNova()}, {}, "FedNova would void"),
        ({"update_transforms": [kf.updates.TopK(0.1)]}, {}, "TopK would void"),
        ({}, {"min_clients": 2}, "`min_clients` would void"),
        ({}, {}, "moving_mean.*LayerNormalization"),
    ],
)
def test_what_would_void_the_guarantee_is_refused(options, fit, message):
    with pytest.raises(kf.Error, match=message):
        model = pooled(keras.layers.BatchNormalization())
        kf.FederatedModel.from_keras(model, privacy=GaussianDP(1.0, 1.0, 1e-5), **options).fit(id_clients(), **fit)


def crash_in_second_round(seen, model):
    def watch(metrics):
        seen.append((first_weight(model), metrics["epsilon"]))
        if len(seen) == 2:
            raise RuntimeError

    return kf.callbacks.MetricsTransform(watch)


@pytest.mark.parametrize(
    "key, new_process",
    [(None, False), pytest.param(None, True, marks=pytest.mark.slow), pytest.param(KEY, False, marks=pytest.mark.slow)],
)
def test_a_round_that_is_run_again_has_new_noise_and_both_releases_count(tmp_path, key, new_process):
    def wrap():
        return kf.FederatedModel.from_keras(lookup(50), privacy=GaussianDP(1.0, 5.0, 1e-5, key=key))

    def fit(fed):
        callbacks = [crash_in_second_round(seen, fed.model), kf.callbacks.Checkpoint(tmp_path)]
        fed.fit([pair([i], [1]) for i in range(10)], rounds=2, callbacks=callbacks, verbose=0)

    seen, fed = [], wrap()
    with pytest.raises(RuntimeError):
        fit(fed)
    for released, path in (3, tmp_path), (4, tmp_path / "round-000001.kfed"):
        history = kf.FederatedModel.load(path).fit([pair([1], [1])], verbose=0).history
        assert history["epsilon"] == pytest.approx([accounted(5.0, (1.0, released))])
    fit(wrap() if new_process else fed)
    assert (seen[2][0] != seen[1][0]).all()
    assert [epsilon for _, epsilon in seen] == pytest.approx([accounted(5.0, (1.0, n)) for n in (1, 2, 5)])


@pytest.mark.slow
def test_two_continuations_of_a_checkpoint_share_their_noise_only_if_the_user_passed_a_key(tmp_path):
    for key in None, KEY:
        kf.FederatedModel.from_keras(lookup(50), privacy=GaussianDP(1.0, 1.0, 1e-5, key=key)).save(tmp_path / "a.kfed")
        one, other = (kf.FederatedModel.load(tmp_path / "a.kfed") for _ in range(2))
        for fed in one, other:
            fed.fit([pair([1], [1])], verbose=0)
        assert set(first_weight(one.model) == first_weight(other.model)) == {key is not None}


def test_the_generator_is_aes_in_counter_mode_and_its_numbers_are_normal():
    zero_key_stream = bytes.fromhex("dc95c078a2408989ad48a21492842087")  # AES-256 of a zero block under a zero key
    uniform = np.frombuffer(zero_key_stream, "<u8") / 2**64
    for chance in 0.52, 0.53, 0.54:
        assert SecretRandom(bytes(32)).coins(2, chance).tolist() == (uniform < chance).tolist()
    numbers = SecretRandom(bytes(32)).normal((199_999,), 2.0)
    assert scipy.stats.kstest(numbers / 2, "norm").pvalue > 0.01
    assert abs(np.corrcoef(numbers[:99_999], numbers[100_000:])[0, 1]) < 0.01


def test_the_accountant_works_once_per_rate_and_says_nothing(caplog, monkeypatch):
    calls, compose = [], dp_accounting.rdp.RdpAccountant.compose
    monkeypatch.setattr(dp_accounting.rdp.RdpAccountant, "compose", lambda *args: calls.append(1) or compose(*args))
    fed = kf.FederatedModel.from_keras(scalar(), privacy=GaussianDP(0.3, 0.71234, 1e-3))
    fed.fit([towards(1)] * 50, rounds=4, clients_per_round=0.2, verbose=0)
    assert len(calls) == 1 and not [record for record in caplog.records if record.name == "absl"]


@pytest.mark.parametrize("eager", [False, True])
def test_the_model_holds_no_metric_state_afterwards(eager):
    model = scalar(metrics=["mae"], run_eagerly=eager)
    kf.FederatedModel.from_keras(model, privacy=GaussianDP(1.0, 1.0, 1e-5)).fit([towards(3)], verbose=0)
    assert not np.any([variable.numpy() for metric in model.metrics for variable in metric.variables])


def test_the_shrinkage_of_unread_rows_is_clipped_with_the_rest():
    model = lookup(3)
    model.set_weights([np.float32([[0], [4], [0]])])
    optimizer = keras.optimizers.SGD(0.5, weight_decay=2.0)
    fed = kf.FederatedModel.from_keras(model, client_optimizer=optimizer, privacy=GaussianDP(1.0, 0.0, 1e-5))
    fed.fit([pair([0], [3])], verbose=0)
    assert first_weight(model) == pytest.approx([0.6, 3.2, 0])
