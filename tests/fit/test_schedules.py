"""A learning-rate schedule that has run down to 0 does not train nothing in silence."""

import keras
import pytest

import keras_fed as kf
from keras_fed.errors import ArgumentError, SettingWarning
from tests.models import QUIET, first_weight, scalar, sgd, towards

schedules = keras.optimizers.schedules


def halving(side, factors):
    """A round halves the distance to 8, times that round's factor. The last factor stays."""
    scale = 0.25 if side == "clients'" else 1.0
    rate = schedules.PiecewiseConstantDecay(list(range(len(factors) - 1)), [scale * factor for factor in factors])
    client, server = (sgd(rate), None) if side == "clients'" else (sgd(0.25), sgd(rate))
    return kf.FederatedModel.from_keras(scalar(client), server_optimizer=server, jit_compile=False)


@pytest.mark.parametrize("side", ["clients'", "server's"])
def test_a_warm_up_and_a_pause_train_on_and_the_end_is_refused(side):
    fed, weights = halving(side, [0, 1, 0, 1, 0]), []
    for _ in range(4):
        fed.fit([towards(8)], **QUIET)
        weights += first_weight(fed.model).tolist()
    with pytest.raises(ArgumentError, match=f"{side} learning-rate schedule is at 0 from round 5 on.*train nothing"):
        fed.fit([towards(8)], rounds=3, **QUIET)
    assert weights == [0, 4, 4, 6] and fed.round == 4


def test_a_fit_that_runs_past_the_end_says_so_before_it_starts():
    fed = kf.FederatedModel.from_keras(scalar(sgd(schedules.CosineDecay(0.1, 70))))
    with pytest.raises(SettingWarning, match="from round 71 on, so only the first 70"):
        fed.fit([towards(8)], rounds=100, **QUIET)
    assert fed.round == 0


def test_a_reconstruction_at_the_end_is_refused():
    model = scalar(sgd(schedules.CosineDecay(0.1, 1)))
    fed = kf.FederatedModel.from_keras(model, local_weights=model.layers, jit_compile=False)
    fed.fit({"a": towards(8)}, **QUIET)
    with pytest.raises(ArgumentError, match="`reconstruct` would fit nothing"):
        fed.reconstruct({"b": towards(8)}, verbose=0)


def test_a_scheduler_callback_may_pause_but_not_end_or_go_below_zero():
    fed = kf.FederatedModel.from_keras(scalar(), jit_compile=False)

    def fit(rounds, last=0.0):
        scheduler = keras.callbacks.LearningRateScheduler(lambda index: [0.25, 0.0, 0.25, last][min(index, 3)])
        fed.fit([towards(8)], rounds=rounds, callbacks=[scheduler], **QUIET)

    with pytest.raises(SettingWarning, match="from round 4 on, so only the first 3"):
        fit(5)
    with pytest.raises(ArgumentError, match="from round 4 on, so this fit would train nothing"):
        fit(1)
    with pytest.raises(ArgumentError, match=r"the rate -0.25 for round 4"):
        fit(1, -0.25)
    assert first_weight(fed.model) == [6] and fed.round == 3


def test_a_schedule_that_goes_below_zero_is_refused():
    fed = kf.FederatedModel.from_keras(scalar(sgd(schedules.PolynomialDecay(0.1, 4, -0.1))))
    with pytest.raises(ArgumentError, match=r"goes down to -0.05"):
        fed.fit([towards(8)], rounds=4, **QUIET)
