"""A checkpoint knows what its run was made from."""

import argparse
import os
import pathlib
import shutil

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.callbacks import Checkpoint
from keras_fed.errors import CheckpointError
from keras_fed.saving.checkpoint import archive
from tests.models import QUIET, compiled, first_weight, keras3_only, scalar, sgd, towards
from tests.saving import runs

load = kf.FederatedModel.load
FIXTURES = pathlib.Path(runs.__file__).with_name("fixtures")


def line(rate=0.25, activation=None, loss="mse", start="zeros", trainable=True, **optimizer):
    """At the rate 0.25, each round halves the distance to the target."""
    dense = keras.layers.Dense(1, activation, False, start, trainable=trainable)
    shift = keras.layers.Dense(1, None, False, "ones", trainable=False)
    return compiled(keras.Sequential([keras.Input((1,)), dense, shift]), sgd(rate, **optimizer), loss=loss)


def script(folder, rounds=1, accept=False, model=None, wrap=None, clients=None, callbacks=(), **fit):
    fed = kf.FederatedModel.from_keras(line(**model or {}), jit_compile=False, **wrap or {})
    callbacks = [Checkpoint(folder, accept_changes=accept), *callbacks]
    fed.fit(clients or [towards(64)], rounds=rounds, callbacks=callbacks, **QUIET, **fit)
    return fed


def scaled(factor):
    return lambda y, predicted: factor * (y - predicted) ** 2


def test_each_change_is_refused_by_name_and_nothing_is_written(tmp_path):
    first = script(tmp_path)
    for change, message in [
        ({"model": {"rate": 0.4}}, "`client_optimizer.learning_rate` was 0.25 and is now 0.4"),
        ({"model": {"momentum": 0.5}}, "`client_optimizer.momentum` was 0.0 and is now 0.5"),
        ({"model": {"activation": "tanh"}}, "activation` was 'linear' and is now 'tanh'"),
        ({"model": {"start": "ones"}}, "kernel_initializer` was 'Zeros' and is now 'Ones'"),
        ({"model": {"loss": "mae"}}, "was 'meansquarederror' and is now 'meanabsoluteerror'"),
        ({"model": {"trainable": False}}, "the list of frozen layers was"),
        ({"wrap": {"seed": 1}}, "`seed` was 0 and is now 1"),
        ({"wrap": {"aggregation": "median"}}, "`aggregation` was 'auto' and is now 'median'"),
        ({"wrap": {"server_optimizer": "adam"}}, "`server_optimizer` was 'SGD' and is now 'Adam'. To go on"),
        ({"wrap": {"server_optimizer": sgd(0.5)}}, "`server_optimizer.learning_rate` was 1.0 and is now 0.5"),
        ({"wrap": {"algorithm": kf.algorithms.FedProx(0.1)}}, "`algorithm` was 'FedAvg' and is now 'FedProx'"),
        ({"wrap": {"update_transforms": kf.updates.Clip(1)}}, "the number of update transforms was 0 and is now 1"),
        ({"batch_size": 4}, "`batch_size` was 32 and is now 4"),
        ({"clients_per_round": 1}, "`clients_per_round` was None and is now 1"),
        ({"class_weight": {0: 2}}, "`class_weight` was None"),
        ({"sampler": kf.samplers.Sequential()}, "`sampler` was None and is now 'Sequential'"),
        ({"callbacks": [keras.callbacks.LearningRateScheduler(lambda _: 0.1)]}, "`LearningRateScheduler` was"),
        ({"clients": [towards(64)] * 2}, "the number of clients was 1 and is now 2"),
        ({"clients": {"a": towards(64)}}, "the list of client ids has changed"),
        ({"clients": [towards(63)]}, "the clients' data has changed"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            script(tmp_path, 2, **change)
    assert os.listdir(tmp_path) == ["round-000001.kfed"]
    again = script(tmp_path, 2, wrap={"metrics": ["mae"], "name": "second"})  # neither changes a weight
    assert first_weight(again.model) == [48] and again.run_id == first.run_id == load(tmp_path).run_id
    assert load(tmp_path).name == "second" and script(tmp_path / "other").run_id != first.run_id


@pytest.mark.slow
def test_precision_and_exemptions_from_weight_decay_are_compared(tmp_path):
    def run(dtype="float32", exempt=False):
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, dtype=dtype)])
        compiled(model, sgd(weight_decay=0.1)).optimizer.exclude_from_weight_decay(model.weights[:exempt])
        fed = kf.FederatedModel.from_keras(model, jit_compile=False)
        fed.fit([towards(1)], callbacks=[Checkpoint(tmp_path)], **QUIET)

    run()
    for change, name in ({"dtype": "mixed_bfloat16"}, "dtype"), ({"exempt": True}, "exclude_from_weight_decay"):
        with pytest.raises(CheckpointError, match=name):
            run(**change)


