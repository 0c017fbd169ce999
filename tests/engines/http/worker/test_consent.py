"""A site decides which tasks it takes and what happens last to its updates, and keeps a record of what it sends."""

import hashlib
import json

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.client.data_adapter import DataAdapter
from keras_fed.core.task import Batching, Task
from keras_fed.engines.http.protocol.wire import Message
from keras_fed.engines.http.store.app import App
from keras_fed.engines.http.store.runner import StoreRunner
from keras_fed.engines.http.worker import used_examples
from keras_fed.engines.http.worker.audit import AuditLog
from keras_fed.errors import ArgumentError, ArgumentTypeError, ClientWarning, RoundError, SettingWarning, WriteError
from keras_fed.samplers import Random, Subset, Weighted
from keras_fed.updates import Clip, GaussianNoise, Quantize, TopK
from tests.engines.http.stores import serving
from tests.frameworks import BACKEND, tf
from tests.models import QUIET, compiled, first_weight, lookup, pair, scalar, sgd, towards

IDS, LABELS = pair(range(6), [1, 0, 0, 0, 0, 0])


def audited(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def stacked(items):
    return tuple(map(np.stack, zip(*items, strict=True)))


def twice(items):
    return stacked(items * 2)


@pytest.mark.parametrize(
    "data, collate, batching, expected",
    [
        ((IDS, LABELS), None, Batching(1, 3, shuffle=True), 6),
        ((IDS, LABELS), None, Batching(sampler=Subset([2] * 50 + [3])), 2),
        ((IDS, LABELS), None, Batching(sampler=Weighted([0, 0, 1, 0, 0, 0])), 1),
        ((IDS, LABELS), None, Batching(epochs=50, sampler=Random(max_examples=1)), 1),
        ((IDS, LABELS), None, Batching(sampler=Subset([0] * 2000 + [1, 2, 3])), 1),
        ((IDS, LABELS), None, Batching(sampler=Subset([0, 1] * 200 + [2, 3, 4, 5])), 2),
        ((IDS, LABELS), None, Batching(class_weight={0: 0.005}), 1),
        ((IDS, LABELS), None, Batching(class_weight={0: 0.0}), 1),
        ((IDS, LABELS), None, Batching(class_weight={0: 1e-20}), 1),
        ((IDS, LABELS), None, Batching(class_weight={1: -1e9}), 1),
        ((IDS, LABELS), None, Batching(class_weight={1: 20.0}), 6),
        ((IDS, LABELS, np.float32([1, 1, 0, 0, 2, 0])), None, Batching(class_weight={1: 0.0}), 2),
        (lambda: tf.data.Dataset.from_tensor_slices((IDS, LABELS)).batch(4), None, Batching(class_weight={1: 0}), 5),
        ((IDS, LABELS), stacked, Batching(2, sampler=Subset([2] * 9)), 1),
        ((IDS, LABELS), stacked, Batching(2, sampler=Subset([0] * 9 + [1, 2]), class_weight={0: 0}), 1),
        ((IDS, LABELS), twice, Batching(2), 6),
        ((IDS, LABELS), twice, Batching(2, sampler=Subset([2] * 9)), 1),
    ],
)
def test_distinct_examples_are_those_that_really_count(data, collate, batching, expected):
    clients = kf.Clients({"a": data() if callable(data) else data}, collate=collate)
    batches = DataAdapter(lookup()).batches_of("a", clients["a"], clients._collation, Task(True, 0, 0, batching))
    assert used_examples.count(batches, clients, batching) == expected


def test_a_task_with_too_few_examples_is_declined_before_any_row_is_asked_for(tmp_path):
    options = {"min_examples": 3, "validation_data": pair([7], [1]), "audit": tmp_path / "audit.jsonl"}
    workers = {"strict": (lookup(), pair([1, 2, 3], [3, 3, 3]), options), "open": (lookup(), pair([5], [4]), {})}
    with serving(tmp_path, workers) as store:
        fed, clients = kf.FederatedModel.from_keras(lookup(), engine=store), store.clients(2)
        with pytest.warns(ClientWarning) as warned:
            assert fed.fit(clients, sampler=Subset([0, 0, 0]), **QUIET).history["num_failed"] == [1]
            assert first_weight(fed.model).tolist() == [0, 0, 0, 0, 0, 4, 0, 0, 0, 0]
            with pytest.raises(RoundError, match=r"'strict' \(Declined: .*fewer than 3"):
                fed.evaluate(store.clients(validation=True), verbose=0)
            assert "rows" not in [line["request"] for line in audited(options["audit"])]
            assert fed.fit(clients, **QUIET).history["num_clients"] == [2]
        on_site, on_server = ([str(w.message) for w in warned if word in str(w.message)] for word in ("here", "left"))
    reason = "the task would use fewer than 3 distinct examples (`min_examples`)"
    assert on_site == [
        f"Round 1: {kind} was declined here: {reason}. It would use 1." for kind in ("train", "evaluate")
    ]
    assert len(on_server) == 1 and on_server[0].endswith(f"left out client 'strict' (Declined: {reason}).")


def test_by_default_a_task_with_nineteen_of_thirty_examples_is_declined(tmp_path):
    workers = {"a": (lookup(30), pair(range(30), [1] * 30), {})}
    with pytest.warns(ClientWarning, match="fewer than 20 distinct"), serving(tmp_path, workers) as store:
        fed = kf.FederatedModel.from_keras(lookup(30), engine=store, jit_compile=False)
        with pytest.raises(RoundError, match="Declined"):
            fed.fit(store.clients(), batch_size=1, local_steps=19, **QUIET)
        assert fed.fit(store.clients(), batch_size=1, local_steps=20, **QUIET).history["num_clients"] == [1]


@pytest.mark.slow
def test_by_default_a_task_uses_twenty_examples_or_all(tmp_path):
    labels = [1] + [0] * 29
    workers = {
        "large": (lookup(30), pair(range(30), labels), {}),
        "small": (lookup(30), (*pair(range(4), labels[:4]), np.float32([1, 1, 1, 0])), {}),  # three count
        "willing": (lookup(30), pair(range(30), labels), {"min_examples": 1}),
    }

    class Who(kf.callbacks.Callback):
        def transform_metrics(self, metrics, context):
            self.finished = " ".join(sorted(context.clients.index))

    with pytest.warns(ClientWarning, match="fewer than 20 distinct"), serving(tmp_path, workers) as store:
        fed, who = kf.FederatedModel.from_keras(lookup(30), engine=store, jit_compile=False), Who()
        for settings, expected in [
            ({"batch_size": 1, "local_steps": 1}, "willing"),
            ({"batch_size": 1, "local_steps": 19}, "small willing"),
            ({"batch_size": 1, "local_steps": 20}, "large small willing"),
            ({"sampler": Subset([0, 1, 2] * 10)}, "small willing"),
            ({"class_weight": {0: 0.0}}, "willing"),
        ]:
            fed.fit(store.clients(3), callbacks=[who], **settings, **QUIET)
            assert who.finished == expected, settings


def test_neither_side_learns_from_validation_data(tmp_path, monkeypatch):
    with serving(tmp_path, {"a": (lookup(), pair([1], [4]), {"validation_data": pair([2], [4])})}) as store:
        fed = kf.FederatedModel.from_keras(lookup(), engine=store, local_weights="table")
        for call in fed.fit, fed.reconstruct:
            with pytest.raises(ArgumentError, match="stands for the sites' validation data"):
                call(store.clients(validation=True), verbose=0)
        fields = StoreRunner._common_fields
        monkeypatch.setattr(StoreRunner, "_common_fields", lambda *given: fields(*given) | {"data": "validation_data"})
        with pytest.warns(ClientWarning), pytest.raises(RoundError, match="learn from the site's validation data"):
            try:
                fed.fit(store.clients(), **QUIET)
            finally:
                store.close()


def test_accept_sees_each_task_and_can_decline_it(tmp_path):
    seen = []

    def accept(task):
        seen.append(json.loads(json.dumps(task)))
        task["algorithm"]["mu"] = 1000
        if task["round"] == 3:
            raise KeyError("a patient's name")
        return task["kind"] != "train" or task["round"] != 1

    workers = {"a": (lookup(), pair([1], [4]), {"accept": accept}), "b": (lookup(), pair([2], [4]), {})}
    with pytest.warns(ClientWarning) as warned, serving(tmp_path, workers) as store:
        options = {"algorithm": kf.algorithms.FedProx(0.25), "update_transforms": [Clip(100.0)], "aggregation": "sum"}
        fed = kf.FederatedModel.from_keras(lookup(), engine=store, **options)
        history = fed.fit(store.clients(2), rounds=3, batch_size=7, sampler=Random(max_examples=5), **QUIET).history
    assert history["num_clients"] == [1, 2, 1] and first_weight(fed.model)[1:3].tolist() == [4, 4]
    from_server = " ".join(str(w.message) for w in warned if "left out" in str(w.message))
    assert "'a' (Declined: the site does not accept this task" in from_server and "patient" not in from_server
    (optimizer,) = seen[1].pop("optimizers")
    assert (optimizer["class"], optimizer["learning_rate"], optimizer["momentum"]) == ("SGD", 0.5, 0)
    assert seen[1] == {
        "run": fed.run_id,
        "run_name": None,
        "kind": "train",
        "round": 2,
        "data": "data",
        "batch_size": 7,
        "local_epochs": 1,
        "local_steps": None,
        "shuffle": False,
        "sampler": {"class": "Random", "max_examples": 5, "replace": False},
        "class_weight": None,
        "algorithm": {"class": "FedProx", "mu": 0.25},
        "update_transforms": [{"class": "Clip", "norm": 100.0}],
        "frozen_weights": [],
        "local_weights": [],
        "layers": [],
        "secure": None,
    }


def amplify(update, context):
    return update * 10


def clipping_site():
    options = {"update_transforms": [Clip(1.0)], "custom_objects": {"amplify": amplify}}
    return {"a": (lookup(), pair([1, 2], [6, 8]), options)}


def test_a_site_clips_what_the_server_has_amplified(tmp_path):
    with serving(tmp_path, clipping_site()) as store:
        fed = kf.FederatedModel.from_keras(lookup(), engine=store, update_transforms=[amplify])
        fed.fit(store.clients(), **QUIET)
    assert np.abs(first_weight(fed.model)[1:3]) == pytest.approx([0.6, 0.8])


@pytest.mark.slow
def test_a_sites_transforms_come_last_whatever_the_server_asks(tmp_path):
    with pytest.warns(ClientWarning, match="declined here: Scaffold"), serving(tmp_path, clipping_site()) as store:
        for transforms, expected in [
            ([], [0.6, 0.8]),
            ([amplify], [0.6, 0.8]),
            ([Quantize(1)], [0.5**0.5] * 2),
            ([TopK(0.5)], [0, 1]),
        ]:
            fed = kf.FederatedModel.from_keras(lookup(), engine=store, update_transforms=transforms)
            fed.fit(store.clients(), **QUIET)
            assert np.abs(first_weight(fed.model)[1:3]) == pytest.approx(expected)
        assert fed.evaluate(store.clients(), verbose=0)["loss"] == pytest.approx((36 + 49) / 2)
        fed = kf.FederatedModel.from_keras(lookup(), engine=store, algorithm=kf.algorithms.Scaffold())
        with pytest.raises(RoundError, match="Scaffold uploads 'c_i_change' for each"):
            fed.fit(store.clients(), **QUIET)
        kf.FederatedModel.from_keras(lookup(), engine=store, algorithm=kf.algorithms.FedNova()).fit(
            store.clients(), **QUIET
        )


def test_a_sites_transform_keeps_its_state_and_may_encode(tmp_path):
    workers = {"a": (lookup(), pair([1, 2], [6, 8]), {"update_transforms": [TopK(0.5), Quantize(2)]})}
    with pytest.warns(SettingWarning, match="own Quantize.*saves no bytes"), serving(tmp_path, workers) as store:
        fed = kf.FederatedModel.from_keras(lookup(), engine=store)
        fed.fit(store.clients(), rounds=2, **QUIET)
    assert first_weight(fed.model)[1:3].tolist() == [6, 4]  # 3 were held back, and 3 are new


def test_a_sites_noise_does_not_follow_from_the_servers_seed(tmp_path):
    data, noises = pair(range(4000), [0] * 4000), []
    options = {"update_transforms": [GaussianNoise(2.0)], "seed": None}
    with serving(tmp_path, {"a": (lookup(4000), data, options)}) as store:
        for engine, clients, transforms in [
            (store, store.clients(), []),
            (store, store.clients(), []),
            ("local", {"a": data}, [GaussianNoise(2.0)]),
        ]:
            fed = kf.FederatedModel.from_keras(lookup(4000), engine=engine, update_transforms=transforms)
            fed.fit(clients, batch_size=4000, **QUIET)
            noises.append(first_weight(fed.model))
    assert np.cov(noises) == pytest.approx(4 * np.eye(3), abs=0.7)  # about eight standard errors


def test_a_trial_of_a_users_metric_does_not_show_the_ids_of_one_batch(tmp_path):
    class Count(keras.metrics.Sum):
        def update_state(self, y, predicted, sample_weight=None):
            return super().update_state(predicted * 0 + 1)

    path = tmp_path / "audit.jsonl"
    with serving(tmp_path, {"a": (lookup(metrics=[Count(name="n")]), (IDS, LABELS), {"audit": path})}) as store:
        fed = kf.FederatedModel.from_keras(lookup(metrics=[Count(name="n")]), engine=store)
        assert fed.fit(store.clients(), batch_size=1, **QUIET).history["n"] == [6]
    asked = [line["tensors"][0]["shape"] for line in audited(path) if line["request"] == "rows"]
    assert len(asked) > 1 and all(shape == [6] for shape in asked)


@pytest.mark.slow
def test_a_sites_randomness_is_its_secret_unless_it_has_a_seed(tmp_path):
    class Noisy(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.draws = None if BACKEND == "tensorflow" else keras.random.SeedGenerator(0)

        def call(self, x):
            if self.draws is None:
                return x + tf.random.normal(tf.shape(x))
            return x + keras.random.normal(keras.ops.shape(x), seed=self.draws)

    class Flipped(kf.updates.Transform):
        """The server can undo it only by the same draws."""

        def encode(self, update, state, context):
            return self.decode(update, context), state

        def decode(self, message, context):
            return {0: message[0] * context.rng.choice(np.float32([-1, 1]), message[0].shape)}

    def build(*noise):
        dense = keras.layers.Dense(50, use_bias=False, kernel_initializer="zeros")
        return compiled(keras.Sequential([keras.Input((1,)), dense, *noise]))

    def trained(engine, client, make, **options):
        fed = kf.FederatedModel.from_keras(make(), engine=engine, jit_compile=False, seed=7, **options)
        fed.fit({client: data} if engine == "local" else engine.clients(), client_sampler=lambda *_: [client], **QUIET)
        return first_weight(fed.model)

    (tmp_path / "second").mkdir()
    data, noisy = (np.ones((1, 1)), np.ones((1, 50))), lambda: build(Noisy())
    with serving(tmp_path, {"a": (noisy(), data, {"seed": None}), "b": (noisy(), data, {"seed": 7})}) as store:
        assert trained(store, "b", noisy) == pytest.approx(trained("local", "b", noisy))
        assert len({trained(engine, "a", noisy)[0] for engine in (store, store, "local")}) == 3
    options = {"seed": None, "custom_objects": {"Flipped": Flipped}}
    with serving(tmp_path / "second", {"a": (build(), data, options)}) as store:
        assert trained(store, "a", build, update_transforms=[Flipped()]) == pytest.approx([0.004] * 50)
        ordered = [trained(each, "a", build, update_transforms=[GaussianNoise(1.0)]) for each in (store, "local")]
        assert np.abs(np.subtract(*ordered)).max() > 1


class Private(keras.optimizers.SGD):
    def __init__(self, learning_rate=0.1, noise=1.0, **settings):
        super().__init__(learning_rate, **settings)
        self.noise = noise


def two_layers(optimizer, frozen=True):
    first = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", name="first", trainable=not frozen)
    return compiled(keras.Sequential([keras.Input((1,)), first, scalar().layers[0]]), optimizer)


@pytest.mark.parametrize(
    "own, options, loosening, keeping",
    [
        (
            lambda: sgd(clipnorm=1.0),
            {},
            [("`clipnorm=1.0`", sgd, {}), ("train 'first'", lambda: sgd(clipnorm=1.0), {"frozen": False})],
            None,
        ),
        pytest.param(
            lambda: sgd(keras.optimizers.schedules.CosineDecay(0.1, 5), clipnorm=1.0),
            {"sampler": Random()},
            [
                ("`clipnorm=1.0`", sgd, {}),
                ("`clipnorm=1.0`", lambda: sgd(clipnorm=2.0), {}),
                ("`clipnorm=1.0`", lambda: keras.optimizers.Adam(clipvalue=0.1), {}),
                ("`clipnorm=1.0`.*FedSGD", lambda: sgd(clipnorm=1.0), {"algorithm": kf.algorithms.FedSGD()}),
                ("train 'first'", lambda: sgd(clipnorm=1.0), {"frozen": False}),
                ("site's `sampler`", lambda: sgd(clipnorm=1.0), {"sampler": None}),
            ],
            (lambda: sgd(0.5, global_clipnorm=0.5), 0.25),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            Private,
            {},
            [("`noise=1.0`", lambda: Private(noise=0.0), {}), ("class Private", sgd, {})],
            None,
            marks=pytest.mark.slow,
        ),
    ],
    ids=["clipping and freezing", "stock", "own class"],
)
@pytest.mark.filterwarnings("ignore::keras_fed.errors.ClientWarning", "ignore::keras_fed.errors.SettingWarning")
def test_a_task_that_loosens_what_a_site_has_set_is_declined(tmp_path, own, options, loosening, keeping):
    def fit(optimizer, frozen=True, sampler=True, **more):
        fed = kf.FederatedModel.from_keras(two_layers(optimizer(), frozen), engine=store, jit_compile=False, **more)
        assert fed.evaluate(store.clients(), verbose=0)["loss"] == 49  # which loosens nothing
        fed.fit(store.clients(), sampler=sampler and options.get("sampler"), **QUIET)
        return fed

    model = two_layers(optimizer := own())
    config = optimizer.get_config()
    with serving(tmp_path, {"a": (model, towards(7), options)}) as store:
        for reason, theirs, settings in loosening:
            with pytest.raises(RoundError, match=f"Declined: .*{reason}"):
                fit(theirs, **settings)
        if keeping:
            assert fit(keeping[0]).model.layers[1].get_weights()[0] == pytest.approx(keeping[1])
    assert model.optimizer is optimizer and optimizer.get_config() == config
    assert not model.layers[0].trainable


def test_the_audit_file_has_exactly_what_the_store_received(tmp_path, monkeypatch):
    path, received, serve = tmp_path / "audit.jsonl", [], App._serve

    async def recording(self, handler, request):
        body = await request.body()
        assert hashlib.sha256(body).hexdigest() in path.read_text()  # the line came first
        received.append((request.url.path, body))
        return await serve(self, handler, request)

    monkeypatch.setattr(App, "_serve", recording)
    path.write_text('{"time": "cut short by a cra')
    with serving(tmp_path, {"a": (lookup(), pair([1, 2, 2], [4, 6, 6]), {"audit": path})}) as store:
        fed = kf.FederatedModel.from_keras(lookup(), engine=store, name="trial")
        fed.fit(store.clients(), rounds=2, local_epochs=7, validation_data=store.clients(), validation_freq=2, **QUIET)
    lines = [json.loads(line) for line in path.read_text().splitlines()[1:]]
    assert store.issued["a"] not in path.read_text()

    def without_renewals(pairs):  # another thread sends them, so their order is open
        return [content for request, content in pairs if not request.endswith("renew")]

    in_file = without_renewals((line["request"], line) for line in lines)
    assert len(lines) == len(received)
    for line, (url, body) in zip(in_file, without_renewals((each[0], each) for each in received), strict=True):
        message = Message.decode(body)
        assert url.endswith("/" + line["request"])
        assert (line["bytes"], line["sha256"]) == (len(body), hashlib.sha256(body).hexdigest())
        assert line["fields"] == {name: value for name, value in message.fields.items() if name != "session"}
        expected = {name: (list(array.shape), array.nbytes) for name, array in message.tensors.items()}
        assert {tensor["name"]: (tensor["shape"], tensor["bytes"]) for tensor in line["tensors"]} == expected
    results = [(line["round"], line["kind"]) for line in lines if line["request"] == "result"]
    assert results == [(1, "train"), (2, "train"), (2, "evaluate")]
    assert {(line["run"], line["run_name"]) for line in lines if line["kind"]} == {(fed.run_id, "trial")}
    ordered = [(line["request"] == "result", line["settings"]["local_epochs"]) for line in lines if line["settings"]]
    assert ordered == [(last, epochs) for epochs in (7, 7, 1) for last in (False, True)]
    assert lines[-1]["run"] == fed.run_id
    assert (lines[0]["request"], lines[-1]["request"]) == ("join", "final/done") and lines[0]["time"].endswith("+00:00")


def test_nothing_is_sent_that_cannot_be_recorded(tmp_path):
    with serving(tmp_path) as store:
        with pytest.raises(WriteError, match=r"audit file.*Nothing is sent"):
            store.start("a", lookup(), pair([1], [1]), audit=tmp_path).result()
        assert store.status()["last_heard"].isna().all()
    AuditLog(path := tmp_path / "new" / "audit.jsonl").record("tasks/1/renew", b"")
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"min_examples": 0}, "`min_examples` must be at least 1"),
        ({"seed": -1}, "`seed` must be at least 0"),
        ({"accept": True}, "`accept` must be a function"),
        ({"update_transforms": [Clip]}, r"Pass an instance: Clip\(\.\.\.\)"),
        ({"audit": True}, "`audit` must be a path"),
        ({"final_weights": "final.h5"}, "must be True or False"),
        ({"model": lambda: None}, "must return a keras.Model"),
        ({"model": lambda rows: None}, "without arguments"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_sent(tmp_path, arguments, message):
    with serving(tmp_path) as store, pytest.raises((ArgumentError, ArgumentTypeError), match=message):
        kf.run_worker(store.url, **{"model": scalar(), "data": towards(1), "token": "kf_a", **arguments})


def test_numpys_generator_is_a_sites_secret_during_a_task(tmp_path):
    drawn = []

    def draw(update, context):
        drawn.append(np.random.random())
        return update

    worker = lookup(), pair([1], [4]), {"seed": None, "update_transforms": [draw]}
    with serving(tmp_path, {"a": worker}) as store:
        fed = kf.FederatedModel.from_keras(lookup(), engine=store, jit_compile=False)
        for _ in range(2):
            np.random.seed(0)
            fed.fit(store.clients(), **QUIET)
    assert len(set(drawn)) == 2 and np.random.random() == np.random.RandomState(0).random()
