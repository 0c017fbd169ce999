"""Algorithms and transforms on workers: the user's own code, their state, and the bytes on the wire."""

import dataclasses
import pathlib
import shutil

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.client.state import ClientState, LocalRows
from keras_fed.core.run import RunIdentity
from keras_fed.engines.http.worker.connection import Connection
from keras_fed.engines.http.worker.state_store import ClientStateStore
from keras_fed.errors import ArgumentError, ClientWarning, EngineError, RoundError
from tests import methods, reference
from tests.engines.http.stores import Bare, serving
from tests.models import QUIET, compiled, lookup, pair, sgd

FIXTURES = pathlib.Path(__file__).parents[1] / "fixtures"


def test_code_is_never_sent_and_is_not_mistaken_for_ours(tmp_path):
    class FedProx(methods.Damped):
        pass

    with serving(tmp_path) as store:
        kf.FederatedModel.from_keras(lookup(), engine=store, algorithm=FedProx())
        with pytest.raises(
            EngineError, match=r"uses FedProx.*pass custom_objects=\{'FedProx': FedProx\} to run_worker"
        ):
            store.start("a", lookup(), pair([1], [1])).result()
        with pytest.raises(ArgumentError, match=r"'<lambda>' is not a name of its own\. Define it with `def`"):
            kf.FederatedModel.from_keras(lookup(), engine=store, update_transforms=[lambda update, _: update])


@pytest.mark.slow
def test_the_bytes_on_the_wire_shrink_and_upload_bytes_agrees_with_them(tmp_path, monkeypatch):
    def build():
        layers = [keras.Input((), dtype="int32"), keras.layers.Embedding(100_000, 32), keras.layers.Dense(1)]
        return compiled(keras.Sequential(layers))

    rng, sent, once = np.random.default_rng(0), [], Connection.once
    monkeypatch.setattr(
        Connection, "once", lambda self, path, content=b"": sent.append(len(content)) or once(self, path, content)
    )
    measured = []
    with serving(tmp_path, {"a": (build(), (rng.integers(0, 100_000, 4000), rng.normal(size=4000)), {})}) as store:
        for transforms in (
            [kf.updates.Clip(1e9)],
            [kf.updates.Quantize(4)],
            [kf.updates.TopK(0.05), kf.updates.Quantize()],
        ):
            fed = kf.FederatedModel.from_keras(build(), engine=store, update_transforms=transforms)
            sent.clear()
            (counted,) = fed.fit(store.clients(), batch_size=4000, **QUIET).history["upload_bytes"]
            assert 0 < sum(sent) - counted < 1500  # the messages' headers
            measured.append(sum(sent))
    assert measured[0] > 8 * max(measured[1:])


@pytest.mark.slow
def test_a_workers_state_outlasts_it_and_a_resumed_server_goes_on_with_it(tmp_path):
    options = {"algorithm": kf.algorithms.Scaffold(), "update_transforms": [kf.updates.TopK(0.3)]}
    clients = {"a": pair([1, 2, 2], [4, 1, 3]), "b": pair([1, 3], [8, 2])}

    def script(engine, data, rounds, *callbacks):
        fed = kf.FederatedModel.from_keras(lookup(), engine=engine, client_optimizer=sgd(0.1), **options)
        fed.fit(data, rounds=rounds, batch_size=1, callbacks=list(callbacks), **QUIET)
        return reference.weights(fed.model)

    for rounds in 2, 4:
        workers = {client: (lookup(), data, {"directory": tmp_path / client}) for client, data in clients.items()}
        (tmp_path / "tokens.json").unlink(missing_ok=True)
        with serving(tmp_path, workers) as store:
            weights = script(store, store.clients(2), rounds, kf.callbacks.Checkpoint(tmp_path / "run"))
    reference.assert_close(weights, script("local", clients, 4))


@pytest.mark.parametrize("version", ["format1", "format2"])
def test_a_workers_stored_files_open(version):
    """The files are never written again."""
    state = ClientStateStore(FIXTURES).get(version)
    assert state.weights[2].tolist() == [1, 2] and isinstance(table := state.weights[0], LocalRows)
    assert (table.rows.tolist(), table.values.tolist(), table.scale) == ([3], [[4]], 0.5)
    if version == "format2":
        assert state.payloads["c_i", 1].tolist() == [5] and state.transforms[1][0].rows.tolist() == [6]


def test_stored_files_outlast_other_runs_and_a_run_cannot_name_a_path(tmp_path):
    shutil.copytree(FIXTURES, tmp_path / "site")
    states, one, two = ClientStateStore(tmp_path / "site"), RunIdentity(name="../../one"), RunIdentity()
    state, first = states.get("format2"), states.put(one, states.get("format1"), ["format2"])
    second = states.put(two, state, [])
    for _ in range(2):
        newest = states.put(two, state, [])
    last = states.put(one, state, [first])
    assert {str(path.relative_to(tmp_path / "site")) for path in tmp_path.rglob("local-*")} == {
        *(f"local-format{number}.safetensors" for number in (1, 2)),
        *(f"runs/______one/local-{version}.safetensors" for version in (first, last)),
        f"runs/{two.id}/local-{newest}.safetensors",
    }
    again = ClientStateStore(tmp_path / "site")
    assert again.get(first).weights[2].tolist() == [1, 2] and again.get(second) is None


def test_lost_local_weights_are_never_used_as_if_they_were_trained(tmp_path):
    with pytest.warns(ClientWarning) as warned, serving(tmp_path) as store:
        fed = kf.FederatedModel.from_keras(lookup(), engine=store, local_weights="table", client_optimizer=sgd(0.25))
        worker, server = store.start("a", lookup(), pair([1], [4])), fed._server
        lost = {"a": ClientState(version="ofanearlierworker")}

        def lose_state():
            server.state = dataclasses.replace(server.state, clients=server.state.clients.updated(lost))
            store.publish(fed)

        lose_state()
        with pytest.raises(RoundError, match="Declined: the site has lost its local weights"):
            fed.evaluate(store.clients(), verbose=0)
        fed.fit(store.clients(), **QUIET)
        assert fed.evaluate(store.clients(), verbose=0)["loss"] == 4
        lose_state()
    said = " ".join(str(warning.message) for warning in warned)
    assert "Round 1: train starts afresh here" in said and "Round 1: train started afresh for a," in said
    assert worker.result() is None and "lost the local weights that go with them" in said


@pytest.mark.slow
def test_one_workers_names_cannot_make_a_task_too_large_for_the_others(tmp_path):
    with serving(tmp_path, {"a": (lookup(), pair([1], [2]), {})}) as store:
        fed = kf.FederatedModel.from_keras(lookup(), engine=store)
        for place in "x", "y":
            Bare(store, "b").join(names={place: ["n" * 5_000_000]})
            history = fed.fit(store.clients(2), client_sampler=lambda *_: ["a"], **QUIET).history
            assert history["num_clients"] == [1]
