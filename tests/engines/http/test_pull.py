"""Real workers on threads give what the local engine gives."""

import stat

import keras
import numpy as np
import pandas as pd
import pytest

import keras_fed as kf
from keras_fed import cli
from keras_fed.core import token_file
from keras_fed.errors import ArgumentError, ClientWarning, DataError, EngineError
from keras_fed.inspection import description
from tests import reference
from tests.engines.agreement import Anneal, agrees, annealed, of_zoo
from tests.engines.http.stores import serving
from tests.frameworks import BACKEND, only_on
from tests.models import QUIET, compiled, first_weight, id_clients, keras3_only, lookup, pair, pooled, scalar, sgd
from tests.saving import runs


def agrees_on_workers(folder, make, validation=False, worker=None, after=None, **settings):
    def named():
        model, clients = make()
        return model, dict(zip("abcd", clients, strict=False))

    workers = {}
    for client, data in named()[1].items():
        workers[client] = make()[0], data, {"validation_data": data if validation else None, **(worker or {})}
    with serving(folder, workers) as store:
        fed = agrees(
            store,
            named,
            clients=store.clients(len(workers)),
            validation=validation and store.clients(validation=True),
            **settings,
        )
        return after(fed, store) if after else fed


def two(make=pooled):
    return lambda: (make(), id_clients((5, 9)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sparse_dense", "subclassed", "embeddings_regularizer", "text_vectorization"])
def test_models(tmp_path, name):
    def make():
        model, clients = of_zoo(name)()
        return model, clients[1:3]

    agrees_on_workers(tmp_path, make)


@pytest.mark.slow
def test_the_servers_settings_reach_the_workers(tmp_path):
    def make():
        model = pooled(
            keras.layers.BatchNormalization(),
            # Without a seed PyTorch draws from its global generator, which the workers on these threads would share.
            keras.layers.Dropout(0.3, seed=1 if BACKEND == "torch" else None),
            metrics=[keras.metrics.AUC(name="auc", from_logits=True)],
        )
        return model, [(x, np.float32(y > 0)) for x, y in id_clients((7, 9))]

    def options():
        optimizer = keras.optimizers.AdamW(runs.schedule(), weight_decay=0.3, epsilon=1e-2)
        optimizer.exclude_from_weight_decay(var_names=["kernel"])
        return {
            "client_optimizer": optimizer,
            "algorithm": kf.algorithms.FedProx(0.1),
            "seed": 3,
            "aggregation": {"table": "dense"},
        }

    class Worst(kf.callbacks.Callback):
        def transform_metrics(self, metrics, context):
            return {**metrics, "worst": context.clients["loss"].max()}

    fit = {
        "local_epochs": 2,
        "class_weight": {0: 1, 1: 3},
        "sampler": kf.samplers.Subset(slice(1, 7)),
        "callbacks": [Worst()],
    }
    agrees_on_workers(tmp_path, make, validation=True, options=options, fit=fit, worker={"seed": 3, "min_examples": 1})


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        lambda: {"aggregation": kf.aggregation.Clipped("heat_corrected", 0.05), "algorithm": kf.algorithms.FedSGD()},
        lambda: {"aggregation": runs.Momentum(0.5), "server_optimizer": sgd(0.5, momentum=0.5)},
        lambda: {"privacy": kf.privacy.GaussianDP(0.05, 0.5, 1e-3, key=bytes(range(32)))},
    ],
    ids=["clipped heat", "own rule", "privacy"],
)
def test_rules(tmp_path, options):
    agrees_on_workers(tmp_path, two(), options=options)


@pytest.mark.slow
def test_the_plain_path_and_a_sampler_of_ones_own(tmp_path):
    def backwards(examples, batch_size, rng):
        return [np.arange(len(examples))[::-1][:batch_size]]

    worker = {"sampler": backwards, "min_examples": 1}
    agrees_on_workers(tmp_path, two(lambda: pooled(run_eagerly=True)), fit={"sampler": backwards}, worker=worker)


def test_local_weights_reconstruction_and_freezing(tmp_path):
    workers = {"a": (lookup(), pair([1], [4]), {}), "b": (lookup(), pair([1, 2], [8, 8]), {})}
    with serving(tmp_path, workers) as store:
        fed, clients = (
            kf.FederatedModel.from_keras(lookup(), engine=store, local_weights="table", client_optimizer=sgd(0.25)),
            store.clients(2),
        )
        fed.fit(clients, rounds=2, batch_size=1, **QUIET)  # each round halves the distance
        assert fed.evaluate_clients(clients)["loss"].to_dict() == {"a": 1, "b": 4} and not first_weight(fed.model).any()
        fed.reconstruct(clients, batch_size=1, verbose=0)
        assert fed.evaluate(clients, verbose=0) == {"loss": 12, "num_examples": 3, "num_untrained": 0, "num_failed": 0}
        with pytest.raises(DataError, match="keeps its data on its worker"):
            kf.FederatedModel.from_keras(lookup()).fit(clients)
        with pytest.raises(ArgumentError, match=r"Pass store.clients\(\)"):
            fed.fit([pair([1], [1])])


