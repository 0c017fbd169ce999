"""A standing site, from its file to its final models."""

import concurrent.futures
import json
import logging
import subprocess
import sys

import keras
import numpy as np
import pandas as pd
import pytest

import keras_fed as kf
from keras_fed import cli
from keras_fed.engines.http.protocol import offers
from keras_fed.errors import ClientWarning, RoundError
from tests import reference
from tests.engines.http.sites import Study, as_client, patients, risk, until
from tests.frameworks import only_on
from tests.models import QUIET, compiled, keras3_only, sgd
from tests.tiers import quick

pytestmark = keras3_only
FRAMES = {"a": patients(40, 1), "b": patients(60, 2)}


@pytest.fixture
def study(tmp_path):
    return Study(tmp_path)


@pytest.fixture
def pool():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        yield pool


def expected(model, frames, *names, rounds=1):
    """Plain Keras's FedAvg from the model's weights."""
    copy = keras.models.clone_model(model)
    copy.compile(sgd(0.5), "binary_crossentropy")
    copy.set_weights(model.get_weights())
    return reference.fedavg(copy, [as_client(frame, *names) for frame in frames], lambda: sgd(0.5), rounds)


def test_sites_train_two_models_and_keep_each(study):
    for name, frame in FRAMES.items():
        study.add(name, frame)
    with study.serving("a", "b") as store:
        models = {"small": risk(), "wide/../x": risk("age", "dose", "ward", hidden=[keras.layers.Dense(3, "tanh")])}
        wanted = [expected(model, FRAMES.values(), *model.input, rounds=2) for model in models.values()]
        runs = {name: kf.FederatedModel.from_keras(model, engine=store, name=name) for name, model in models.items()}
        for fed in runs.values():
            fed.fit(store.clients(), rounds=2, **QUIET)
        table = kf.cross_evaluate(runs, store.clients())
    for (name, model), folder, weights in zip(models.items(), ["small", "wide____x"], wanted, strict=True):
        reference.assert_close(model.get_weights(), weights)
        for site, frame in FRAMES.items():
            reference.assert_same_bits(study.model(site, folder).get_weights(), model.get_weights())
            loss = model.evaluate(*as_client(frame, *model.input), batch_size=100, verbose=0)
            assert table.loc[(name, site)].tolist() == pytest.approx([loss, len(frame)], rel=1e-5)
        audit = pd.read_json(study.folder / "a/state/runs" / folder / "audit.jsonl", lines=True)
        assert set(audit.run_name) == {name} and list(audit.kind[audit.request == "result"]) == [
            *["train"] * 2,
            "evaluate",
        ]


def test_a_run_waits_for_an_approval_that_covers_just_that_description(study, pool, capsys):
    file = study.add("a", FRAMES["a"], top="")

    def fit(store, **settings):
        keras.backend.clear_session()  # as when the script is run again
        fed = kf.FederatedModel.from_keras(risk(), engine=store, name="first\x1b[2J", **settings)
        return fed, pool.submit(fed.fit, store.clients(), **QUIET)

    with study.serving("a") as store:
        fed, fitting = fit(store)
        until(lambda: store.status().state["a"] == "waiting")
        assert cli.main(["approve", str(file)]) == 0 and not fitting.done() and fed.round == 0
        listed = capsys.readouterr().out
        assert "Reads:               age, dose\n" in listed and "Predicts:            died" in listed
        assert "head  " in listed and "FedAvg()" in listed and "\x1b" not in listed and "with 3 weights" in listed
        assert cli.main(["approve", str(file), "first\x1b[2J"]) == 0
        assert fitting.result(60).history["num_examples"] == [40]
        assert fit(store)[1].result(60).history["num_clients"] == [1]

        _, fitting = fit(store, algorithm=kf.algorithms.FedProx(0.1))
        (request,) = until(study.approvals("a").waiting)
        assert "FedProx(mu=0.1)" in request.text and not fitting.done()
        assert cli.main(["approve", str(file), request.code, "--reject"]) == 0
        with pytest.raises(RoundError, match="has rejected the run"):
            fitting.result(60)
        assert store.status().loc["a", ["state", "approval"]].tolist() == ["declined", "declined"]
    folder = study.folder / "a/state/runs/first__2J"
    assert len(list(folder.glob("model*.keras"))) == 2  # the second run has the first one's name


