"""`save` and `load`."""

import datetime
import importlib.util
import json
import pathlib
import shutil
import uuid

import keras
import numpy as np
import pandas as pd
import pytest

import keras_fed as kf
from keras_fed.errors import ArgumentError, CheckpointError, ModelError
from keras_fed.keras_internals import KERAS3
from tests import methods, processes, reference
from tests.frameworks import BACKEND, only_on, tf
from tests.models import QUIET, compiled, first_weight, id_clients, lookup, pair, pooled, scalar, sgd, towards
from tests.saving import runs

FIXTURES = pathlib.Path(__file__).parents[1] / "fixtures"

# Keras 2 has stored files and code paths of its own, and CI runs only the default tier there.
SLOW_ON_KERAS_3 = [pytest.mark.slow] * KERAS3


def stored(version, makers, in_default_tier):
    here = [make for make in makers if make not in runs.NOT_HERE]
    return [pytest.param(version, make, marks=[] if make is in_default_tier else SLOW_ON_KERAS_3) for make in here]


def two_more(fed, clients, fit):
    history = fed.fit(clients, rounds=2, validation_data=clients, verbose=0, **fit)
    return json.dumps([history.epoch, history.history, [w.tobytes().hex() for w in reference.weights(fed.model)]])


def resume_all(folder):
    for make in runs.HERE:
        print(two_more(runs.load(make, f"{folder}/{make.__name__}.kfed"), *make()[1:]))


@pytest.mark.slow
def test_four_rounds_equal_two_and_two_more_in_a_new_process(tmp_path):
    expected = []
    for make in runs.HERE:
        fed, clients, fit = make()
        fed.fit(clients, rounds=2, verbose=0, **fit)
        fed.save(tmp_path / f"{make.__name__}.kfed")
        expected.append(two_more(fed, clients, fit))
    for ledger in tmp_path.glob("privacy-*.json"):  # with it, epsilon would count the two rounds twice
        ledger.unlink()
    assert processes.run(resume_all, tmp_path).splitlines() == expected


