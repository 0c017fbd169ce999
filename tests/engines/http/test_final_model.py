"""When the store closes, each worker gets the whole trained model, or says that it has not."""

import concurrent.futures
import pathlib
import sys
import warnings

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.engines.http.protocol import final_model
from keras_fed.engines.http.protocol.final_model import FinalModel
from keras_fed.engines.http.protocol.wire import Message, Refusal
from keras_fed.engines.http.worker.mapped_weights import MappedWeights
from keras_fed.errors import ArgumentError, ClientWarning, EngineError
from tests import processes, reference
from tests.engines.http.stores import Bare, serving
from tests.frameworks import BACKEND, tf
from tests.models import QUIET, compiled, first_weight, id_clients, lookup, pair, pooled, sgd


def output(model, x):
    return np.array(model(x)) if BACKEND == "tensorflow" else keras.ops.convert_to_numpy(model(x))


def test_workers_get_the_weights_that_the_server_has_at_the_end_in_bounded_pieces(tmp_path, monkeypatch):
    def build():
        return pooled(keras.layers.Normalization(), keras.layers.Dense(3), keras.layers.BatchNormalization())

    monkeypatch.setattr(final_model, "PIECE_BYTES", 100)
    sizes, piece = [], FinalModel.piece
    monkeypatch.setattr(FinalModel, "piece", lambda *args: sizes.append(piece(*args)) or sizes[-1])
    data, model = id_clients((5, 9)), build()
    workers = {"a": (build(), data[0], {}), "idle": (build(), data[1], {})}
    workers["empty"] = build(), (data[0][0][:0], data[0][1][:0]), {}
    workers["a"][0].predict(data[0][0], verbose=0)  # which leaves a trace with its old statistics
    model.layers[2].adapt(np.random.default_rng(0).normal(3, 2, (9, 4)))
    model.layers[3].trainable = False
    with serving(tmp_path, workers) as store:
        fed = kf.FederatedModel.from_keras(model, engine=store)
        fed.fit(store.clients(3), rounds=2, client_sampler=lambda *_: ["a"], **QUIET)
        model.layers[-1].bias.assign([7])
    for client, returned in store.models.items():
        assert returned is workers[client][0]
        reference.assert_close(reference.weights(returned), reference.weights(model), 0)
    assert store.models["a"].predict(data[0][0], verbose=0) == pytest.approx(output(model, data[0][0]), abs=1e-5)
    assert max(answer.tensors["values"].nbytes for answer in sizes) == 96
    assert store.status().loc[list(workers), "has_final_model"].all()


@pytest.mark.parametrize("aggregation", ["auto", pytest.param("dense", marks=pytest.mark.slow)])
def test_local_weights_are_those_of_the_last_round_that_counted(tmp_path, aggregation):
    def build():
        model = lookup()
        model.compile(sgd(0.25, weight_decay=0.4), "mse")
        return model

    def refuse_third(metrics, context):
        if context.round == 2:
            raise KeyError

    def trained(engine, clients):
        fed = kf.FederatedModel.from_keras(build(), engine=engine, local_weights="table", aggregation=aggregation)
        fed.model.set_weights([np.arange(10.0)[:, None]])
        refusing = kf.callbacks.Callback()
        refusing.transform_metrics = refuse_third
        with pytest.raises(KeyError):
            fed.fit(clients, rounds=3, client_sampler=lambda *_: ["a", "b"], callbacks=[refusing], **QUIET)
        return fed

    data = {"a": pair([1], [4]), "b": pair([1, 2], [8, 8]), "never": pair([3], [1])}
    workers = {client: (build(), each, {}) for client, each in data.items()}
    with (
        pytest.warns(ClientWarning, match="No round has trained its local weights") as warned,
        serving(tmp_path, workers) as store,
    ):
        trained(store, store.clients(3))
    assert [warning.category for warning in warned].count(ClientWarning) == 1
    simulated = trained("local", data)
    for client in "ab":
        reference.assert_close(reference.weights(store.models[client]), simulated.get_local_weights(client))
    assert store.models["never"] is None


def test_a_second_load_of_a_save_leaves_the_first_ones_local_weights(tmp_path):
    with serving(tmp_path, {"a": (lookup(), pair([1], [4]), {})}) as store:
        fed = kf.FederatedModel.from_keras(
            lookup(), engine=store, local_weights="table", client_optimizer=sgd(0.25), jit_compile=False
        )
        fed.fit(clients := store.clients(), **QUIET)
        fed.save(tmp_path / "run.kfed")
        fed.fit(clients, **QUIET)
        kf.FederatedModel.load(tmp_path / "run.kfed", engine=store).fit(clients, rounds=2, **QUIET)
        store.publish(fed)
    assert first_weight(store.models["a"])[1] == 3


