"""Each setting of the server's optimizer takes effect or is refused by name, and no step ruins the weights."""

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.errors import ArgumentError, RoundError
from tests import reference
from tests.models import QUIET, compiled, first_weight, keras3_only, lookup, pair, scalar, sgd, towards

optimizers = keras.optimizers
FAIL = kf.callbacks.MetricsTransform(lambda _: 1 / 0)


def halving(server):
    """Under FedAvg, each round on `towards(8)` halves the distance: 4, 6, 7, 7.5."""
    return kf.FederatedModel.from_keras(scalar(sgd(0.25)), server_optimizer=server, jit_compile=False)


def after(fed, rounds=1, **fit):
    fed.fit([towards(8)], rounds=rounds, **fit, **QUIET)
    return first_weight(fed.model)[0]


def averaging():
    return halving(sgd(1.0, use_ema=True, ema_momentum=0.5))


def average(*weights):
    """Keras 3 starts at the result of the first step, and Keras 2 at the weight before it."""
    value = 0 if keras.__version__.startswith("2") else weights[0]
    for weight in weights:
        value = (value + weight) / 2
    return value


def test_a_fit_ends_on_the_moving_average_and_the_next_goes_on_from_the_trained_weights():
    fed = averaging()
    assert after(fed, 2) == average(4, 6) and after(fed, 0) == average(4, 6) and after(fed) == average(4, 6, 7)
    fed.model.set_weights([np.full((1, 1), 16)])
    assert after(fed) == (16 + 12) / 2


@pytest.mark.slow
def test_a_checkpoint_has_the_average_and_goes_on_as_one_longer_fit(tmp_path):
    for rounds in 2, 2, 3:
        final = after(averaging(), rounds, callbacks=[kf.callbacks.Checkpoint(tmp_path)])
        assert final == average(*[4, 6, 7][:rounds])
    loaded = kf.FederatedModel.load(tmp_path)
    assert first_weight(loaded.model) == [final] and after(loaded) == average(4, 6, 7, 7.5)


@pytest.mark.slow
@keras3_only
def test_averaging_leaves_a_frozen_layer_as_it_is():
    model = compiled(keras.Sequential([keras.Input((1,)), keras.layers.Dense(5), keras.layers.Dense(1)]), sgd(0.01))
    server = sgd(1.0, use_ema=True, ema_momentum=0.7, ema_overwrite_frequency=3)
    fed = kf.FederatedModel.from_keras(model, server_optimizer=server, jit_compile=False)
    after(fed, 2)
    model.layers[0].trainable = False
    before = model.layers[0].get_weights()
    after(fed, 4)
    reference.assert_same_bits(model.layers[0].get_weights(), before)


@pytest.mark.parametrize(
    "server, words",
    [
        pytest.param(lambda: sgd(0.5, loss_scale_factor=128.0), "`loss_scale_factor` has no effect", marks=keras3_only),
        (lambda: keras.mixed_precision.LossScaleOptimizer(sgd(0.5)), "LossScaleOptimizer has no effect"),
        (lambda: sgd(1.0, nesterov=True), "ignores `nesterov`"),
        (lambda: sgd(1.0, ema_overwrite_frequency=2), "ignores `ema_overwrite_frequency`"),
    ],
)
def test_a_setting_without_effect_is_refused(server, words):
    with pytest.raises(ArgumentError, match=words):
        halving(server())


def test_sgd_by_name_is_fedavg():
    assert after(halving("sgd")) == 4


def test_ftrl_starts_from_the_weights():
    """The clients' change is 3, and without penalties Ftrl takes Adagrad's step of `3 / sqrt(16 + 3**2)`."""
    fed = halving(optimizers.Ftrl(1.0, initial_accumulator_value=16.0))
    fed.model.set_weights([np.full((1, 1), 2)])
    assert after(fed) == pytest.approx(2.6)


@pytest.mark.parametrize(
    "settings",
    [
        {"global_clipnorm": 100.0},
        pytest.param({"clipvalue": 100.0}, marks=pytest.mark.slow),
        pytest.param({"clipnorm": 100.0}, marks=pytest.mark.slow),
    ],
    ids=lambda s: next(iter(s)),
)
def test_lazy_adam_stays_lazy_under_clipping(settings):
    server = kf.optimizers.LazyAdam(0.1, **settings)
    fed = kf.FederatedModel.from_keras(lookup(), server_optimizer=server, jit_compile=False)
    fed.fit([pair([1], [4]), pair([2], [4])], rounds=2, client_sampler=lambda r, _: [r], **QUIET)
    assert first_weight(fed.model)[1] == pytest.approx(0.1, abs=1e-5)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(optimizers, "MultiOptimizer"), reason="this Keras has none")
def test_an_optimizer_per_layer_is_lazy_where_it_says_so():
    server = optimizers.MultiOptimizer(optimizers.OptimizerMap(sgd(), {"table.*": kf.optimizers.LazyAdam(0.1)}))
    fed = kf.FederatedModel.from_keras(lookup(), server_optimizer=server, jit_compile=False)
    fed.fit([pair([1], [4]), pair([2], [4])], rounds=2, client_sampler=lambda r, _: [r], **QUIET)
    assert first_weight(fed.model)[1] == pytest.approx(0.1, abs=1e-5) and int(server.iterations) == 2


