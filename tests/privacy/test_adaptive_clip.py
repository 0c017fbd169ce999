import numpy as np
import pytest

import keras_fed as kf
from keras_fed.privacy import AdaptiveClip, GaussianDP
from keras_fed.privacy.secret_random import SecretRandom
from tests.models import first_weight, lookup, pair, scalar, towards
from tests.privacy.test_gaussian_dp import accounted, crash_in_second_round


def test_the_norm_moves_by_the_share_of_unclipped_clients_and_is_saved(tmp_path):
    """Of five clients, one is empty and has no vote. Three of the others are clipped, so the share is 1/2 - 1/5."""
    fed = kf.FederatedModel.from_keras(scalar(), privacy=GaussianDP(AdaptiveClip(0.8, 2.0), 0.0, 1e-5))
    clients = [towards(1), towards(30), towards(-40), towards(50), towards()]
    assert fed.fit(clients, verbose=0).history["clip_norm"] == [2.0]
    assert first_weight(fed.model) == pytest.approx([(1 + 2 - 2 + 2) / 5])
    fed.save(tmp_path / "run.kfed")
    second = 2 * np.exp(0.2 * (0.8 - 0.3))
    for run in fed, kf.FederatedModel.load(tmp_path / "run.kfed"):
        assert run.fit(clients, verbose=0).history["clip_norm"] == pytest.approx([second])
        assert first_weight(run.model) == pytest.approx([0.6 + (0.4 + second) / 5])


def test_the_count_takes_a_part_of_the_noise_and_no_more_epsilon(monkeypatch):
    """With every draw one deviation. 25 clients give the count 1.25, and 1 / 1.5^2 = 1 / 1.875^2 + 1 / 2.5^2."""
    monkeypatch.setattr(SecretRandom, "normal", lambda _, shape, deviation: np.full(shape, deviation, "float32"))
    fed = kf.FederatedModel.from_keras(lookup(2), privacy=GaussianDP(AdaptiveClip(initial=2.0), 1.5, 1e-5))
    history = fed.fit([pair([0], [1])] * 15 + [pair([0], [9])] * 10, rounds=2, verbose=0).history
    second = 2 * np.exp(-0.2 * ((15 + 1.25) / 25 - 0.5))
    assert history["clip_norm"] == pytest.approx([2, second])
    assert first_weight(fed.model)[1] == pytest.approx(1.875 * (2 + second) / 25)
    assert history["epsilon"][-1] == pytest.approx(accounted(1.5, (1.0, 2)))


def test_a_round_that_is_taken_back_takes_its_norm_with_it():
    fed = kf.FederatedModel.from_keras(scalar(), privacy=GaussianDP(AdaptiveClip(), 0.0, 1e-5))
    with pytest.raises(RuntimeError):
        fed.fit([towards(9)], rounds=2, callbacks=[crash_in_second_round([], fed.model)], verbose=0)
    assert fed.fit([towards(9)], verbose=0).history["clip_norm"] == pytest.approx([0.1 * np.exp(0.1)])


def test_cohorts_that_are_too_small_for_the_count_are_refused():
    fed = kf.FederatedModel.from_keras(scalar(), privacy=GaussianDP(AdaptiveClip(), 1.0, 1e-5))
    with pytest.raises(kf.errors.ArgumentError, match=r"10 clients.*count_stddev=2"):
        fed.fit([towards(1)] * 10)
    with pytest.raises(kf.errors.ArgumentError, match="quantile"):
        AdaptiveClip(quantile=50)