def test_frozen_weights_and_statistics_come_from_the_server_and_only_once(tmp_path, monkeypatch):
    def build():
        layers = [keras.Input((3,)), keras.layers.Normalization(), keras.layers.Dense(2), keras.layers.Dense(1)]
        return compiled(keras.Sequential(layers))

    data, model, sent = id_clients((6,)), build(), []
    model.layers[0].adapt(data[0][0].astype("float32"))
    model.layers[1].trainable = False
    start, serve = reference.weights(model), kf.engines.remote.Versions.serve
    monkeypatch.setattr(kf.engines.remote.Versions, "serve", lambda *args: sent.append(serve(*args)) or sent[-1])
    with serving(tmp_path, {"a": (build(), data[0], {})}) as store:
        kf.FederatedModel.from_keras(model, engine=store).fit(store.clients(), rounds=2, **QUIET)
    assert [len(weights) for weights in (sent[0], sent[-1])] == [7, 2]
    ours = reference.weights(model)
    reference.set_weights(model, start)
    reference.assert_close(ours, reference.fedavg(model, data, sgd, rounds=2))


def words(*vocabulary, activation=None, loss="mse"):
    layers = [
        keras.layers.StringLookup(vocabulary=list(vocabulary)),
        keras.layers.Embedding(4, 1),
        keras.layers.Flatten(),
    ]
    return compiled(
        keras.Sequential([keras.Input((1,), dtype="string"), *layers, keras.layers.Dense(1, activation)]), loss=loss
    )


@only_on("tensorflow")
def test_another_model_or_vocabulary_is_refused_before_anything_is_averaged(tmp_path):
    data = np.array([["a"]]), np.ones(1)
    with serving(tmp_path, {"right": (words(*"abc", loss="mean_squared_error"), data, {})}) as store:
        early = store.start("early", words(*"bac"), data)
        fed = kf.FederatedModel.from_keras(words(*"abc"), engine=store)
        for future, message in [
            (early, "vocabulary 0 has other words than the server's, or the same in another order"),
            (
                store.start("late", words(*"abc", activation="tanh"), data),
                "activation' is 'tanh', and the server's is 'linear'",
            ),
            (store.start("late", words(*"abc", loss="mae"), data), "'loss.0' is 'meanabsoluteerror'"),
            (
                store.start("late", pooled(), id_clients()[0]),
                "its layer 1 is Embedding, and the server's is StringLookup",
            ),
            (store.start("late", words(*"abc"), data, token="kf_wrong"), "token is wrong or has been revoked"),
        ]:
            with pytest.raises(EngineError, match=message):
                future.result()
        with pytest.warns(ClientWarning, match="The store refused client '(early|late)'"):
            assert fed.fit(store.clients(), **QUIET).history["num_clients"] == [1]
        with pytest.raises(EngineError, match=r"1 of 2 workers joined.*'early' was refused.*vocabulary"):
            store.clients(2, timeout=0)


def two_outputs(loss=None, shape=(2, 3), swap=False, **settings):
    x = keras.Input((6,))
    hidden = keras.layers.Flatten()(keras.layers.Reshape(shape)(x))
    outputs = [keras.layers.Dense(1, name=name, **settings)(hidden) for name in "pq"]
    return compiled(
        keras.Model(x, outputs[:: -1 if swap else 1]), loss=loss or {"p": "binary_crossentropy", "q": "mae"}
    )


def test_what_makes_two_models_differ():
    def difference(**settings):
        return description.difference(description.of(two_outputs()), description.of(two_outputs(**settings)))

    entropy = keras.losses.BinaryCrossentropy
    assert difference(loss={"q": keras.losses.MeanAbsoluteError(), "p": entropy()}, kernel_initializer="ones") is None
    assert "from_logits' is True" in difference(loss={"p": entropy(from_logits=True), "q": "mae"})
    assert "reduction' is 'sum'" in difference(loss={"p": entropy(reduction="sum"), "q": "mae"})
    assert "'loss.layer" in difference(loss={"q": "binary_crossentropy", "p": "mae"})
    assert "kernel_regularizer' is 'L2'" in difference(kernel_regularizer=keras.regularizers.L2())
    assert "target_shape" in difference(shape=(3, 2)) and difference(swap=True)