def test_a_name_that_stands_for_two_descriptions_is_not_approved(study, capsys):
    file, approvals = study.add("a", FRAMES["a"], top=""), study.approvals("a")
    for code in "11", "22":
        approvals.ask(code, "run", "text", waits=True)
    assert cli.main(["approve", str(file), "run"]) == cli.main(["approve", str(file), "rum"]) == 1
    assert "11, 22" in (errors := capsys.readouterr().err) and "Did you mean 'run'" in errors
    (study.folder / "a/state/approvals/11.decision").write_text('{"format": 1, "approved": tr')
    assert len(approvals.waiting()) == 2


def test_a_task_that_differs_from_its_offer_is_declined(study, monkeypatch):
    study.add("a", FRAMES["a"])
    with study.serving("a") as store:
        fed = kf.FederatedModel.from_keras(risk(), engine=store)
        offer = fed._server.runner.offer()
        monkeypatch.setattr(offers.OfferWriter, "offer", lambda *_: offer)
        fed.model.compile(sgd(clipnorm=1.0), "binary_crossentropy")
        with pytest.raises(RoundError, match="another `optimizer` than the run that the site has approved"):
            fed.fit(store.clients(), **QUIET)


def test_a_site_with_a_gap_says_where_and_takes_part_once_it_is_filled(study, caplog):
    caplog.set_level(logging.INFO, "keras_fed.site")
    with_gaps = FRAMES["a"].assign(dose=FRAMES["a"].dose.mask(np.arange(40) < 3), ward=np.nan)
    study.add("a", with_gaps), study.add("b", FRAMES["b"])
    with study.serving("a", "b") as store:
        fed = kf.FederatedModel.from_keras(risk(), engine=store)
        with pytest.warns(ClientWarning, match="client 'a' .*has gaps in the column 'dose'\\)"):
            assert fed.fit(store.clients(), **QUIET).history["num_examples"] == [60]
        assert "There are 3 in 'dose'" in caplog.text
        study.write("a", with_gaps.dropna(subset="dose"))
        until(lambda: store.status().approval["a"] == "approved")
        assert fed.fit(store.clients(), **QUIET).history["num_examples"] == [97]


def test_a_changed_file_counts_from_the_next_run_and_keeps_its_split(study):
    frame = patients(100, 3)
    study.add("a", frame[:60], data="validation = 0.25")

    def sizes(fed, store):
        history = fed.fit(store.clients(), validation_data=store.clients(validation=True), **QUIET).history
        return history["num_examples"] + history["val_num_examples"]

    with study.serving("a") as store:
        first = kf.FederatedModel.from_keras(risk(), engine=store)
        assert sizes(first, store) == [44, 16]
        held_out = study.sites["a"]._data().held_out
        study.write("a", frame)
        assert sizes(first, store) == [44, 16]
    with study.serving("a") as store:
        assert sizes(kf.FederatedModel.from_keras(risk(), engine=store), store) == [74, 26]
        assert (study.sites["a"]._data().held_out[:60] == held_out).all()


def test_a_late_site_holds_nothing_up_and_joins_once_it_approves(study):
    study.add("a", FRAMES["a"]), study.add("b", FRAMES["b"], top="")
    with study.serving("a") as store:
        fed = kf.FederatedModel.from_keras(risk(), engine=store, name="run")
        fed.fit(store.clients(), **QUIET)
        study.start("b")
        with pytest.warns(ClientWarning, match="'b' .*yet to approve"):
            assert fed.fit(store.clients(wait_for=2, verbose=0), **QUIET).history["num_clients"] == [1]
        study.approvals("b").decide("run", True)
        until(lambda: store.status().approval["b"] == "approved")
        assert fed.fit(store.clients(), **QUIET).history["num_clients"] == [2]
    reference.assert_same_bits(study.model("b", "run").get_weights(), fed.model.get_weights())