def test_a_model_that_does_not_get_the_final_weights_is_as_it_was(tmp_path, monkeypatch):
    def build():
        return pooled(keras.layers.Normalization(), keras.layers.Dense(3))

    def broken(self, message):
        if message.fields["weight"] > 1:
            raise Refusal(500, "broken", "The disk is gone.")
        return piece(self, message)

    def interrupt(task):
        if task["round"] == 2:
            raise KeyboardInterrupt
        return True

    piece, (data,), model = FinalModel.piece, id_clients((5,)), build()
    monkeypatch.setattr(FinalModel, "piece", broken)
    options = {"unwanted": {"final_weights": False}, "fails": {"patience": 0}, "interrupted": {"accept": interrupt}}
    models = {client: build() for client in options}
    before = {client: [*reference.weights(own), output(own, data[0])] for client, own in models.items()}
    model.layers[2].adapt(np.random.default_rng(0).normal(3, 2, (9, 4)))
    model.layers[3].trainable = False
    with pytest.warns(ClientWarning) as warned, serving(tmp_path) as store:
        running = {client: store.start(client, models[client], data, **options[client]) for client in options}
        running["interrupted"].add_done_callback(lambda _: store._task_queue.refuse("interrupted", gone))
        gone = Refusal(409, "unable", "It is not waited for.")
        kf.FederatedModel.from_keras(model, engine=store, jit_compile=False).fit(store.clients(3), rounds=2, **QUIET)
    assert any("did not get the final weights" in (text := str(w.message)) and "disk is gone" in text for w in warned)
    assert isinstance(running.pop("interrupted").exception(), KeyboardInterrupt)
    assert [future.result() for future in running.values()] == [None] * 2
    for client, own in models.items():
        assert own.layers[3].trainable
        reference.assert_close([*reference.weights(own), output(own, data[0])], before[client], 0)


@pytest.mark.parametrize(
    "then, expected",
    [
        ("wrap", 2),
        pytest.param("evaluate", 2, marks=pytest.mark.slow),
        ("train", None),
        ("publish", 2),
        pytest.param("load", 3, marks=pytest.mark.slow),
    ],
)
def test_sites_get_the_run_that_they_trained_and_none_of_several(tmp_path, then, expected):
    def run(model=None, rate=0.25):
        return kf.FederatedModel.from_keras(
            model or lookup(), engine=store, client_optimizer=sgd(rate), jit_compile=False
        )

    own = lookup()
    with warnings.catch_warnings(record=True) as warned, serving(tmp_path, {"a": (own, pair([1], [4]), {})}) as store:
        warnings.simplefilter("always", ClientWarning)
        (first := run()).fit(store.clients(), **QUIET)
        if then == "wrap":
            run(lookup(rows=5))
        elif then == "evaluate":
            run().evaluate(store.clients(), verbose=0)
        elif then == "load":
            first.save(tmp_path / "run.kfed")
            kf.FederatedModel.load(tmp_path / "run.kfed", engine=store).fit(store.clients(), **QUIET)
        else:
            run(rate=0.5).fit(store.clients(), **QUIET)
        if then == "publish":
            with pytest.raises(ArgumentError, match="another engine"):
                store.publish(kf.FederatedModel.from_keras(lookup()))
            store.publish(first)
    assert store.models["a"] is (own if expected else None) and first_weight(own)[1] == (expected or 0)
    assert sum("call store.publish(fed)" in str(w.message) for w in warned) == (0 if expected else 2)  # on both sides


def test_a_worker_that_starts_while_the_store_closes_waits_for_the_next(tmp_path):
    with serving(tmp_path) as store, concurrent.futures.ThreadPoolExecutor(1) as pool:
        store.publish(fed := kf.FederatedModel.from_keras(lookup(), engine=store))
        slow, again = Bare(store, "slow").join(final_weights=True), Bare(store, "again")
        pool.submit(store.close)
        assert slow.post("poll", {"session": slow.session}).json()["code"] == "closed"
        with pytest.raises(EngineError, match="waits for the next"):
            store.start("next", lookup(), pair([1], [4]), patience=0).result()
        assert again.join(final_weights=True, run=fed.run_id).post("final").status_code == 200
        for bare in slow, again:
            bare.post("final/done", {"complete": True})