def test_an_algorithms_attributes_go_back_with_a_round_that_is_undone():
    class Counting(kf.algorithms.Algorithm):
        def __init__(self):
            self.rounds = 0

        def server_update(self, change, payloads, server):
            self.rounds += 1
            return change, {}

    fed = kf.FederatedModel.from_keras(scalar(), algorithm=(algorithm := Counting()), jit_compile=False)
    fed.fit([towards(1)], **QUIET)
    with pytest.raises(ZeroDivisionError):
        fed.fit([towards(1)], callbacks=[kf.callbacks.MetricsTransform(lambda *_: 1 / 0)], **QUIET)
    assert fed.round == algorithm.rounds == 1


def test_the_users_own_code_is_compared_by_what_it_does(tmp_path):
    script(tmp_path, model={"loss": scaled(1)})
    with pytest.raises(CheckpointError, match=r"factor` was 1 and is now 2"):
        script(tmp_path, model={"loss": scaled(2)})
    with pytest.raises(CheckpointError, match=r"\(code under Python [\d.]+\)` has changed"):
        script(tmp_path, model={"loss": lambda y, predicted: abs(y - predicted)})
    assert first_weight(script(tmp_path, 2, model={"loss": scaled(1)}).model) == [48]


@pytest.mark.parametrize(
    "change, weight",
    [
        ({"model": {"rate": 0.5}}, 64),
        pytest.param({"wrap": {"server_optimizer": sgd(0.5)}}, 40, marks=pytest.mark.slow),
        pytest.param({"wrap": {"server_optimizer": keras.optimizers.Adam(2.0)}}, 34, marks=pytest.mark.slow),
        pytest.param(
            {"wrap": {"algorithm": kf.algorithms.FedProx(1.0)}, "local_epochs": 2}, 52, marks=pytest.mark.slow
        ),
        pytest.param({"clients": [towards(0)]}, 16, marks=pytest.mark.slow),
    ],
)
def test_accepted_changes_take_effect_and_are_then_the_runs_own(tmp_path, change, weight):
    script(tmp_path)
    assert first_weight(script(tmp_path, 2, accept=True, **change).model) == pytest.approx([weight], rel=1e-4)
    with pytest.raises(CheckpointError, match="has changed"):
        script(tmp_path, 2)


@pytest.mark.slow
@keras3_only  # the SGD of Keras 2 keeps a velocity even without momentum, so it goes on from that
def test_a_server_optimizer_with_another_setting_keeps_its_count_of_rounds(tmp_path):
    def server(**settings):
        return {"server_optimizer": sgd(keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5), **settings)}

    script(tmp_path, 2, wrap=server())  # to 32 at the rate 1, and to 40 at 0.5
    assert first_weight(script(tmp_path, 3, accept=True, wrap=server(momentum=0.5)).model) == [43]


@pytest.mark.slow
def test_accepting_one_change_keeps_the_rate_that_a_callback_has_set(tmp_path):
    halve = [keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)]
    script(tmp_path, callbacks=halve)
    fed = script(tmp_path, 2, accept=True, callbacks=halve, batch_size=4)
    assert float(fed.model.optimizer.learning_rate) == 1 / 16


def test_a_change_that_would_lose_local_weights_is_never_accepted(tmp_path):
    def run(is_local):
        model = line()
        fed = kf.FederatedModel.from_keras(model, local_weights=model.layers[:is_local], jit_compile=False)
        fed.fit({"a": towards(1)}, callbacks=[Checkpoint(tmp_path, accept_changes=True)], **QUIET)

    run(True)
    with pytest.raises(CheckpointError, match="local weights would be lost"):
        run(False)


def day(fed, folder, target, *more, **settings):
    fed.fit([towards(target)], rounds=2, callbacks=[Checkpoint(folder / "run", **settings), *more], **QUIET)
    return fed