def test_a_run_begins_without_an_undecided_site_after_the_deadline_and_gives_it_no_model(study):
    study.add("a", FRAMES["a"]), study.add("b", FRAMES["b"], top="")
    with study.serving("a", "b", approval_deadline=0) as store, pytest.warns(ClientWarning, match="yet to approve"):
        kf.FederatedModel.from_keras(risk(), engine=store, name="run").fit(store.clients(), **QUIET)
    assert [path.parts[-5] for path in study.folder.glob("*/state/runs/run/model.keras")] == ["a"]


def test_a_sites_own_run_is_offered_and_given_to_no_other(study):
    study.add("a", FRAMES["a"]), study.add("b", FRAMES["b"])
    with study.serving("a", "b") as store:
        own = store.clients().filter(lambda site, _: site == "a")
        kf.FederatedModel.from_keras(risk(), engine=store, name="own").fit(own, **QUIET)
    assert (study.folder / "a/state/runs/own/model.keras").exists() and not study.approvals("b").requests()
    assert not (study.folder / "b/state/runs").exists()


def test_a_run_that_goes_on_to_further_sites_waits_for_them(study, pool):
    study.add("a", FRAMES["a"]), study.add("b", FRAMES["b"], top="")
    with study.serving("a", "b") as store:
        fed = kf.FederatedModel.from_keras(risk(), engine=store, name="own")
        fed.fit(store.clients().filter(lambda site, _: site == "a"), **QUIET)
        evaluating = pool.submit(fed.evaluate, store.clients(), verbose=0)
        until(lambda: store.status().state["b"] == "waiting")
        study.approvals("b").decide("own", True)
        assert evaluating.result(60)["num_examples"] == 100
    assert not (study.folder / "b/state/runs/own/model.keras").exists()


def test_a_final_model_outlasts_what_changes_after_its_fit_and_says_its_order_of_columns(study):
    study.add("a", FRAMES["a"]), study.add("b", FRAMES["b"].iloc[:, ::-1], top="")
    model = compiled(keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)]))
    with study.serving("a", "b") as store, concurrent.futures.ThreadPoolExecutor(1) as pool:
        fed = kf.FederatedModel.from_keras(model, engine=store, name="run")
        fitting = pool.submit(fed.fit, store.clients(), **QUIET)
        study.approvals("b").decide(until(study.approvals("b").waiting)[0].code, True)
        fitting.result(60)
        loss = fed.evaluate_clients(store.clients()).loss["b"]
        study.write("b", FRAMES["b"][["dose", "died", "ward", "age"]])
        model.trainable = False
    order = json.loads((study.folder / "b/state/runs/run/run.json").read_text())["column_order"]["x"]
    saved = study.model("b", "run")
    assert saved.evaluate(
        FRAMES["b"][order].values, FRAMES["b"].died.values, batch_size=99, verbose=0
    ) == pytest.approx(loss, 1e-5)


def test_each_fork_of_a_run_goes_to_its_own_site(study):
    study.add("a", FRAMES["a"]), study.add("b", FRAMES["b"])
    with study.serving("a", "b") as store:
        (base := kf.FederatedModel.from_keras(risk(), engine=store, name="run")).fit(store.clients(), **QUIET)
        base.save(study.folder / "base.kfed")
        forks = {site: kf.FederatedModel.load(study.folder / "base.kfed", engine=store) for site in FRAMES}
        for site, fed in forks.items():
            fed.fit(store.clients().filter(lambda name, _, site=site: name == site), **QUIET)
    for site, fed in forks.items():
        reference.assert_same_bits(study.model(site, "run").get_weights(), fed.model.get_weights())
        (earlier,) = (study.folder / site).glob("state/runs/run/model-*.keras")
        reference.assert_same_bits(keras.saving.load_model(earlier).get_weights(), base.model.get_weights())