def test_settings_that_change_between_fits_take_effect_and_the_state_stays(tmp_path):
    server = sgd(1.0)
    fed = halving(server)
    assert after(fed) == 4
    server.momentum = 0.5
    assert after(fed) == 6
    server.momentum = 0.25
    assert after(fed) == 6 + 1 + 2 / 4
    server.momentum, server.learning_rate = 0.0, optimizers.schedules.PiecewiseConstantDecay([2], [0.0, 2.0])
    fed.save(tmp_path / "run.kfed")
    assert after(fed) == after(kf.FederatedModel.load(tmp_path / "run.kfed")) == 8


@pytest.mark.slow
def test_averaging_that_is_switched_on_later_starts_at_the_weights():
    server = sgd(1.0, ema_momentum=0.5)
    fed = halving(server)
    after(fed)
    server.use_ema = True
    assert after(fed) == (4 + 6) / 2


@keras3_only
def test_a_function_as_the_rate_is_called_in_every_round():
    fed = halving(sgd(lambda: [1.0, 0.5][fed.round]))
    assert after(fed, 2) == 5


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(optimizers, "ScheduleFreeAdamW"), reason="this Keras has none")
def test_a_first_round_that_is_taken_back_leaves_no_copy_of_the_weights():
    fed = halving(optimizers.ScheduleFreeAdamW(0.5))
    with pytest.raises(ZeroDivisionError):
        after(fed, callbacks=[FAIL])
    fed.model.set_weights([np.full((1, 1), 4)])
    assert after(fed) == pytest.approx(4.5, abs=1e-4)  # the first step is the rate times the sign


class Amplified(kf.aggregation.Rule):
    """Turns a change of 1 into one so large that a client which sent it would be left out."""

    def __init__(self, size):
        super().__init__()
        self.size = size

    def aggregate(self, rows, values, weight):
        return rows, np.where(values == 1, np.float32(self.size), values)


@pytest.mark.parametrize(
    "server",
    [
        pytest.param(optimizers.Adam, marks=pytest.mark.slow),
        kf.optimizers.LazyAdam,
        pytest.param(optimizers.Adagrad, marks=pytest.mark.slow),
    ],
)
def test_a_change_whose_square_overflows_leaves_no_trace(server):
    def federation():
        return kf.FederatedModel.from_keras(
            lookup(), aggregation=Amplified(1e25), server_optimizer=server(0.1), jit_compile=False
        )

    fed, undisturbed = federation(), federation()
    fed.fit([pair([1], [4])], **QUIET)
    with pytest.raises(RoundError, match=f"server's {server.__name__} would make .* infinite or NaN"):
        fed.fit([pair([2], [1])], **QUIET)
    fed.fit([pair([1], [4])], **QUIET)
    undisturbed.fit([pair([1], [4])], rounds=2, **QUIET)
    assert fed.round == 2
    reference.assert_same_bits(fed.model.get_weights(), undisturbed.model.get_weights())


@pytest.mark.parametrize(
    "server",
    [lambda: optimizers.Adam(epsilon=0.0), pytest.param(lambda: sgd(3e38), marks=pytest.mark.slow)],
    ids=["0/0", "rate"],
)
def test_settings_that_would_ruin_the_weights_raise(server):
    fed = kf.FederatedModel.from_keras(lookup(), server_optimizer=server(), jit_compile=False)
    with pytest.raises(RoundError, match="`learning_rate` and `epsilon`"):
        fed.fit([pair([1], [4])], **QUIET)
    assert fed.round == 0 and not first_weight(fed.model).any()


@pytest.mark.slow
def test_momentum_cannot_carry_a_large_change_into_an_overflow():
    model = lookup()
    fed = kf.FederatedModel.from_keras(
        model, aggregation=Amplified(2e38), server_optimizer=sgd(1.0, momentum=0.9), jit_compile=False
    )
    with pytest.raises(RoundError, match="infinite or NaN"):
        fed.fit([pair([1], [1]), pair([2], [0])], rounds=2, client_sampler=lambda r, _: [r], **QUIET)
    assert fed.round == 1 and first_weight(model)[1] == pytest.approx(2e38)


def test_fedavg_refuses_a_change_that_overflows_its_weight():
    class Huge(kf.aggregation.Rule):
        def aggregate(self, rows, values, weight):
            return rows[:1], np.full((1, 1), 2e38, "float32")

    fed = kf.FederatedModel.from_keras(lookup(), aggregation=Huge(), jit_compile=False)
    fed.fit([pair([1], [0])], **QUIET)
    fed.model.compile(sgd(0.0), lambda y, predicted: 0 * predicted)
    with pytest.raises(RoundError, match="overflow float32"):
        fed.fit([pair([1], [0])], **QUIET)
    assert fed.round == 1 and first_weight(fed.model)[1] == pytest.approx(2e38)