def test_other_columns_are_refused_and_another_order_or_an_empty_worker_is_not(tmp_path):
    def build():
        return compiled(keras.Sequential([keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")]), sgd(0.5))

    frame, y = pd.DataFrame({"u": [1.0], "v": [2.0]}), np.ones(1)
    data = {"a": (frame, y), "b": (frame[["v", "u"]], y), "empty": (frame[:0], y[:0])}
    workers = {client: (build(), each, {}) for client, each in data.items()}
    unbuilt = pytest.warns(ClientWarning, match="did not get the final weights.*it has 0 weights")  # the empty one
    with unbuilt, serving(tmp_path, workers) as store:
        other = store.start("c", build(), (frame.rename(columns={"v": "w"}), y))
        with pytest.warns(ClientWarning, match=r"client 'c'.*other columns.*it lacks \['v'\], and it adds \['w'\]"):
            fed = kf.FederatedModel.from_keras(build(), engine=store)
            history = fed.fit(store.clients(4), **QUIET).history
        assert history["num_clients"] == [2] and isinstance(other.exception(), EngineError)
    assert first_weight(fed.model).tolist() == [1, 2]


@pytest.mark.slow
def test_another_label_is_refused_also_from_a_worker_that_joins_during_a_round(tmp_path):
    def labelled(name, value):
        return scalar(), (np.ones((1, 1)), pd.Series([value], name=name))

    def join_meanwhile(task):
        late.append(store.start("d", *labelled("survived", 9.0)).exception())
        return True

    late, workers = [], {"b": (*labelled("died", 2.0), {"accept": join_meanwhile}), "c": (*labelled("died", 4.0), {})}
    with serving(tmp_path, workers) as store:
        first = store.start("a", *labelled("survived", 9.0))
        fed = kf.FederatedModel.from_keras(scalar(), engine=store)
        with pytest.warns(ClientWarning, match="client '[ad]'.*label is the column 'survived'"):
            fed.fit(store.clients(3), **QUIET)
    assert first_weight(fed.model).tolist() == [3] and "'died'" in str(first.exception()) == str(late[0])


@pytest.mark.slow
def test_a_variable_that_a_callback_sets_reaches_the_workers(tmp_path):
    agrees_on_workers(tmp_path, annealed, fit={"callbacks": [Anneal()]})


def test_a_failing_worker_is_named_without_its_data_and_a_revoked_one_is_out(tmp_path):
    with serving(tmp_path, {"good": (lookup(), pair([1], [4]), {})}) as store:
        misfit, revoked = (
            store.start("misfit", lookup(), pair([12345], [1])),
            store.start("revoked", lookup(), pair([2], [1])),
        )
        fed, clients = kf.FederatedModel.from_keras(lookup(), engine=store), store.clients(3)
        token_file.revoke(store.issued.path, "revoked")
        with pytest.warns(ClientWarning, match=r"left out client 'misfit' \(WorkerLeft: DataError\)\.$"):
            assert fed.fit(clients, **QUIET).history["num_failed"] == [1]
        assert first_weight(fed.model)[1:3].tolist() == [4, 0] and list(store.clients()) == ["good"]
    with pytest.raises(DataError, match="has id 12345"):
        misfit.result()
    with pytest.raises(EngineError, match="revoked"):
        revoked.result()


@keras3_only  # the other stack has no trustme
def test_beyond_loopback_it_takes_tls(tmp_path):
    import trustme

    with pytest.raises(ArgumentError, match=r"Use https, or pass `insecure=True`"):
        kf.run_worker("http://store.invalid", lookup(), pair([1], [1]), token="kf_a")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "store.pem")
    workers = {"a": (lookup(), pair([1], [4]), {"cafile": tmp_path / "ca.pem"})}
    with serving(tmp_path, workers, certfile=tmp_path / "store.pem") as store:
        with pytest.raises(EngineError, match=r"TLS to https://127.0.0.1.*`cafile=`"):
            store.start("b", lookup(), pair([1], [1])).result()
        assert kf.FederatedModel.from_keras(lookup(), engine=store).evaluate(store.clients(), verbose=0)["loss"] == 16
        with pytest.raises(ArgumentError, match=r"other machines.*`certfile=`.*`insecure=True`"):
            kf.engines.TaskStore(host="192.0.2.1", tokens=store.issued.path)
        with pytest.raises(EngineError, match=r"cannot listen on 127.0.0.1"):
            kf.engines.TaskStore(port=int(store.url.rpartition(":")[2]), tokens=store.issued.path)


def test_the_command_prints_a_token_and_stores_its_hash(tmp_path, capsys):
    path = tmp_path / "tokens.json"
    command = ["token", "site-a", "--file", str(path)]
    assert cli.main(command) == 0
    token = capsys.readouterr().out.strip()
    assert token not in path.read_text() and token_file.TokenFile(path).client(token) == "site-a"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert cli.main(command) == 1 and "revoke it first" in capsys.readouterr().err
    assert cli.main([*command, "--revoke"]) == 0 and token_file.TokenFile(path).client(token) is None
    path.write_text("my notes")
    assert cli.main(command) == 1 and path.read_text() == "my notes"


def test_the_command_serves_several_clients_or_none_of_them(tmp_path, capsys):
    path = tmp_path / "tokens.json"
    command = ["token", "--file", str(path)]
    assert cli.main([*command, "b", "a", "c"]) == 0
    assert list(map(token_file.TokenFile(path).client, capsys.readouterr().out.splitlines())) == ["b", "a", "c"]
    before = path.read_bytes()
    for names, cause in (["d", "a"], "a token already"), (["d", "d"], "twice"), (["a", "d", "--revoke"], "none was"):
        assert cli.main([*command, *names]) == 1 and path.read_bytes() == before
        printed = capsys.readouterr()
        assert cause in printed.err and not printed.out
    assert cli.main([*command, "a", "b", "--revoke"]) == 0 and token_file.TokenFile(path).clients() == {"c"}