def test_a_run_whose_weights_another_has_trained_is_not_handed_out(study):
    study.add("a", FRAMES["a"]), study.add("b", FRAMES["b"])
    with study.serving("a", "b") as store, pytest.warns(ClientWarning, match="no model of the run 'a'"):
        model = risk()
        for site in FRAMES:
            own = store.clients().filter(lambda name, _, site=site: name == site)
            kf.FederatedModel.from_keras(model, engine=store, name=site).fit(own, **QUIET)
    assert [path.parts[-5] for path in study.folder.glob("*/state/runs/*/model.keras")] == ["b"]


@pytest.mark.parametrize("nest", quick([list, dict], list))
def test_outputs_get_the_labels_that_they_are_named_after(study, nest):
    file = study.add("a", frame := FRAMES["a"].assign(sick=5), data="validation = 0.1")
    file.write_text(file.read_text().replace('"died"', '["sick", "died"]'))
    age = keras.Input((1,), name="age")
    outputs = {name: keras.layers.Dense(1, kernel_initializer="zeros", name=name)(age) for name in ("died", "sick")}
    model = keras.Model(age, outputs if nest is dict else list(outputs.values()))
    model.compile(
        "sgd",
        dict.fromkeys(outputs, "mse") if nest is dict else ["mse"] * 2,
        loss_weights={"died": 1, "sick": 2} if nest is dict else [1, 2],
    )
    with study.serving("a") as store:
        fed, rows = kf.FederatedModel.from_keras(model, engine=store), ~study.sites["a"]._data().held_out
        assert fed.evaluate(store.clients(), verbose=0)["loss"] == pytest.approx(frame.died[rows].mean() + 50)
        with pytest.raises(kf.Error, match="No worker has validation data"):  # four rows are too few
            fed.evaluate(store.clients(validation=True))
        with pytest.raises(RoundError, match="outputs do not go with the site's labels"):
            kf.FederatedModel.from_keras(risk(), engine=store).fit(store.clients(), **QUIET)


def doubled():
    return risk(hidden=[keras.layers.Lambda(lambda x: 2 * x, output_shape=(2,))])


BUILDERS = {"risk": doubled}


def test_a_model_with_code_needs_a_builder_at_the_site(study):
    study.add("a", FRAMES["a"], top='approve = "stock"\nmodels = "tests.engines.http.site.test_service:BUILDERS"')
    study.add("b", FRAMES["b"])
    with study.serving("a", "b") as store:
        fed = kf.FederatedModel.from_keras(doubled(), engine=store, name="run")
        with pytest.warns(ClientWarning, match="'b' .*it has 'Lambda', which is not on the list.*`models`"):
            assert fed.fit(store.clients(), **QUIET).history["num_examples"] == [40]
    assert (study.folder / "a/state/runs/run/model.keras").exists()


def test_a_site_that_lacks_a_column_says_which(study):
    study.add("a", FRAMES["a"], data='columns = ["age", "ward"]')
    with study.serving("a") as store, pytest.raises(RoundError, match="it has no column 'dose'"):
        kf.FederatedModel.from_keras(risk(), engine=store).fit(store.clients(), **QUIET)


def sequential():
    layers = [keras.layers.Normalization(), keras.layers.Dense(2, name="own"), keras.layers.Dense(1, "sigmoid")]
    model = keras.Sequential(layers)
    model.compile(keras.optimizers.Adam(0.1), keras.losses.binary_crossentropy, metrics=[keras.metrics.AUC(name="auc")])
    return model


def with_words():
    inputs = {"age": keras.Input((1,), name="age"), "unit": keras.Input((1,), dtype="string", name="unit")}
    words = keras.layers.StringLookup(max_tokens=4, output_mode="multi_hot", pad_to_max_tokens=True)(inputs["unit"])
    joined = keras.layers.Concatenate()([keras.layers.Normalization()(inputs["age"]), words])
    model = keras.Model(inputs, keras.layers.Dense(1, "sigmoid", name="own")(joined))
    model.compile(sgd(), "binary_crossentropy")
    return model


