"""`fed.adapt` with real workers, who then receive the result."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.errors import ClientWarning, EngineError
from tests import reference
from tests.adaptation.models import HAS_TEXT
from tests.engines.http.stores import Bare, serving
from tests.frameworks import only_on
from tests.models import QUIET, compiled


def wards(names):
    """Returns the names, or their ids on a backend that has no text."""
    return np.array([*names] if HAS_TEXT else [" yzx".find(name) % 5 for name in names])


DATA = {
    "a": ({"ward": wards("xyy"), "age": np.float32([30, 40, 50])}, np.float32([1, 0, 1])),
    "b": ({"ward": wards("yzzy"), "age": np.float32([60, 70, 80, 90])}, np.float32([0, 1, 1, 0])),
}


def functional(activation=None, **lookup):
    ward, age = keras.Input((1,), dtype="string" if HAS_TEXT else "int32", name="ward"), keras.Input((1,), name="age")
    ids = keras.layers.StringLookup(name="wards", **lookup)(ward) if HAS_TEXT else ward
    scaled = keras.layers.Normalization(name="scale")(age)
    bins = keras.layers.Discretization(num_bins=2, output_mode="one_hot", name="bins")(scaled)  # a second pass
    parts = [keras.layers.Flatten()(keras.layers.Embedding(5, 2)(ids)), scaled, keras.layers.Flatten()(bins)]
    output = keras.layers.Dense(1, activation)(keras.layers.Concatenate()(parts))
    return compiled(keras.Model({"ward": ward, "age": age}, output))


class Open(keras.Model):
    """The shape of its kernel depends on the vocabulary."""

    def __init__(self):
        super().__init__()
        self.wards, self.head = keras.layers.StringLookup(output_mode="one_hot", name="wards"), keras.layers.Dense(1)

    def call(self, x):
        return self.head(keras.layers.Flatten()(self.wards(x["ward"])))


def subclassed():
    return compiled(Open())


def words(model):
    """Returns the vocabulary, or on a backend that has no text the boundaries of the bins."""
    return model.get_layer("wards").get_vocabulary() if HAS_TEXT else model.get_layer("bins").bin_boundaries


@pytest.mark.slow
@pytest.mark.parametrize("build", [functional, pytest.param(subclassed, marks=only_on("tensorflow"))])
def test_workers_adapt_a_model_together_and_those_that_come_later_get_the_result(tmp_path, build):
    simulated = kf.FederatedModel.from_keras(build())
    simulated.adapt(DATA)
    simulated.build(DATA)
    start = reference.weights(simulated.model)
    simulated.fit({**DATA, "late": DATA["a"]}, rounds=2, **QUIET)
    with serving(tmp_path, {"a": (build(), DATA["a"], {}), "b": (build, DATA["b"], {})}) as store:
        fed = kf.FederatedModel.from_keras(build(), engine=store)
        fed.adapt(store.clients(2), min_clients=1)
        assert words(fed.model) == (["[UNK]", "y", "z", "x"] if HAS_TEXT else pytest.approx([(55 - 60) / 20]))
        fed.build(store.clients())
        reference.set_weights(fed.model, start)
        late = store.start("late", build(), DATA["a"])
        fed.fit(store.clients(3), rounds=2, **QUIET)
        last = store.start("last", build(), DATA["b"])  # it gets no task at all
    reference.assert_close(reference.weights(fed.model), reference.weights(simulated.model))
    x = {name: column[:, None] for name, column in DATA["b"][0].items()}
    for model in *store.models.values(), late.result(), last.result():
        assert words(model) == words(fed.model)
        assert kf.FederatedModel.from_keras(model).predict(x) == pytest.approx(simulated.predict(x), abs=1e-5)


@pytest.mark.slow
def test_a_server_that_is_loaded_gives_its_vocabularies_to_workers_that_start_afresh(tmp_path):
    first = kf.FederatedModel.from_keras(functional())
    first.adapt(DATA)
    first.fit(DATA, **QUIET)
    first.save(tmp_path / "run.kfed")
    with serving(tmp_path, {client: (functional(), data, {}) for client, data in DATA.items()}) as store:
        other = store.start("other", functional("tanh"), DATA["a"])
        fed = kf.FederatedModel.load(tmp_path / "run.kfed", model=functional(), engine=store)
        with pytest.warns(ClientWarning, match="client 'other'.*activation' is 'tanh'"):
            fed.fit(store.clients(), **QUIET)
    first.fit(DATA, **QUIET)
    reference.assert_close(reference.weights(fed.model), reference.weights(first.model))
    assert isinstance(other.exception(), EngineError)


def test_a_site_has_its_say_and_its_record_in_adapt_too(tmp_path):
    seen, path = [], tmp_path / "audit.jsonl"
    secret = {"ward": wards(["secret"]), "age": np.float32([1000])}, np.float32([1])
    workers = {
        "a": (functional(), DATA["a"], {"audit": path, "accept": lambda task: not seen.append(task)}),
        "small": (functional(), secret, {"min_examples": 2}),
        "unwilling": (functional(), secret, {"accept": lambda task: task["kind"] != "adapt"}),
    }
    with pytest.warns(ClientWarning) as caught, serving(tmp_path, workers) as store:
        fed = kf.FederatedModel.from_keras(functional(), engine=store)
        with pytest.raises(EngineError, match="activation' is 'tanh'"):
            store.start("other", functional("tanh"), secret).result()
        fed.adapt(store.clients(3), min_clients=1)
    for said in "refused client 'other'", "adapt left out .*Declined", "adapt was declined here":
        assert any(re.search(said, str(warning.message)) for warning in caught), said
    assert [words(model) for model in (fed.model, *store.models.values())] == [
        ["[UNK]", "y", "x"] if HAS_TEXT else pytest.approx([(35 - 40) / np.sqrt(200 / 3)])
    ] * 4
    assert np.ravel(store.models["small"].get_layer("scale").mean) == [40]
    first = ["scale", "wards"] if HAS_TEXT else ["scale"]
    assert [sorted(layer["name"] for layer in task["layers"]) for task in seen] == [first, ["bins"]]
    results = [line for line in map(json.loads, path.read_text().splitlines()) if line["request"] == "result"]
    assert [(line["round"], line["kind"], bool(line["tensors"])) for line in results] == [(0, "adapt", True)] * 2


@only_on("tensorflow")
def test_by_default_no_site_gets_a_token_that_only_one_has(tmp_path):
    workers = {
        "a": (subclassed(), DATA["a"], {}),
        "b": (unchanged := subclassed(), DATA["b"], {"final_weights": False}),
    }
    with serving(tmp_path, workers) as store:
        fed = kf.FederatedModel.from_keras(subclassed(), engine=store, jit_compile=False)
        fed.adapt(store.clients(2))
        fed.fit(store.clients(), **QUIET)
    assert words(fed.model) == words(store.models["a"]) == ["[UNK]", "y"]
    assert not unchanged.wards.lookup_table.size()


@only_on("tensorflow")
def test_a_vocabulary_that_the_server_was_given_does_not_travel(tmp_path):
    def build(**lookup):
        layers = [keras.layers.StringLookup(**lookup), keras.layers.Embedding(3, 1), keras.layers.Flatten()]
        return compiled(keras.Sequential([keras.Input((1,), dtype="string"), *layers]))

    data = np.array([["x"]]), np.ones(1)
    with serving(tmp_path, {"a": (build(vocabulary=["x"]), data, {})}) as store:
        without = store.start("b", build(), data)
        with pytest.warns(ClientWarning, match="client 'b'.*vocabulary 0 is not adapted"):
            kf.FederatedModel.from_keras(build(vocabulary=["x"]), engine=store).fit(store.clients(2), **QUIET)
    assert isinstance(without.exception(), EngineError)


def scaling():
    return compiled(keras.Sequential([keras.Input((1,)), keras.layers.Normalization(), keras.layers.Dense(1)]))


def test_statistics_that_no_data_has_are_refused(tmp_path):
    worker = scaling(), (np.float32([[1], [3]]), np.ones(2)), {}
    with serving(tmp_path, {"a": worker}) as store, ThreadPoolExecutor(1) as pool:
        fed = kf.FederatedModel.from_keras(scaling(), engine=store)
        described = dict(store._task_queue.members()["a"].introduction.model)
        bare = Bare(store, "b").join(model=described)
        with pytest.warns(ClientWarning, match="adapt left out client 'b'.*not finite"):
            adapting, lease = pool.submit(fed.adapt, store.clients(2)), bare.poll()
            assert bare.post(f"{lease}/rows", {"weight": 0}).json()["code"] == "malformed"
            sums = {"0/count": np.ones(1), "0/sum": np.array([np.nan]), "0/squares": np.ones(1)}
            assert bare.post(f"{lease}/result", {"examples": 1}, sums).json()["code"] == "malformed"
            adapting.result()
        store._task_queue._members.pop("b")  # it does not wait to be sent home
    assert np.ravel(fed.model.layers[0].mean) == [2]