def test_a_folder_that_is_ahead_does_not_replace_a_loaded_run(tmp_path):
    good = tmp_path / "good.kfed"
    day(kf.FederatedModel.from_keras(line(), jit_compile=False), tmp_path, 64).save(good)
    day(load(good), tmp_path, -1000)
    with pytest.raises(CheckpointError, match=r"ahead of the run .* it has 4 rounds, and the loaded run 2"):
        day(load(good), tmp_path, 64)
    assert first_weight(day(load(good), tmp_path, 64, accept_changes=True).model) == [60]
    assert first_weight(load(tmp_path / "run").model) == [60]
    assert first_weight(load(tmp_path / "run/set-aside-1").model) == [-738]


def test_a_script_that_loads_a_run_resumes_after_a_crash_but_not_in_another_runs_folder(tmp_path):
    def crash(index, _):
        if index == 2:
            raise KeyboardInterrupt

    good = tmp_path / "good.kfed"
    script(tmp_path / "first").save(good)
    with pytest.raises(KeyboardInterrupt):
        day(load(good), tmp_path, 64, keras.callbacks.LambdaCallback(on_epoch_begin=crash))
    with pytest.raises(CheckpointError, match="ahead of the run that was loaded"):  # other data: a step back
        day(load(good), tmp_path, 0)
    assert first_weight(day(load(good), tmp_path, 64).model) == [56]
    for other in script(tmp_path / "other", 5), load(tmp_path / "other"):
        with pytest.raises(CheckpointError, match="is of another run: its id is"):
            day(other, tmp_path, 64, accept_changes=True)


def test_a_model_given_to_load_keeps_what_its_maker_has_changed(tmp_path):
    def next_weight(model):
        fed = load(tmp_path, model=model)
        fed.fit([towards(64)], **QUIET)
        return first_weight(fed.model)[0]

    script(tmp_path, callbacks=[keras.callbacks.LearningRateScheduler(lambda _: 0.125)])  # to 16
    assert next_weight(line()) == 28  # nothing has been changed, so the rate is the callback's
    assert next_weight(line(0.5)) == 64
    assert next_weight(line(loss="mae")) == 16.125
    with pytest.raises(CheckpointError, match="activation` was 'linear' and is now 'relu'"):
        load(tmp_path, model=line(activation="relu"))


def test_the_compile_settings_of_from_keras_outlast_loading_into_the_same_model(tmp_path):
    kf.FederatedModel.from_keras(scalar(), loss="mae", client_optimizer=sgd(2.0)).save(tmp_path / "a.kfed")
    fed = load(tmp_path / "a.kfed", model=scalar())
    fed.fit([towards(9)], **QUIET)
    assert first_weight(fed.model) == [2]


@pytest.mark.slow
def test_clients_that_are_drawn_anew_each_time_are_no_change(tmp_path):
    clients = kf.Clients.from_function([0], lambda _: towards(np.random.default_rng().normal()))
    assert [script(tmp_path, rounds, clients=clients).round for rounds in (1, 2)] == [1, 2]


def test_settings_that_code_reads_from_outside_are_compared_but_not_what_it_writes(tmp_path):
    calls, log = 0, []

    def run(rate=0.25, factor=1, rates=(0.0,), weight=1.0, power=2):
        args, config, extra, weights = (
            argparse.Namespace(rate=rate),
            {"factor": factor},
            list(rates),
            np.array([weight]),
        )

        class Loss(keras.losses.Loss):
            exponent = power

            def call(self, y, predicted):
                return (y - predicted) ** self.exponent * float(weights[0])

        def sample(_, ids):
            nonlocal calls
            calls += 1
            log.append(0.5)
            return ids

        scheduler = keras.callbacks.LearningRateScheduler(lambda _: args.rate * config["factor"] + extra[0])
        return script(tmp_path, model={"loss": Loss()}, callbacks=[scheduler], client_sampler=sample)

    assert run().run_id == run().run_id
    for change, name in [
        ({"rate": 0.5}, "args.rate"),
        ({"factor": 2}, "config.factor"),
        ({"rates": [0.5]}, "extra.0"),
        ({"weight": 2.0}, "weights"),
        ({"power": 4}, "exponent"),
    ]:
        with pytest.raises(CheckpointError, match=f"{name}`"):
            run(**change)