def opened(version, make, folder=FIXTURES):
    """The files are of two rounds of each run, and are never written again. Also runs the next round."""
    name = f"format-{version}-keras-{keras.__version__[0]}"
    expected = json.loads((FIXTURES / f"{name}.json").read_text())[make.__name__]
    fed, clients = runs.load(make, folder / f"{name}-{make.__name__}.kfed"), make()[1]
    assert fed.round == 2 and [entry.rule for entry in fed.plan] == expected["rules"]
    assert fed.evaluate(clients, verbose=0)["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    fed.history = fed.fit(clients, verbose=0, **make()[2]).history
    loss = fed.evaluate(clients, verbose=0)["loss"]
    if BACKEND != "tensorflow" and make in runs.WITH_DROPOUT:  # the stored loss is that after TensorFlow's draws
        assert np.isfinite(loss) and loss != pytest.approx(expected["loss"], rel=1e-5)
        return fed, loss, loss
    return fed, loss, expected["next"]


@pytest.mark.parametrize(
    "version, make",
    stored(1, [make for make in runs.OF_FORMAT_1 if make is not runs.private], runs.sparse_input)
    + stored(2, runs.OF_FORMAT_2, runs.private),
)
def test_stored_checkpoints_open_and_go_on_as_they_would_have(version, make):
    _, loss, expected = opened(version, make)
    assert loss == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("version, make", stored(3, runs.OF_FORMAT_3, runs.secure))
def test_checkpoints_of_format_3_go_on_with_the_records_beside_them(tmp_path, version, make):
    shutil.copytree(FIXTURES / f"format-3-keras-{keras.__version__[0]}", tmp_path / "copy")  # the run writes into those
    _, loss, expected = opened(version, make, tmp_path / "copy")
    assert loss == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("make", runs.NOT_HERE)
def test_a_stored_model_that_needs_tensorflow_says_so(make):
    if make is runs.adapted and importlib.util.find_spec("tensorflow"):
        pytest.skip("Keras can make a lookup here")
    with pytest.raises(kf.Error, match=r"StringLookup requires TensorFlow|sparse.*KERAS_BACKEND=tensorflow"):
        runs.load(make, FIXTURES / f"format-1-keras-3-{make.__name__}.kfed")


def test_a_private_checkpoint_of_format_1_keeps_its_epsilon_and_never_repeats_its_noise():
    import dp_accounting as dp

    (fed, loss, with_stored_key), (_, again, _) = opened(1, runs.private), opened(1, runs.private)
    accountant = dp.rdp.RdpAccountant()
    accountant.compose(dp.PoissonSampledDpEvent(2 / 3, dp.GaussianDpEvent(1.0)), 3)
    assert fed.history["epsilon"] == pytest.approx([accountant.get_epsilon(1e-3)])
    assert len({loss, again, with_stored_key}) == 3


def test_load_asks_by_name_for_an_algorithm_or_transform_of_ones_own(tmp_path):
    options = {"algorithm": methods.FedDyn(0.25), "update_transforms": [lambda update, _: update * 2]}
    kf.FederatedModel.from_keras(scalar(), **options).save(tmp_path / "a.kfed")
    objects = {}
    for message, more in [
        (r"uses your FedDyn. Pass custom_objects=\{'FedDyn': FedDyn\}", {"FedDyn": methods.FedDyn}),
        ("a lambda as a transform", {"update_transforms": options["update_transforms"]}),
    ]:
        with pytest.raises(CheckpointError, match=message):
            kf.FederatedModel.load(tmp_path / "a.kfed", custom_objects=objects)
        objects |= more
    fed = kf.FederatedModel.load(tmp_path / "a.kfed", custom_objects=objects)
    fed.fit([towards(1)], **QUIET)
    assert first_weight(fed.model) == [4]  # a change of 1, doubled by the transform and again by FedDyn


def test_the_same_unnamed_model_built_again_takes_the_checkpoint(tmp_path):
    def build():
        return keras.Sequential(
            [keras.layers.Embedding(30, 2), keras.layers.GlobalMaxPooling1D(), keras.layers.Dense(1)]
        )

    first = build()
    fed = kf.FederatedModel.from_keras(
        first, loss="mse", client_optimizer=sgd(0.3), aggregation={first.layers[0]: "sum"}
    )
    fed.fit(id_clients(), **QUIET)
    first.layers[2].trainable = False
    first.optimizer.learning_rate.assign(0.25)
    fed.save(tmp_path / "a.kfed")
    again = kf.FederatedModel.load(tmp_path / "a.kfed", model=build())
    assert again.model.layers[0].name != first.layers[0].name and float(again.model.optimizer.learning_rate) == 0.25
    assert [entry.rule for entry in again.plan] == ["sum", "frozen", "frozen"]
    reference.assert_same_bits(reference.weights(again.model), reference.weights(first))


@only_on("tensorflow")
def test_a_given_model_gets_the_vocabulary_that_its_rows_belong_to(tmp_path):
    fed, ((x, _),), _ = runs.adapted()
    fed.save(tmp_path / "a.kfed")
    other = runs.adapted(["ü", "ü", "ü", "a", "a", "b\n"])[0].model
    np.testing.assert_array_equal(kf.FederatedModel.load(tmp_path / "a.kfed", model=other).predict(x), fed.predict(x))


def test_epsilon_goes_on_from_where_it_was(tmp_path):
    import dp_accounting as dp

    clients = [towards(1)] * 100
    fed = kf.FederatedModel.from_keras(scalar(), privacy=kf.privacy.GaussianDP(1.0, 1.5, 1e-5))
    fed.fit(clients, rounds=25, clients_per_round=0.1, verbose=0)
    fed.save(tmp_path / "a.kfed")
    history = kf.FederatedModel.load(tmp_path / "a.kfed").fit(clients, rounds=25, clients_per_round=0.1, verbose=0)
    accountant = dp.rdp.RdpAccountant()
    accountant.compose(dp.PoissonSampledDpEvent(0.1, dp.GaussianDpEvent(1.5)), 50)
    assert history.history["epsilon"][-1] == pytest.approx(accountant.get_epsilon(1e-5))
    assert (tmp_path / "a.kfed").stat().st_mode & 0o077 == 0


def test_client_ids_keep_their_types(tmp_path):
    ids = [
        "7",
        7,
        2.5,
        b"7",
        (1, "a"),
        datetime.date(2020, 1, 2),
        pd.Timestamp("2020-01-03", tz="UTC"),
        uuid.UUID(int=5),
    ]
    clients = {client: pair([1], [i]) for i, client in enumerate(ids)}
    fed = kf.FederatedModel.from_keras(lookup(), local_weights="table")
    fed.fit(clients, **QUIET)
    fed.save(tmp_path / "a.kfed")
    assert kf.FederatedModel.load(tmp_path / "a.kfed").evaluate(clients, verbose=0)["loss"] == 0
    fed.fit({object: pair([1], [1])}, **QUIET)
    with pytest.raises(ArgumentError, match=r"the id <class 'object'> is a type"):
        fed.save(tmp_path / "a.kfed")


def test_what_has_no_config_is_saved_all_the_same_and_asked_for_by_name(tmp_path):
    class Halving(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.5

    class Scaled(kf.aggregation.Rule):
        tables_only = False

        def __init__(self, scale):
            super().__init__()
            self.scale = scale

        def aggregate(self, rows, values, weight):
            return rows, self.scale(values)

    def build():
        layers = [keras.Input((1,)), keras.layers.Lambda(lambda x: x), keras.layers.Dense(1, None, False, "zeros")]
        return keras.Sequential(layers)

    def loss(model):
        return compiled(model, sgd(0.5), loss=lambda y, p: (y - p) ** 2)

    path = tmp_path / "a.kfed"
    fed = kf.FederatedModel.from_keras(loss(build()), server_optimizer=sgd(Halving()), aggregation=Scaled(np.negative))
    fed.fit([towards(4)], **QUIET)
    fed.save(path)
    objects = {}
    for model, message, more in [
        (None, "holds a lambda.*`model=`", {}),
        (build(), "`loss` by itself.*compiled with it", {}),
        (loss(build()), r"attributes \['scale'\].*Scaled\(...\)", {"Scaled": Scaled(np.negative)}),
        (loss(build()), "server's optimizer.*no config", {"server_optimizer": sgd(Halving())}),
    ]:
        with pytest.raises(CheckpointError, match=message):
            kf.FederatedModel.load(path, model=model, custom_objects=objects)
        objects |= more
    again = kf.FederatedModel.load(path, model=loss(build()), custom_objects=objects)
    again.fit([towards(4)], **QUIET)
    assert first_weight(fed.model) == [-2] and first_weight(again.model) == [-5]


def test_a_loss_whose_config_forgets_its_arguments_is_not_made_with_the_defaults(tmp_path):
    class Scaled(keras.losses.Loss):
        def __init__(self, factor=1, **settings):
            super().__init__(**settings)
            self.factor = factor

        def call(self, y, predicted):
            return self.factor * (y - predicted) ** 2

    kf.FederatedModel.from_keras(scalar(loss=Scaled(3))).save(tmp_path / "a.kfed")
    with pytest.raises(CheckpointError, match=r"Scaled has no get_config\(\) that gives its arguments \['factor'\]"):
        kf.FederatedModel.load(tmp_path / "a.kfed", custom_objects={"Scaled": Scaled})
    fed = kf.FederatedModel.load(tmp_path / "a.kfed", model=scalar(loss=Scaled(3)), custom_objects={"Scaled": Scaled})
    assert fed.evaluate([towards(2)], verbose=0)["loss"] == 12


def test_tf_idf_is_trained_and_kept(tmp_path):
    texts = tf.constant([["a b"], ["b c b"], ["b"]])
    vectors = keras.layers.TextVectorization(output_mode="tf_idf")
    vectors.adapt(texts)
    fed = kf.FederatedModel.from_keras(
        compiled(keras.Sequential([keras.Input((1,), dtype="string"), vectors, keras.layers.Dense(1)]))
    )
    fed.fit([(texts, np.arange(3.0))], **QUIET)
    fed.save(tmp_path / "a.kfed")
    np.testing.assert_array_equal(kf.FederatedModel.load(tmp_path / "a.kfed").predict(texts), fed.predict(texts))


@pytest.fixture(scope="module")
def one_round(tmp_path_factory):
    fed = kf.FederatedModel.from_keras(pooled())
    fed.fit(id_clients(), **QUIET)
    fed.save(path := tmp_path_factory.mktemp("one_round") / "a.kfed")
    return path


@pytest.mark.parametrize(
    "other, message",
    [
        (lambda: pooled(rows=31), r"other shapes.*\(31, 4\).*\(30, 4\)"),
        (lambda: keras.Sequential([*pooled().layers, keras.layers.Dense(1)]), "it has 5 weights, and the checkpoint 3"),
    ],
)
def test_a_model_of_other_shapes_is_refused_and_left_as_it_was(one_round, other, message):
    model = other()
    model(id_clients()[0][0])
    before, optimizer = reference.weights(model), getattr(model, "optimizer", None)
    with pytest.raises(CheckpointError, match=message):
        kf.FederatedModel.load(one_round, model=model)
    reference.assert_same_bits(reference.weights(model), before)
    assert getattr(model, "optimizer", None) is optimizer


def test_paths_that_cannot_be_meant_are_refused(tmp_path):
    fed = kf.FederatedModel.from_keras(scalar())
    for path, message in (tmp_path, "is a folder"), (tmp_path / "m.keras", "model.save"), ("gs://b/a", "local or"):
        with pytest.raises(ArgumentError, match=message):
            fed.save(path)
    with pytest.raises(FileNotFoundError, match="no checkpoint at"):
        kf.FederatedModel.load(tmp_path)
    with pytest.raises(ModelError, match="no weights to save yet"):
        kf.FederatedModel.from_keras(runs.Factors(2), loss="mse").save(tmp_path / "a.kfed")
    fed.model.save(tmp_path / "m.keras")
    with pytest.raises(CheckpointError, match=r"keras.models.load_model"):
        kf.FederatedModel.load(tmp_path / "m.keras")