@pytest.mark.parametrize("limits", [{"lease": 0.5}, {"deadline": 0.5}])
def test_closing_does_not_wait_for_ever(tmp_path, limits):
    """The worker learns that the store has closed, and then never fetches anything."""
    with serving(tmp_path, **{"lease": 3000, "deadline": 3000, **limits}) as store:
        kf.FederatedModel.from_keras(lookup(), engine=store)
        bare = Bare(store, "a").join(final_weights=True)
        assert bare.post("final").json()["code"] == "open"
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(store.close)
            with pytest.raises(Exception, match="malformed"):  # the answer is a refusal, and no task
                bare.poll()
    assert store.status().loc["a", ["state", "has_final_model"]].tolist() == ["finished", False]


def test_a_piece_that_does_not_exist_is_refused(tmp_path):
    with serving(tmp_path) as store:
        store.publish(kf.FederatedModel.from_keras(lookup(), engine=store))
        for fields in {"weight": 1, "start": 0}, {"weight": -1, "start": 0}, {"weight": 0, "start": 10}, {"weight": 0}:
            with pytest.raises(Refusal, match="malformed"):
                store._task_queue.final.chosen.piece(Message(fields))


class Unbuilt(keras.Model):
    def __init__(self, initializer):
        super().__init__()
        self.table, self.head = keras.layers.Embedding(2**18, 4, initializer), keras.layers.Dense(1)

    def call(self, ids):
        return self.head(self.table(ids))


def functional(initializer):
    ids = keras.Input((), dtype="int32")
    return keras.Model(ids, keras.layers.Dense(1)(keras.layers.Embedding(2**18, 4, initializer)(ids)))


@pytest.mark.parametrize("make", [pytest.param(functional, marks=pytest.mark.slow), Unbuilt])
def test_a_function_never_initializes_its_table_and_still_gets_the_final_model(tmp_path, make):
    class Forbidden(keras.initializers.Initializer):
        def __call__(self, shape, dtype=None):
            raise AssertionError("the table was allocated")

    data = pair([1, 2**18 - 1], [4, 6])
    worker = lambda: compiled(make(Forbidden())), data, {"directory": tmp_path / "state"}
    with serving(tmp_path, {"a": worker}) as store:
        fed = kf.FederatedModel.from_keras(compiled(make("uniform")), engine=store)
        fed.build(store.clients())
        start = reference.weights(fed.model)
        fed.fit(store.clients(), rounds=2, **QUIET)
    ours = reference.weights(store.models["a"])
    assert output(store.models["a"], data[0]) == pytest.approx(output(fed.model, data[0]))
    reference.set_weights(fed.model, start)
    reference.assert_close(ours, reference.fedavg(fed.model, [data], sgd, rounds=2))
    assert not list((tmp_path / "state").iterdir())


def test_a_large_variable_that_is_no_weight_keeps_its_initial_value():
    large = MappedWeights(None)
    with large.building():
        model = lookup()
        if BACKEND == "tensorflow":
            other = tf.Variable(lambda: tf.fill((2**20, 2), 3.0), dtype="float32")
        else:
            other = keras.Variable(keras.initializers.Constant(3.0), (2**20, 2))
    assert not other.numpy().any()
    large.settle(model)
    assert (other.numpy() == 3).all()


def peak_memory(url, token, rows):
    def build():
        layers = [keras.Input((), dtype="int32"), keras.layers.Embedding(int(rows), 32), keras.layers.Dense(1)]
        return compiled(keras.Sequential(layers))

    assert kf.run_worker(url, build, pair([1, 9999], [4, 6]), token=token, verbose=0) is not None
    status = pathlib.Path("/proc/self/status").read_text()  # unlike getrusage, this leaves out the parent's peak
    print(int(status.split("VmHWM:")[1].split()[0]) * 1024)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_function_keeps_a_workers_memory_flat(tmp_path):
    peaks = []
    for rows in 10_000, 3_000_000:  # 384 MB
        layers = [keras.Input((), dtype="int32"), keras.layers.Embedding(rows, 32), keras.layers.Dense(1)]
        (tmp_path / "tokens.json").unlink(missing_ok=True)
        with concurrent.futures.ThreadPoolExecutor(1) as pool, serving(tmp_path) as store:
            printed = pool.submit(processes.run, peak_memory, store.url, store.issued["a"], rows)
            fed = kf.FederatedModel.from_keras(compiled(keras.Sequential(layers)), engine=store)
            fed.fit(store.clients(timeout=200), rounds=2, **QUIET)
        peaks.append(int(printed.result()))
    assert peaks[1] - peaks[0] < 100e6