@pytest.mark.slow
def test_what_a_callback_changed_in_a_finished_fit_is_no_change_of_the_script(tmp_path):
    def run(rounds):
        factor, model = 1.0, scalar(sgd(0.25))

        def begin(index, _):
            nonlocal factor
            factor = 1 / (index + 1)
            model.optimizer.weight_decay = (model.optimizer.weight_decay or 0) + 0.25

        model.optimizer.weight_decay = 0.25
        fed = kf.FederatedModel.from_keras(model, loss=lambda y, p: factor * (y - p) ** 2, jit_compile=False)
        for count in 2, rounds:
            callbacks = [Checkpoint(tmp_path), keras.callbacks.LambdaCallback(on_epoch_begin=begin)]
            fed.fit([towards(64)], rounds=count, callbacks=callbacks, **QUIET)
        return first_weight(model)

    weight = 0
    for n in 1, 2, 3, 4:
        weight += (64 - weight) / (2 * n) - weight * (n + 1) / 16
    run(1)
    assert run(2) == pytest.approx([weight])


@pytest.mark.slow
def test_fewer_rounds_than_the_folder_has_do_not_give_its_weights(tmp_path):
    script(tmp_path, 3)
    with pytest.raises(CheckpointError, match="it has 3 rounds, and `rounds` asks for 2"):
        script(tmp_path, 2)
    assert first_weight(script(tmp_path, 2, accept=True).model) == [48] and load(tmp_path / "set-aside-1").round == 3


@pytest.mark.slow
def test_a_run_that_stopped_early_goes_on_once_a_change_is_accepted(tmp_path):
    def run(patience, accept=False):
        stop = keras.callbacks.EarlyStopping("loss", mode="max", patience=patience)
        return script(tmp_path, 4, accept, callbacks=[stop]).round

    assert run(1) == run(1) == 2
    with pytest.raises(CheckpointError, match="patience` was 1 and is now 9"):
        run(9)
    assert run(9, accept=True) == 4


def test_a_folder_serves_one_fit_at_a_time(tmp_path):
    second = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: script(tmp_path))
    with pytest.raises(CheckpointError, match="Another fit is saving into"):
        script(tmp_path, callbacks=[second])
    assert script(tmp_path).round == 1


def test_a_callable_that_counts_is_state_that_cannot_be_stored(tmp_path):
    class Count:
        def __init__(self):
            self.calls = 0

        def __call__(self):
            self.calls += 1

    class Holding(kf.aggregation.Mean):
        pass

    for held in Count(), keras.metrics.Mean():
        rule = Holding()
        rule.held = held
        with pytest.raises(CheckpointError, match=r"cannot store Holding.held"):
            script(tmp_path, wrap={"aggregation": rule})


def test_an_older_checkpoint_is_compared_by_its_configs(tmp_path):
    name = f"format-2-keras-{keras.__version__[0]}-private.kfed"
    shutil.copy(FIXTURES / name, tmp_path / "round-000002.kfed")

    def run(rate=None, *callbacks):
        fed, clients, fit = runs.private()
        if rate:
            fed.model.optimizer.learning_rate = rate
        fed.fit(clients, rounds=2, callbacks=[Checkpoint(tmp_path), *callbacks], **QUIET, **fit)
        return fed.model

    stored = float(run().optimizer.learning_rate)
    with pytest.raises(CheckpointError, match=r"`client_optimizer.learning_rate` was .* and is now 8.0"):
        run(8.0)
    model = run(8.0, keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2))  # which may have lowered it
    assert float(model.optimizer.learning_rate) == stored and load(tmp_path, model=model).round == 2
    model.optimizer.learning_rate = 8.0
    with pytest.raises(CheckpointError, match="optimizer differs from the stored one"):
        load(tmp_path, model=model)


def test_an_older_checkpoint_takes_the_model_as_it_was_made_but_no_other_layer():
    make = runs.dropout_schedule_and_server_adam
    path = FIXTURES / f"format-1-keras-{keras.__version__[0]}-{make.__name__}.kfed"
    model = make()[0].model
    assert load(path, model=model).round == 2
    next(layer for layer in model.layers if hasattr(layer, "epsilon")).epsilon = 0.5
    if archive.read(path)["keras"] == keras.__version__:  # other releases write layers differently
        with pytest.raises(CheckpointError, match=r"epsilon` was 0.001 and is now 0.5"):
            load(path, model=model)