RUNS = {
    "unbuilt": (sequential, dict),
    "words": (with_words, dict),
    "local weights": (sequential, lambda: {"local_weights": "own"}),
    "secure": (sequential, lambda: {"secure": kf.privacy.SecureAggregation()}),
    "scaffold": (risk, lambda: {"algorithm": kf.algorithms.Scaffold()}),
    "transforms": (risk, lambda: {"update_transforms": [kf.updates.Clip(0.01), kf.updates.TopK(0.5)]}),
    "private": (risk, lambda: {"privacy": kf.privacy.GaussianDP(0.01, 0.0, 1e-5)}),
}


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(k, marks=[pytest.mark.slow] * (k != "unbuilt") + [only_on("tensorflow")] * (k == "words"))
        for k in RUNS
    ],
)
def test_sites_give_what_a_simulation_gives_after_one_approval(study, kind):
    (build, settings), found = RUNS[kind], []
    frames = {name: f.assign(unit=f.ward.map("w{}".format)) if kind == "words" else f for name, f in FRAMES.items()}
    for name, frame in frames.items():
        study.add(name, frame)
    simulated = {
        name: kf.Clients.from_csv(study.folder / name / "patients.csv", label="died")["patients"] for name in frames
    }
    with study.serving("a", "b") as store:
        for engine, clients in ("local", simulated), (store, store.clients()):
            keras.utils.set_random_seed(0)
            fed = kf.FederatedModel.from_keras(build(), engine=engine, name="run", **settings())
            if build is not risk:
                fed.adapt(clients)
            fed.build(clients)
            reference.set_weights(fed.model, found[0]) if found else found.append(reference.weights(fed.model))
            fed.fit(clients, rounds=2, **QUIET)
            found.append([*reference.weights(fed.model), np.float32(fed.evaluate(clients, verbose=0)["loss"])])
    reference.assert_close(found[2], found[1], 1e-4)
    assert len(study.approvals("a").requests()) == 1
    saved = study.model("a", "run")
    assert np.array_equal(saved.get_weights()[-1], fed.model.get_weights()[-1])


@pytest.mark.slow
def test_the_command_outlasts_a_server_that_dies_and_a_restart_of_its_own(study):
    file = study.add("a", FRAMES["a"])
    model, command = risk(), [sys.executable, "-m", "keras_fed.cli", "site", file]
    start, wanted = model.get_weights(), expected(model, [FRAMES["a"]], rounds=4)

    def script(callback):
        keras.backend.clear_session()
        (model := risk()).set_weights(start)
        with study.store(study=study.folder / "study") as store:
            fed = kf.FederatedModel.from_keras(model, engine=store, name="run")
            callbacks = [kf.callbacks.Checkpoint(study.folder / "run"), keras.callbacks.LambdaCallback(**callback)]
            fed.fit(store.clients(timeout=100, verbose=0), rounds=4, callbacks=callbacks, **QUIET)
        return model

    def restart(index, _):
        if index == 3:
            sites[0].kill()
            sites.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))

    sites = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True)]
    try:
        with pytest.raises(ZeroDivisionError):
            script({"on_epoch_begin": lambda index, _: 1 / (index - 2)})
        reference.assert_close(script({"on_epoch_begin": restart}).get_weights(), wanted)
        assert any("Saved" in line for line in sites[1].stdout) and " Read " in next(sites[1].stdout)  # afresh
        with study.store() as store:
            assert kf.describe(store.clients(timeout=100, verbose=0))["count"].tolist() == [40] * 4
        sites[1].terminate()
        assert sites[1].wait(30) == 0
    finally:
        for site in sites:
            site.kill()
            site.communicate()
    reference.assert_close(study.model("a", "run").get_weights(), wanted)
    (run,) = json.loads((study.folder / "study/runs.json").read_text())
    assert (run["state"], run["round"]) == ("finished", 4)
